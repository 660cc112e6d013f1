"""Flicker and calibration error. Classes are (N,) indices, with `UNLABELLED` for none."""

import math

import numpy as np
from scipy.spatial import cKDTree

from lidarseg_ros.model.classes import UNLABELLED

_MAX_MATCH_DISTANCE = 0.2  # metres
_QUERY_STRIDE = 4  # only every fourth point is matched
_BIN_COUNT = 15


class FlickerMetric:
    """The fraction of points whose class differs from their nearest point's in the previous scan.

    Only pairs with the same true class count. `points` (N, 3+) are in metres in the cloud's frame,
    and `pose` (4, 4) maps them to the world. A scan without a pose is skipped.
    """

    def __init__(self) -> None:
        self._fractions: list[float] = []
        self._previous: tuple[cKDTree, np.ndarray, np.ndarray] | None = None

    def add(
        self, points: np.ndarray, true: np.ndarray, predicted: np.ndarray, pose: np.ndarray | None
    ) -> None:
        if pose is None:
            self._previous = None
            return
        finite = np.isfinite(points[:, :3]).all(axis=1)
        world = np.einsum("ij,kj->ik", points[finite, :3], pose[:3, :3]) + pose[:3, 3]
        true, predicted = true[finite], predicted[finite]
        if self._previous is not None:
            tree, previous_true, previous_predicted = self._previous
            distance, matches = tree.query(
                world[::_QUERY_STRIDE], distance_upper_bound=_MAX_MATCH_DISTANCE
            )
            current = np.flatnonzero(np.isfinite(distance))
            current, matches = current * _QUERY_STRIDE, matches[current]
            is_same_class = (true[current] != UNLABELLED) & (
                true[current] == previous_true[matches]
            )
            if is_same_class.any():
                self._fractions.append(
                    np.mean((predicted[current] != previous_predicted[matches])[is_same_class])
                )
        self._previous = cKDTree(world, balanced_tree=False), true, predicted

    def reset(self) -> None:
        self._previous = None

    def compute_percent(self) -> float:
        return 100 * float(np.mean(self._fractions)) if self._fractions else math.nan


class CalibrationMetric:
    """Expected calibration error: the mean gap between probability and accuracy, over 15 bins."""

    def __init__(self) -> None:
        self._error_sums, self._point_count = np.zeros(_BIN_COUNT), 0

    def add(self, true: np.ndarray, predicted: np.ndarray, probability: np.ndarray) -> None:
        is_labelled = true != UNLABELLED
        bins = np.minimum(probability[is_labelled] * _BIN_COUNT, _BIN_COUNT - 1).astype(int)
        self._error_sums += np.bincount(
            bins, (probability - (true == predicted))[is_labelled], _BIN_COUNT
        )
        self._point_count += len(bins)

    def compute_percent(self) -> float:
        return (
            100 * float(np.abs(self._error_sums).sum()) / self._point_count
            if self._point_count
            else math.nan
        )
