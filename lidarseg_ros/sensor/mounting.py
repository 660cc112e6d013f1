"""The search for a sensor's position and up direction in a cloud that is given in any frame."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.geometry.ground_plane import MIN_SENSOR_HEIGHT, GroundPlane, estimate_ground_plane
from lidarseg_ros.geometry.transforms import build_levelling_transform, transform_points
from lidarseg_ros.sensor.floor import UpPrior, select_floor
from lidarseg_ros.sensor.origin import compute_occlusion, estimate_origin_by_spacing, refine_origin
from lidarseg_ros.sensor.planes import Plane, find_planes
from lidarseg_ros.sensor.ray_frame import MIN_SHARPNESS, estimate_ray_frame, measure_sharpness
from lidarseg_ros.sensor.sampling import sample_by_hash, sample_distinct_points

MAX_TILT = math.radians(10)  # of the sensor; beyond it, the network gets a levelled view
_SAMPLE_SIZE, _DENSE_SAMPLE_SIZE, MIN_SAMPLE_SIZE = 12_000, 30_000, 100
_MAX_COORDINATE = 1e7
_MAX_SPREAD = 100.0  # metres: the median distance of the points from their median
_UNITS_PER_METRE = (100, 1000)
_CONCLUSIVE_SHARPNESS = 0.65
_MAX_ORIGIN_DISTANCE = 80.0  # metres from the points' median
_MAX_OCCLUSION = 0.25
_MIN_UP_MARGIN = 1.5  # log odds
_AXES = np.r_[np.eye(3), -np.eye(3)]


class Mounting(NamedTuple):
    """A ray frame, and how well the cloud fits it."""

    frame: np.ndarray  # (4, 4) from the cloud's frame to the ray frame
    coarse_frame: np.ndarray  # (4, 4) the same, before the fit to the beams
    ground: GroundPlane | None = None  # the floor in the ray frame, if it is in view
    sharpness: float = 0.0  # of the beams
    occlusion: float = 0.0  # the fraction of points behind other points
    fault: str | None = None  # why the geometry is implausible, if it is
    is_up_ambiguous: bool = False  # whether the scan fits another up direction about as well

    @property
    def origin(self) -> np.ndarray:
        """(3,) the sensor's position in the cloud's frame."""
        return np.asarray(-self.frame[:3, 3] @ self.frame[:3, :3])

    @property
    def has_beams(self) -> bool:
        return self.sharpness > MIN_SHARPNESS and self.occlusion < _MAX_OCCLUSION

    def fits_better_than(self, other: "Mounting") -> bool:
        """Return whether the fit is better by more than scenery alone would explain."""
        if self.has_beams and self.sharpness > other.sharpness * other.has_beams + 0.2:
            return True
        return not other.has_beams and other.occlusion > 2 * self.occlusion + 0.01


def select_valid_points(points: np.ndarray) -> np.ndarray:
    """Return the rows of `points` (N, 4) that are neither (0, 0, 0), NaN nor out of any range."""
    x, y, z, _ = np.abs(points).T
    largest = np.maximum(np.maximum(x, y), z)
    return points.compress((largest > 0) & (largest < _MAX_COORDINATE), axis=0)


def evaluate_frame(points: np.ndarray, frame: np.ndarray) -> Mounting:
    """Return how well the valid `points` (N, 4) fit the 4x4 ray `frame`."""
    mounting = Mounting(frame, frame, sharpness=measure_sharpness(transform_points(points, frame)))
    dense_sample = sample_by_hash(points, _DENSE_SAMPLE_SIZE)
    return mounting._replace(occlusion=compute_occlusion(dense_sample, mounting.origin))


def estimate_mounting(
    points: np.ndarray, priors: Sequence[UpPrior], origin: np.ndarray | None = None
) -> Mounting:
    """Search the valid `points` (N, 4). `origin` fixes the sensor's position.

    Raises `LidarsegError` if the points are a scan in centimetres or millimetres.
    """
    sample = sample_distinct_points(points, _SAMPLE_SIZE)
    if len(sample) < MIN_SAMPLE_SIZE:
        return Mounting(np.eye(4), np.eye(4), fault="nearly all points are identical")
    centre = np.median(sample[:, :3], axis=0)
    spread = float(np.median(np.linalg.norm(sample[:, :3] - centre, axis=1)))
    if spread > _MAX_SPREAD / 3:
        _check_unit(sample, spread)
    if spread > _MAX_SPREAD:
        fault = f"half of the points are over {spread:.0f} m from their median; are they in metres?"
        return Mounting(np.eye(4), np.eye(4), fault=fault)

    search = _Search(points, sample, find_planes(sample), priors)
    if origin is not None:
        mounting = search.fit_frame(origin, is_fixed=True)
    elif np.linalg.norm(centre) > _MAX_ORIGIN_DISTANCE:
        mounting = search.fit_frame(search.locate_sensor())
    else:
        mounting = search.fit_frame(np.zeros(3))
        if not mounting.has_beams and evaluate_frame(points, np.eye(4)).has_beams:
            mounting = search.fit_frame(np.zeros(3), is_fixed=True)  # levelling blurred the beams
        elif not mounting.has_beams or mounting.sharpness < _CONCLUSIVE_SHARPNESS:
            located = search.fit_frame(search.locate_sensor())
            mounting = located if located.fits_better_than(mounting) else mounting
    return mounting._replace(fault=search.find_fault(mounting))


class _Search(NamedTuple):
    points: np.ndarray
    sample: np.ndarray
    planes: list[Plane]
    priors: Sequence[UpPrior]

    def locate_sensor(self) -> np.ndarray:
        origin = estimate_origin_by_spacing(self.sample)
        floor = select_floor(self.sample, self.planes, origin, self.priors, origin_error=2.5).floor
        if floor is None:
            return origin
        return refine_origin(sample_by_hash(self.points, _DENSE_SAMPLE_SIZE), origin, floor)

    def fit_frame(self, origin: np.ndarray, is_fixed: bool = False) -> Mounting:
        """Level the cloud around `origin`, then fit the ray frame to the beams."""
        up, floor, margin = select_floor(
            self.sample, self.planes, origin, self.priors, origin_error=0.5
        )
        # An axis of the cloud's frame that is about vertical is most likely the sensor's axis.
        axis = _AXES[np.argmax(_AXES @ up)]
        coarse_frame = build_levelling_transform(
            axis if axis @ up > math.cos(MAX_TILT) else up, origin
        )
        levelled = transform_points(self.points, coarse_frame)
        frame = estimate_ray_frame(levelled, (0, 0, 0) if is_fixed else None) @ coarse_frame
        mounting = evaluate_frame(self.points, frame)
        if not mounting.has_beams:
            unfitted = evaluate_frame(self.points, coarse_frame)
            if unfitted.fits_better_than(mounting) or self._is_on_plane(mounting.origin):
                mounting = unfitted
        ground = None
        if floor and (height := floor.compute_height(mounting.origin)) > MIN_SENSOR_HEIGHT:
            x, y, z = (mounting.frame[:3, :3] @ floor.normal).tolist()
            ground = GroundPlane(-x / z, -y / z, height / z)
        return mounting._replace(
            coarse_frame=coarse_frame, ground=ground, is_up_ambiguous=margin < _MIN_UP_MARGIN
        )

    def _is_on_plane(self, origin: np.ndarray) -> bool:
        return any(abs(plane.compute_height(origin)) < MIN_SENSOR_HEIGHT for plane in self.planes)

    def find_fault(self, mounting: Mounting) -> str | None:
        if mounting.has_beams:
            return None
        if mounting.occlusion > _MAX_OCCLUSION:
            return (
                f"no sensor position was found: from the best one, {mounting.occlusion:.0%} of the "
                "points lie behind others, as in an accumulated map"
            )
        if self.planes or estimate_ground_plane(transform_points(self.points, mounting.frame), 0):
            return None
        return "neither beams, ground nor walls were found"


def _check_unit(sample: np.ndarray, spread: float) -> None:
    """Raise if `sample` (N, 4), divided by a unit's factor, has a floor with a scene above it."""
    for factor in _UNITS_PER_METRE:
        scaled = transform_points(sample, np.eye(4) / factor)
        if spread / factor < _MAX_SPREAD / 4 and any(
            np.mean(scaled[:, :3] @ plane.normal - plane.offset > 0.5) > 0.02
            and plane.clear_fraction > 0.7
            for plane in find_planes(scaled)
        ):
            raise LidarsegError(
                "points: the coordinates must be in metres, but seem to be in centimetres or "
                f"millimetres: half of the points are over {spread:.0f} units from their median"
            )
