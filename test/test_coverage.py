import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from lidarseg_ros import Segmenter
from lidarseg_ros.sensor.coverage import SECTOR_COUNT
from lidarseg_ros.simulation.drive import drive
from lidarseg_ros.simulation.sensors import TRAINING_SENSORS


@cache
def simulate_points(name):
    sensor = replace(TRAINING_SENSORS[name], columns=600)
    return [scan.points for scan in drive(sensor, 6, seed=2)]


def cover_sector(points, centre, width, cover_range):
    """Angles are in degrees."""
    offsets = (np.degrees(np.arctan2(points[:, 1], points[:, 0])) - centre + 180) % 360 - 180
    is_covered, covered = np.abs(offsets) < width / 2, points.copy()
    ranges = np.linalg.norm(points[is_covered, :3], axis=1, keepdims=True)
    covered[is_covered, :3] *= cover_range / ranges
    return covered


@pytest.mark.parametrize("name", ["hdl64", "vlp16", "upward-ringless"])
@pytest.mark.parametrize(
    ("centre", "width", "cover_range", "expected"),
    [
        (0, 180, np.nan, "(front) gives no returns"),
        (180, 30, 0, "(rear) gives no returns"),
        (90, 60, 0.1, "(left) is blocked"),
        (-45, 40, 0.2, "(front right) is blocked"),
    ],
)
def test_blind_sector_is_named_until_it_clears(
    segmenter, name, centre, width, cover_range, expected
):
    for index, points in enumerate(simulate_points(name)):
        is_covered = 2 <= index < 5
        points = cover_sector(points, centre, width * is_covered, cover_range)
        result = segmenter(points, stamp=0.1 * index)
        assert len(result.warnings) == is_covered and not result.is_blind
        for warning in result.warnings:
            start, end, fault = re.search(r"from (\S+) to (\S+) degrees (.*)", warning).groups()
            assert fault.startswith(expected)
            # A column of the range image can straddle the edge, which moves it by one sector.
            errors = (np.float64([start, end]) - centre + [width / 2, -width / 2] + 180) % 360 - 180
            assert np.abs(errors).sum() <= 360 / SECTOR_COUNT


def test_sector_that_is_blocked_from_the_start_warns_unless_it_is_the_robot(segmenter):
    points = cover_sector(simulate_points("vlp16")[0], 180, 90, 0.2)
    assert "(rear) is blocked" in segmenter(points).warnings[0]
    footprint = [[0, 0.3], [0, -0.3], [-0.5, -0.3], [-0.5, 0.3]]
    assert not Segmenter(device="cpu", footprint=footprint)(points).warnings


def test_cropped_view_and_open_sky_are_no_fault(segmenter):
    for index, points in enumerate(simulate_points("os1-64")):
        is_kept = (points[:, 0] > 0) & ((points[:, 2] < -0.5) | (index < 3))
        assert not segmenter(points[is_kept], stamp=0.1 * index).warnings


def test_cropped_view_that_turns_in_the_frame_is_no_fault(segmenter):
    for index, points in enumerate(simulate_points("hdl64")):
        assert not segmenter(cover_sector(points, 20 * index, 200, np.nan)).warnings


def test_view_of_only_the_robot_is_blind():
    points = simulate_points("hdl64")[0]
    near_points = points[np.linalg.norm(points[:, :2], axis=1) < 7]
    assert Segmenter(device="cpu", body_radius=8)(near_points).is_blind


@pytest.mark.parametrize("point_count", [0, 3, 500])
def test_next_to_nothing_in_view_is_blind(segmenter, point_count):
    first, second, third, *_ = simulate_points("hdl64")
    assert not segmenter(first).is_blind
    result = segmenter(np.random.default_rng(0).permutation(second)[:point_count])
    assert result.is_blind and any("Next to nothing" in warning for warning in result.warnings)
    assert not segmenter(third).is_blind
