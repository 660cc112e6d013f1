"""Detection of the directions in which the sensor has gone blind.

Only rays below the horizon count, since they end on the ground whatever the scenery: missing
returns above it are open sky.
"""

import math
from typing import NamedTuple

import numpy as np

from lidarseg_ros.scan_data import ScanData

SECTOR_COUNT = 72
_CLOSE_RANGE = 0.35  # metres; a nearer return is of something that covers the sensor
_MIN_SHARE = 0.2  # of a sector's usual returns; also of the fullest sector's, to be expected at all
_MIN_SECTOR_COUNT = 3  # of a fault
_MIN_VISIBLE_COUNT, _MIN_VISIBLE_SHARE = 100, 0.05  # pixels, and of the usual pixels
_MAX_SCAN_COUNT = 500  # that the usual returns are the mean of
_DIRECTIONS = (
    "rear",
    "rear right",
    "right",
    "front right",
    "front",
    "front left",
    "left",
    "rear left",
)


class Visibility(NamedTuple):
    """What a scan does not see."""

    warnings: tuple[str, ...] = ()
    is_blind: bool = False  # next to nothing is in view


def _count_returns(scan: ScanData) -> np.ndarray:
    """Return (3, SECTOR_COUNT) counts of pixels: close, else below or above the horizon."""
    _, width, rows = scan.image.grid
    ranges, horizon = scan.return_ranges.reshape(-1, width), rows[len(rows) // 2]
    is_far = (ranges > _CLOSE_RANGE).view(np.uint8)
    masks = (ranges > 0).view(np.uint8) - is_far, is_far[horizon + 1 :], is_far[: horizon + 1]
    sectors = SECTOR_COUNT - 1 - (2 * np.arange(width) + 1) * SECTOR_COUNT // (2 * width)
    return np.array([np.bincount(sectors, m.sum(0, np.uint16), SECTOR_COUNT) for m in masks])


class CoverageMonitor:
    """Learns how many returns each sector of the ray frame usually gives."""

    def __init__(self) -> None:
        self._usual, self._usual_total, self._scan_count = np.zeros(SECTOR_COUNT), 0.0, 0
        self._is_rescaled = False

    def rescale_counts(self) -> None:
        """Expect no more of any sector than the next scan's fullest gives: the sensor changed."""
        self._is_rescaled = True

    def check_scan(self, scan: ScanData) -> Visibility:
        """Compare the returns of `scan` with the usual ones, and learn from them."""
        close, below, above = _count_returns(scan)
        total = np.count_nonzero(scan.image.range > _CLOSE_RANGE)
        if self._is_rescaled:
            self._usual, self._usual_total = np.minimum(self._usual, below.max()), float(total)
            self._is_rescaled = False
        if total < max(_MIN_VISIBLE_COUNT, _MIN_VISIBLE_SHARE * self._usual_total):
            message = "Next to nothing is in view, so no obstacles are published. Check the sensor"
            return Visibility((f"{message}, its driver, `body_radius` and `footprint`",), True)

        min_count = _MIN_SHARE * (self._usual.max() or below.max())
        is_expected = self._usual > min_count
        is_blocked = _MIN_SHARE * close > below + above
        is_silent = is_expected & (below < _MIN_SHARE * self._usual) & ~is_blocked
        is_new = ~is_expected & (below > min_count)
        # A cropped view turns with the sensor in a map frame: it gains what it loses.
        if is_new.any() and is_silent.sum() - is_new.sum() < _MIN_SECTOR_COUNT:
            self._usual[is_silent | is_new], is_silent[:] = below[is_silent | is_new], False
        self._scan_count = min(self._scan_count + 1, _MAX_SCAN_COUNT)
        self._usual += ~(is_silent | is_blocked) * (below - self._usual) / self._scan_count
        self._usual_total += (total - self._usual_total) / self._scan_count
        rotation = scan.rays_from_cloud[:3, :3].T
        faults = {
            "gives no returns": is_silent,
            f"is blocked within {_CLOSE_RANGE} m": is_blocked,
        }
        return Visibility(
            tuple(
                f"The sensor is blind: the sector {_describe_sector(*run, rotation)} {fault}"
                for fault, mask in faults.items()
                for run in _find_runs(mask)
            )
        )


def _find_runs(mask: np.ndarray) -> list[tuple[int, int]]:
    """Return the first sector and the length of each long run of the circular `mask`."""
    if not mask.any():
        return []
    shift = int(mask.argmin())
    edges = np.flatnonzero(np.diff(np.roll(mask, -shift), prepend=False, append=False))
    runs = [(start + shift, stop - start) for start, stop in edges.reshape(-1, 2).tolist()]
    return [run for run in runs if run[1] >= _MIN_SECTOR_COUNT]


def _describe_sector(first: int, length: int, cloud_from_rays: np.ndarray) -> str:
    """Name a run of sectors by azimuths in the cloud's frame, whose x axis is the front."""
    middle = math.tau * (first + length / 2) / SECTOR_COUNT - math.pi
    x, y = cloud_from_rays[:2, :2] @ [math.cos(middle), math.sin(middle)]
    azimuth, half_width = math.degrees(math.atan2(y, x)), 180 * length / SECTOR_COUNT
    start, end = (round((azimuth + side * half_width + 180) % 360 - 180) for side in (-1, 1))
    direction = _DIRECTIONS[round(azimuth / 45 + 4) % len(_DIRECTIONS)]
    return f"from {start} to {end} degrees ({direction})"
