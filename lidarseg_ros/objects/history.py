"""The recent scans, against which free space is tested in both directions of time."""

from collections import deque
from typing import NamedTuple

import numpy as np

from lidarseg_ros.geometry.free_space import FreeSpace
from lidarseg_ros.objects.parameters import TRACKING
from lidarseg_ros.objects.segments import Candidates, gather_surfaces

_FREE_SPACE_AGES = 0.3, 0.8  # seconds; the earlier scans whose free space is tested


class _PastScan(NamedTuple):
    time: float
    free_space: FreeSpace
    elevated_points: np.ndarray  # (E, 4) a sample of all points above the ground, in its ray frame
    points: np.ndarray  # (K, 4) a sample of the candidate points, in its ray frame
    point_detections: np.ndarray  # (K,) D for none
    keys: np.ndarray  # (D,) the track of each detection


class ScanHistory:
    """Holds the free space and the tracked points of the scans of the last second."""

    def __init__(self) -> None:
        self._scans: deque[_PastScan] = deque(maxlen=TRACKING.max_history_length)
        self._time = 0.0

    def __len__(self) -> int:
        return len(self._scans)

    def advance_time(self, period: float) -> None:
        self._time += period
        while len(self._scans) > 1 and self._time - self._scans[1].time > max(_FREE_SPACE_AGES):
            self._scans.popleft()

    def add_scan(
        self,
        free_space: FreeSpace,
        points: np.ndarray,
        candidates: Candidates,
        point_detections: np.ndarray,
        keys: np.ndarray,
    ) -> None:
        """`points` are the pixels'. The candidates' `point_detections` index `keys`."""
        stride = len(candidates.pixels) // TRACKING.history_sample_size + 1
        surfaces = gather_surfaces(points, candidates.spans, candidates.pixels[::stride])
        sample = surfaces, point_detections[::stride].copy()
        self._scans.append(
            _PastScan(self._time, free_space, candidates.elevated_points, *sample, keys.copy())
        )

    def get_free_spaces(self) -> list[FreeSpace]:
        indices = {self._find_scan(age) for age in _FREE_SPACE_AGES if self._scans}
        return [self._scans[index].free_space for index in indices]

    def count_receded_pixels(self, free_space: FreeSpace) -> np.ndarray:
        """Return (P,) uint8: how many pixels each shows to have moved away from the sensor.

        Such an object hid its present position from earlier scans, so it is in no free space.
        Only every second earlier pixel is tested, and it is magnified by being nearer.
        """
        counts = np.zeros(len(free_space.free_range), np.uint8)
        if self._scans:
            past = self._scans[self._find_scan(_FREE_SPACE_AGES[0])]
            pose, age = past.free_space.local_from_rays, self._time - past.time
            pixels, clearances = free_space.measure_clearances(past.elevated_points, pose)
            indices = np.flatnonzero(
                (clearances > 0) & (clearances < TRACKING.max_receding_speed * age)
            )
            ranges = free_space.free_range.take(pixels[indices])
            scales = np.minimum(ranges / (ranges - clearances[indices]), TRACKING.max_magnification)
            counts[pixels[indices]] = np.rint(2 * scales * scales)
        return counts

    def measure_vacated_fractions(self, free_space: FreeSpace) -> dict[int, float]:
        """Return, by track key, the fraction of its earlier points in view that are now free."""
        if not self._scans:
            return {}
        past = self._scans[self._find_scan(TRACKING.vacated_age)]
        _, clearances = free_space.measure_clearances(past.points, past.free_space.local_from_rays)
        free_counts = np.bincount(past.point_detections, clearances > 0)
        counts = np.bincount(past.point_detections, ~np.isnan(clearances))
        fractions = free_counts / (counts + TRACKING.vacated_prior_count)
        return dict(zip(past.keys.tolist(), fractions.tolist(), strict=False))

    def _find_scan(self, age: float) -> int:
        """Return the index of the scan nearest to `age` seconds old; of two, the older."""
        errors = [abs(self._time - past.time - age - 1e-3) for past in self._scans]
        return errors.index(min(errors))
