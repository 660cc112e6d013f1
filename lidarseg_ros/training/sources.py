"""The pool of recorded and simulated scans that a run draws from."""

from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.geometry.poses import build_pose
from lidarseg_ros.geometry.transforms import transform_points
from lidarseg_ros.io.scans import count_points
from lidarseg_ros.training.config import TrainingConfig
from lidarseg_ros.training.held_out import split_source
from lidarseg_ros.training.recorded_scans import RecordedScan, find_recorded_scans
from lidarseg_ros.training.simulated_scans import simulate_drives
from lidarseg_ros.training.targets import Scan, Targets, Window, get_target_rows

_MAX_ATTEMPTS = 6
_MAX_PERIOD = 0.25  # seconds between the scans of a window
_STRIDES = (1, -1, 2, -2)


class ScanPool:
    """Checks every file at construction, and reads a scan from disk only when it is drawn.

    `scans_read` is the number of consecutive scans that a temporal point network reads.
    `with_poses` provides the poses even if no window needs them.
    """

    def __init__(
        self, config: TrainingConfig, data: Path, scans_read: int = 1, with_poses: bool = False
    ) -> None:
        self.targets, self._length = Targets(config.model.classes), max(config.window, scans_read)
        self.recorded_scans: list[RecordedScan] = []
        weights: list[float] = []
        for source in config.sources:
            files = split_source(config, source, data)[0]
            scans = find_recorded_scans(source, files, self.targets, with_poses or self._length > 1)
            self.recorded_scans += scans
            weights += [source.weight / len(scans)] * len(scans)
        self.recorded_count = len(self.recorded_scans)
        self._point_counts = np.array([count_points(s.files.points) for s in self.recorded_scans])
        if scans_read > 1:  # a scan repeated from several viewpoints would show nothing moving
            weights = [
                w * any(self._has_window(i, s) for s in _STRIDES) for i, w in enumerate(weights)
            ]
        drive_count, first_seed = (
            -(-config.simulation.scans // self._length),
            1000 + 1_000_000 * config.seed,
        )
        seeds, table = range(first_seed, first_seed + drive_count), self.targets.build_table(None)
        self._simulated = simulate_drives(seeds, self._length, table, config.simulation.traffic)
        weights += [config.simulation.weight / drive_count for _ in self._simulated]
        if not weights:
            raise LidarsegError("nothing to train on: the config has no sources and no simulation")
        if not any(weights):
            raise LidarsegError(
                f"sources: this network needs {scans_read} consecutive scans, "
                f"at most {_MAX_PERIOD} s apart"
            )
        self._probabilities = np.array(weights) / sum(weights)

    def __getitem__(self, index: int) -> Scan:
        if index >= self.recorded_count:
            return self._simulated[index - self.recorded_count][0][0]
        return self.recorded_scans[index].read_scan()

    def draw_scan(self, random: np.random.Generator, required_row: int | None = None) -> Scan:
        """With `required_row`, return a scan that has that target, if a few draws find one."""
        for _ in range(_MAX_ATTEMPTS):
            scan = self[self._draw_index(random)]
            if required_row is None or (get_target_rows(scan.targets) == required_row).any():
                break
        return scan

    def draw_similar_scan(self, random: np.random.Generator, point_count: int) -> Scan | None:
        """Return a recorded scan with `point_count` points to within 20%, if there is one."""
        is_similar = np.abs(self._point_counts - point_count) < 0.2 * point_count
        weights = self._probabilities[: self.recorded_count] * is_similar
        return (
            self[random.choice(len(weights), p=weights / weights.sum())] if weights.any() else None
        )

    def draw_window(self, random: np.random.Generator) -> Window:
        """Return consecutive scans, forwards or backwards, at the recorded rate or half of it.

        A scan without such neighbours is repeated from several viewpoints instead.
        """
        index = self._draw_index(random)
        if index >= self.recorded_count:
            return self._simulated[index - self.recorded_count][:: random.choice([1, -1])]
        for stride in random.permutation(_STRIDES):
            if self._has_window(index, stride):
                scans = self.recorded_scans[index::stride][: self._length]
                return [(scan.read_scan(), np.asarray(scan.pose)) for scan in scans]
        points, targets = self[index]
        poses = [
            build_pose(random.normal(0, [0.2, 0.2, 0.02]), Rotation.from_rotvec(rotation))
            for rotation in random.normal(0, [0.004, 0.004, 0.03], (self._length, 3))
        ]
        return [
            (Scan(transform_points(points, np.linalg.inv(pose)), targets), pose) for pose in poses
        ]

    def _draw_index(self, random: np.random.Generator) -> int:
        return int(random.choice(len(self._probabilities), p=self._probabilities))

    def _has_window(self, start: int, stride: int) -> bool:
        indices = range(start, start + stride * self._length, stride)
        if not 0 <= indices[-1] < self.recorded_count:
            return False
        scans = [self.recorded_scans[index] for index in indices]
        periods = np.abs(np.diff([scan.stamp for scan in scans]))
        return len({scan.first_scan for scan in scans}) == 1 and periods.max() <= _MAX_PERIOD
