"""Checks on degenerate input. As a program, it runs them all with numba's bounds checks on."""

import numpy as np
import pytest

from lidarseg_ros import Segmenter
from lidarseg_ros.runtime.jit import kernel
from lidarseg_ros.simulation.drive import drive
from lidarseg_ros.simulation.sensors import SENSORS

SEEDS = range(30)
INVALID_POINTS = np.float32(
    [[0, 0, 0, 1], [np.nan, 1, 1, 1], [5, np.inf, 1, 1], [5, 5, -np.inf, 1], [1e30] * 4]
)


def assert_valid_result(segmenter, result, point_count):
    assert result.label.shape == (point_count,)
    assert np.isin(result.label, [0, *(entry.id for entry in segmenter.classes)]).all()
    assert np.isfinite(result.probability).all()


def check_random_input(segmenter, seed):
    random = np.random.default_rng(seed)
    size = random.choice([0, 1, 2, 50, 5000])
    points = random.normal(0, 10 ** random.uniform(-2, 3, 4), (size, 4)).astype(np.float32)
    points[:, random.random(4) < 0.2] = random.choice([0, 5])
    noise = random.random(points.shape) < random.choice([0, 0.2])
    points[noise] = random.integers(0, 2**32, noise.sum(), np.uint32).view(np.float32)
    for pose in (None, None, np.eye(4), np.eye(4) + 0.1 * np.eye(4, k=3)):
        result = segmenter(points, pose, None, random.integers(-5, 600, size), points[:, 3])
        assert_valid_result(segmenter, result, size)


def check_interrupted_drive(segmenter):
    """Degenerate scans meet a filled map, live tracks and a running odometry."""
    faults = [
        lambda points: np.vstack([INVALID_POINTS, points]),
        lambda points: points[:0],
        lambda points: points[:1],
        lambda points: points[:1].repeat(5000, axis=0),
        lambda points: np.full_like(points, np.nan),
        lambda points: points * [1, 1, 0, 1],
    ]
    scans = drive(SENSORS["vlp16"], 3 * len(faults), seed=2)
    for index, (points, _, pose, stamp) in enumerate(scans):
        points = faults[index // 3](points) if index % 3 == 2 else points
        times = np.linspace(0, 0.1, len(points))
        result = segmenter(points, pose if index < 9 else None, stamp, None, times)
        assert_valid_result(segmenter, result, len(points))
        assert np.isfinite(segmenter.get_map().points).all()


def get_second_element(values):
    return values[1]


if __name__ == "__main__":
    with pytest.raises(IndexError):  # the view's base array keeps an unchecked read valid
        kernel(get_second_element)(np.zeros(2)[:1])
    with Segmenter(device="cpu", threads=1) as shared_segmenter:
        check_interrupted_drive(shared_segmenter)
        for input_seed in SEEDS:
            shared_segmenter.reset()
            check_random_input(shared_segmenter, input_seed)
