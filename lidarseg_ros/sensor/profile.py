"""The description of a sensor that is logged and exposed as `Segmenter.sensor`."""

import math
from dataclasses import dataclass

import numpy as np

from lidarseg_ros.geometry.spherical import Spherical
from lidarseg_ros.scan_data import ScanData
from lidarseg_ros.sensor.beams import Beams


@dataclass(frozen=True)
class SensorProfile:
    """A sensor's estimated properties, in metres and degrees."""

    beams: int | None  # None: a pattern without rings, such as Livox's
    beams_counted: bool  # False: estimated, because motion compensation has blurred them
    elevations: tuple[float, ...]  # of each beam if they were counted, else of the view's edges
    horizontal_view: float
    horizontal_step: float | None
    origin: tuple[float, float, float]  # where the rays start, in the cloud's frame
    height: float | None  # None: no ground was detected
    tilt: float
    intensity: float | None  # the largest value; None if there are none
    body_share: float

    def __str__(self) -> str:
        pattern = f"{'' if self.beams_counted else 'about '}{self.beams} beams"
        step = f" in steps of {self.horizontal_step:.2f}" if self.horizontal_step else ""
        x, y, z = (round(value, 2) + 0.0 for value in self.origin)
        return ", ".join(
            [
                f"{pattern if self.beams else 'no rings'} from {self.elevations[0]:+.1f} "
                f"to {self.elevations[-1]:+.1f} deg",
                f"{self.horizontal_view:.0f} deg wide{step}",
                f"rays from ({x:.2f} {y:.2f} {z:.2f}) m",
                "no ground in sight"
                if self.height is None
                else f"{self.height:.2f} m above the ground, tilted {self.tilt:.1f} deg",
                "no intensity"
                if self.intensity is None
                else f"intensity up to {self.intensity:.4g}",
                f"{self.body_share:.0%} of points on the vehicle",
            ]
        )

    def is_similar(self, other: "SensorProfile") -> bool:
        """Return whether the differences are within what another scene would cause.

        The origin is not compared: it moves in a map frame.
        """
        return (
            _is_within_factor(self.beams, other.beams, 1.4)
            and _is_within_factor(self.horizontal_step, other.horizontal_step, 1.4)
            and _is_within_factor(self.intensity, other.intensity, 8)
            and abs(self.elevations[0] - other.elevations[0]) < 5
            and abs(self.horizontal_view - other.horizontal_view) < 90
            and abs(self.tilt - other.tilt) < 6
            and (
                None in (self.height, other.height)
                or _is_within_factor(self.height, other.height, 1.4)
            )
        )


def _is_within_factor(first: float | None, second: float | None, factor: float) -> bool:
    if first is None or second is None:
        return first is second
    return first <= second * factor and second <= first * factor


def build_profile(
    scan: ScanData, view: Beams, scene: Spherical, ego_point_count: int
) -> SensorProfile:
    """`scene` is the scan's points, with range 0 for those that may be on the ego vehicle."""
    valid, elevations = scene.range > 0, view.elevations
    azimuth = np.degrees(scene.azimuth[valid]) + 180
    beams, step = _estimate_scan_pattern(azimuth, np.degrees(scene.elevation[valid]))
    intensity = scan.image.points[scan.image.range > 0, 3]
    x, y, z = np.linalg.inv(scan.rays_from_cloud)[:3, 3].tolist()
    return SensorProfile(
        beams=beams if elevations is None else len(elevations),
        beams_counted=elevations is not None,
        elevations=(view.bottom, view.top) if elevations is None else (*elevations.tolist(),),
        horizontal_view=3.0 * len(np.unique(azimuth // 3 % 120)),
        horizontal_step=step if beams or elevations is not None else None,
        origin=(x, y, z),
        height=scan.ground.height if scan.is_ground_detected else None,
        tilt=math.degrees(scan.ground.tilt),
        intensity=float(intensity.max()) if (intensity != intensity[:1]).any() else None,
        body_share=ego_point_count / (ego_point_count + int(np.count_nonzero(scan.pixels >= 0))),
    )


def _estimate_scan_pattern(
    azimuth: np.ndarray, elevation: np.ndarray
) -> tuple[int | None, float | None]:
    """Estimate beam count and azimuth step from slices so thin that blurred beams separate."""
    width = 3
    order = np.lexsort((elevation, azimuth // width))
    azimuth, slices = azimuth[order], (azimuth[order] // width).astype(int)
    starts = np.r_[True, (np.diff(elevation[order]) > 0.08) | (np.diff(slices) > 0)]
    line = np.cumsum(starts) - 1
    line_order = np.lexsort((azimuth, line))
    gaps = np.diff(azimuth[line_order])
    same_line = np.diff(line[line_order]) == 0
    repeated = same_line & (gaps < 0.02)  # a second return has the azimuth of the first
    gaps = gaps[same_line & ~repeated]
    if not len(gaps):
        return None, None
    step = float(np.median(gaps))
    # In a spinning sensor most points lie on level lines that cross the slice at even steps.
    even = np.abs(gaps / step - 1) < 0.15
    if even.mean() < 0.5 or np.median(np.bincount(line)[line]) * step < width / 2:
        return None, step
    step = float(gaps[gaps < 1.5 * step].mean())
    firings = np.bincount(slices[line_order][np.r_[True, ~repeated]])
    return round(np.quantile(firings[firings > 0], 0.9) * step / width), step
