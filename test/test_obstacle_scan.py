"""The outputs for a planner: `obstacle_scan`, and the height limit of `points_obstacles`."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from lidarseg_ros.batch.bag_types import OUTPUT_BUILDER
from lidarseg_ros.geometry.poses import build_pose
from lidarseg_ros.io.pointcloud2 import view_records
from lidarseg_ros.model.classes import SEMANTIC_KITTI_OBJECTS as CLASSES
from lidarseg_ros.outputs.builder import BaseFrame, LabelledScan, OutputBuilder
from lidarseg_ros.outputs.obstacle_scan import compute_ranges
from lidarseg_ros.settings import OutputSettings

ROWS = np.array(
    [  # x, y and height in the vehicle's frame; label; obstacle
        (2, 0, 0, 40, 0),
        (3, 0, 2.5, 70, 1),  # a branch
        (4, 0, 0.5, 10, 1),
        (6, 0, 0.5, 10, 1),
        (0, 5, 0, 40, 0),
        (0, 7, 2.5, 50, 1),  # a ceiling above free ground
        (0, -2, 0, 40, 1),  # the edge of a drop
        (-3, 0, 0.3, 1, 0),  # noise
        (3, 3, 0.3, 0, 0),  # the ego vehicle
        (-3, 3, 2.5, 50, 1),  # a ceiling, with no ground in view
        (np.nan, 0, 0, 0, 0),
    ]
)
PITCHED = build_pose([1, 0.2, 1.5], Rotation.from_euler("yz", [0.5, 1]))


@pytest.fixture
def build_outputs(segmenter):
    def build(base_from_cloud, has_base=True, max_obstacle_height=2.0, **fields):
        pose, points = np.linalg.inv(base_from_cloud), np.zeros((len(ROWS), 4), np.float32)
        points[:, :3] = ROWS[:, :3] @ pose[:3, :3].T + pose[:3, 3]
        values = {
            "label": np.uint32(ROWS[:, 3]),
            "obstacle": ROWS[:, 4] > 0,
            "height": np.float32(ROWS[:, 2]),
            "level_from_cloud": base_from_cloud,
            "is_blind": False,
        }
        result = replace(segmenter(points), **values | fields)
        base = BaseFrame("base_link", pose) if has_base else None
        scan = LabelledScan(OUTPUT_BUILDER.build_cloud(points, 7), points, result, base=base)
        settings = OutputSettings(max_obstacle_height=max_obstacle_height)
        builder = OutputBuilder(OUTPUT_BUILDER, CLASSES, settings)
        return dict(builder.build_messages(scan, {"obstacle_scan", "points_obstacles"}))

    return build


def get_ranges_by_degrees(message):
    """Return the ranges that are not NaN."""
    angles = message.angle_min + message.angle_increment * np.arange(len(message.ranges))
    assert angles[-1] == pytest.approx(message.angle_max)
    pairs = zip(np.degrees(angles).round(1), message.ranges, strict=True)
    return {angle: distance for angle, distance in pairs if not np.isnan(distance)}


@pytest.mark.parametrize(
    ("base_from_cloud", "frame"), [(PITCHED, "base_link"), (np.eye(4), "velodyne")]
)
def test_ranges_are_nearest_obstacles_or_infinite_over_ground(
    build_outputs, base_from_cloud, frame
):
    message = build_outputs(base_from_cloud, has_base=frame == "base_link")["obstacle_scan"]
    assert (message.header.frame_id, message.header.stamp.nanosec) == (frame, 7)
    assert get_ranges_by_degrees(message) == pytest.approx({0: 4, 90: np.inf, -90: 2})


def test_height_limit_applies_to_the_cloud_and_the_scan(build_outputs):
    limited = view_records(build_outputs(np.eye(4))["points_obstacles"])[0]
    assert limited[["label", "height", "obstacle"]].tolist() == [(10, 0.5, 1)] * 2 + [(40, 0, 1)]
    messages = build_outputs(np.eye(4), max_obstacle_height=None)
    assert messages["points_obstacles"].width == 6
    expected = {0: 3, 90: 7, -90: 2, 135: np.hypot(3, 3)}
    assert get_ranges_by_degrees(messages["obstacle_scan"]) == pytest.approx(expected)


@pytest.mark.parametrize("pose", [PITCHED, build_pose([50, 0, 0], Rotation.identity())])
def test_scan_is_withheld_without_a_level_frame_at_the_vehicle(build_outputs, pose, caplog):
    assert build_outputs(pose, has_base=False).keys() == {"points_obstacles"}
    assert "obstacle_scan is withheld" in caplog.text


def test_blind_sensor_gives_no_obstacle_output(build_outputs):
    assert build_outputs(np.eye(4), is_blind=True) == {}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_bearing_gets_its_own_points(dtype):
    bearings = np.arange(720)
    is_obstacle, expected = np.ones(720, bool), 1 + bearings / 10
    for offset in (-0.45, 0, 0.45):
        positions = expected * np.exp(1j * (np.radians((bearings + offset) / 2) - np.pi))
        points = np.c_[positions.real, positions.imag, np.ones((720, 2))].astype(dtype)
        ranges = compute_ranges(points, np.eye(4), is_obstacle, ~is_obstacle)
        np.testing.assert_allclose(ranges, expected, rtol=1e-6)
    points[:, :2] = np.resize([[0, 0], [np.inf, 1], [np.nan, 1], [0, 100]], (720, 2))
    assert np.isnan(compute_ranges(points, np.eye(4), is_obstacle, ~is_obstacle)).all()
