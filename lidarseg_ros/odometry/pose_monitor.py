"""Decides when the given poses are checked against the scans, and whether they are trusted."""

from collections import deque
from typing import NamedTuple

import numpy as np

from lidarseg_ros.geometry.poses import compute_relative_pose, compute_twist, measure_twist

_CHECK_INTERVAL = 8  # scans, while the poses are trusted and smooth
_MAX_PREDICTION_ERROR = 0.25  # metres, by `measure_twist`; a larger one is checked at once
_MAX_UNCHECKED_ERROR = 0.1  # metres; after a larger one, the next scan is checked too
_FAULT_MISMATCH_COUNT = 3  # a jump causes one mismatch, and an outlier two
_RECOVERY_SCAN_COUNT = 10
MIN_STEP = 0.02  # metres; frozen poses agree with the scans at a standstill
_MAX_RELATIVE_ERROR = 0.3  # of the poses' error that may remain once its cause is corrected
_OPTICAL_FROM_BODY = np.array([[0.0, -1, 0], [0, 0, -1], [1, 0, 0]])


class PoseStep(NamedTuple):
    """The given 4x4 poses of two consecutive scans, and the twist that registration found."""

    previous: np.ndarray
    current: np.ndarray
    registered: np.ndarray


class PoseMonitor:
    """After a mismatch the poses are suspect, and after several they have a `fault`."""

    def __init__(self) -> None:
        self.fault: str | None = None
        self._mismatches: deque[PoseStep] = deque(maxlen=_FAULT_MISMATCH_COUNT)
        self._unchecked_count, self._agreement_count = _CHECK_INTERVAL, 0

    @property
    def is_suspect(self) -> bool:
        return bool(self._mismatches)

    def schedule_check(self, given: np.ndarray, predicted: np.ndarray | None) -> bool:
        """Count a scan, and return whether to check it. The arguments are its step's twists."""
        self._unchecked_count += 1
        return (
            self.is_suspect
            or self._unchecked_count >= _CHECK_INTERVAL
            or predicted is None
            or measure_twist(given - predicted) > _MAX_PREDICTION_ERROR
        )

    def request_check(self) -> None:
        """Have the next scan checked."""
        self._unchecked_count = _CHECK_INTERVAL

    def record_check(self, step: PoseStep, is_mismatch: bool) -> None:
        given = compute_twist(compute_relative_pose(step.previous, step.current))
        self._unchecked_count = 0
        if measure_twist(given - step.registered) > _MAX_UNCHECKED_ERROR:
            self.request_check()
        if is_mismatch:
            self._mismatches.append(step)
            self._agreement_count = 0
            if not self.fault and len(self._mismatches) == _FAULT_MISMATCH_COUNT:
                cause = diagnose_poses(list(self._mismatches))
                self.fault = f"The poses do not fit the scans: {cause}. Registration replaces them"
        elif not self.fault or measure_twist(step.registered) > MIN_STEP:
            self._agreement_count += 1
            if self._agreement_count >= _RECOVERY_SCAN_COUNT:
                self.fault = None
                self._mismatches.clear()


def diagnose_poses(steps: list[PoseStep]) -> str:
    """Return the cause whose correction makes the given steps equal the registered ones."""
    given = np.array([compute_twist(compute_relative_pose(a, b)) for a, b, _ in steps])
    inverted = np.array([compute_twist(a @ np.linalg.inv(b)) for a, b, _ in steps])
    registered = np.array([step.registered for step in steps])

    def measure_error(twists: np.ndarray) -> float:
        return sum(map(measure_twist, twists - registered))

    def measure_magnitudes(twists: np.ndarray) -> np.ndarray:
        return np.linalg.norm(twists.reshape(-1, 2, 3), axis=2) * [10, 1]

    limit = _MAX_RELATIVE_ERROR * measure_error(given)
    if sum(map(measure_twist, given)) < 0.1 * sum(map(measure_twist, registered)):
        return "they are frozen while the sensor moves"
    causes = {
        "inverted (sensor from world, not world from sensor)": inverted,
        "reversed (they move backwards)": -given,
        "in a camera's frame (z forward)": (given.reshape(-1, 3) @ _OPTICAL_FROM_BODY),
    }
    if names := [name for name, fix in causes.items() if measure_error(fix.reshape(-1, 6)) < limit]:
        return f"they are {' or '.join(names)}"
    directions = given[:, 3:].ravel(), registered[:, 3:].ravel()
    if np.dot(*directions) < -0.8 * np.linalg.norm(directions, axis=1).prod():
        return "they are reversed (they move backwards)"
    if np.abs(measure_magnitudes(given) - measure_magnitudes(registered)).sum() < limit:
        return "their speed is right but their direction is not, so the extrinsics are wrong"
    return "their speed or turn rate differs, so they are late, or else inaccurate"
