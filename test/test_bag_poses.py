"""A cloud's pose, viewpoint and up direction, from a bag's TF and odometry."""

import numpy as np
import pytest
from bag_builders import POINTS
from scipy.spatial.transform import Rotation

from lidarseg_ros.geometry.poses import build_pose
from lidarseg_ros.io.bags.writer import BUILD, create_bag
from lidarseg_ros.io.recordings import open_recording

MOUNTING = build_pose([1.0, 0.2, 1.7], Rotation.from_euler("xz", [180, 30], degrees=True))
STAMP = 1.05  # between two transforms


def get_vehicle_pose(stamp):
    return build_pose([5 * stamp, 0, 0], Rotation.from_euler("z", stamp))


def read_scan(tmp_path, frame, static=(), moving=(), repeated=(), odometry=None):
    """Each link is a parent and a child. `repeated` links are constant, but published on /tf."""
    with create_bag(tmp_path / "a.mcap") as writer:
        for *frames, pose in static:
            writer.write("/tf_static", 1, BUILD.build_tf(pose, 1, frames))
        for time in (10**9, 11 * 10**8):
            for frames in moving:
                writer.write(
                    "/tf", time, BUILD.build_tf(get_vehicle_pose(time / 1e9), time, frames)
                )
            for frames in repeated:
                writer.write("/tf", time, BUILD.build_tf(MOUNTING, time, frames))
            if odometry:
                pose = get_vehicle_pose(time / 1e9)
                writer.write("/ekf", time, BUILD.build_odometry(pose, time, None, odometry))
        cloud = BUILD.build_cloud(POINTS[0], round(STAMP * 1e9))
        cloud.header.frame_id = frame
        writer.write("/points", 2 * 10**9, cloud)
    (scan,) = open_recording(tmp_path / "a.mcap")
    return scan


@pytest.mark.parametrize("parent", ["base_link", "/robot1/base_link", "chassis"])
def test_static_tf_gives_the_up_direction(tmp_path, parent):
    scan = read_scan(tmp_path, "lidar", [(parent, "lidar", MOUNTING)])
    np.testing.assert_allclose(scan.up, [0, 0, -1], atol=1e-9)
    assert scan.pose is None and scan.viewpoint is None


@pytest.mark.parametrize("root", ["os_sensor", "camera_init", "imu_link"])
def test_a_sensor_frame_as_root_gives_no_up_direction(tmp_path, root):
    assert read_scan(tmp_path, "os_lidar", [(root, "os_lidar", MOUNTING)]).up is None


def test_poses_come_from_tf_in_the_continuous_frame(tmp_path):
    moving = [("odom", "base_link"), ("map", "odom")]
    scan = read_scan(tmp_path, "lidar", moving=moving, repeated=[("base_link", "lidar")])
    np.testing.assert_allclose(scan.pose, get_vehicle_pose(STAMP) @ MOUNTING, atol=1e-6)


@pytest.mark.parametrize(
    "links", [{"repeated": [("rig", "lidar")]}, {"moving": [("base_link", "lidar")]}]
)
def test_a_mounting_or_a_joint_on_tf_is_not_a_pose(tmp_path, links):
    assert read_scan(tmp_path, "lidar", **links).pose is None


def test_vehicle_frame_cloud_gets_the_viewpoint_of_the_only_lidar(tmp_path):
    static = [("base_link", "velodyne", MOUNTING), ("base_link", "camera", np.eye(4))]
    scan = read_scan(tmp_path, "base_link", static, [("odom", "base_link")])
    np.testing.assert_allclose(scan.viewpoint, MOUNTING, atol=1e-9)
    np.testing.assert_allclose(scan.pose, get_vehicle_pose(STAMP), atol=1e-6)
    np.testing.assert_allclose(scan.up, [0, 0, 1], atol=1e-9)


def test_merged_cloud_has_no_viewpoint(tmp_path):
    static = [("base_link", "lidar_front", MOUNTING), ("base_link", "lidar_rear", np.eye(4))]
    assert read_scan(tmp_path, "base_link", static).viewpoint is None


@pytest.mark.parametrize(
    "source", [{"moving": [("map", "base_link")]}, {"odometry": ("map", "base_link")}]
)
def test_map_frame_cloud_gets_a_moving_viewpoint(tmp_path, source):
    scan = read_scan(tmp_path, "map", [("base_link", "lidar", MOUNTING)], **source)
    np.testing.assert_allclose(scan.viewpoint, get_vehicle_pose(STAMP) @ MOUNTING, atol=1e-6)
    np.testing.assert_allclose(scan.pose, np.eye(4), atol=1e-6)


def test_a_loop_in_tf_gives_no_pose(tmp_path):
    assert read_scan(tmp_path, "a", [("a", "b", MOUNTING), ("b", "a", MOUNTING)]).pose is None


def write_fleet_bag(path, cloud_topics, tf_namespaces, odom_topics=()):
    """All robots share their frame ids. Robot `index` drives at y = index, or 10 more by odometry.

    Its LiDAR is 1 + index metres high.
    """
    with create_bag(path) as writer:
        for index, namespace in enumerate(tf_namespaces):
            mounting = build_pose([0, 0, 1 + index], Rotation.identity())
            message = BUILD.build_tf(mounting, 1, ("base_link", "velodyne"))
            writer.write(f"{namespace}/tf_static", 1, message)
        for time in (10**9, 11 * 10**8):
            for index, namespace in enumerate(tf_namespaces):
                pose = build_pose([time / 1e9, index, 0], Rotation.identity())
                message = BUILD.build_tf(pose, time + index, ("odom", "base_link"))
                writer.write(f"{namespace}/tf", time, message)
            for index, topic in enumerate(odom_topics):
                pose = build_pose([time / 1e9, 10 + index, 0], Rotation.identity())
                message = BUILD.build_odometry(pose, time, None, ("odom", "velodyne"))
                writer.write(topic, time, message)
        for topic in cloud_topics:
            writer.write(topic, 2 * 10**9, BUILD.build_cloud(POINTS[0], round(STAMP * 1e9)))
    return path


@pytest.mark.parametrize(
    ("cloud_topics", "tf_namespaces", "odom_topics", "expected_y_z"),
    [
        (["/robot1/points"], ["/robot1", "/robot2"], [], (0, 1)),
        (["/robot2/lidar/points"], ["/robot1", "/robot2"], [], (1, 2)),
        (["/robot10/points"], ["/robot1", "/robot10", ""], [], (1, 2)),
        (["/ouster/points"], ["", "/robot2"], [], (0, 1)),
        (["/ouster/points"], ["/robot1"], [], (0, 1)),
        (["/points"], ["/robot1", "/robot2"], [], None),
        (["/robot2/points", "/robot1/points"], ["/robot1"], ["/robot1/odom"], None),
        (["/robot1/points"], ["/robot1", "/robot2"], ["/robot2/odom"], (0, 1)),
        (["/robot1/points"], ["/robot1", ""], ["/odom"], (0, 1)),
        (["/robot2/points"], ["/robot1", "/robot2"], ["/robot1/ekf", "/robot2/ekf"], (11, 0)),
        (["/robot2/points"], [], ["/robot1/odom", "/robot2/odom"], (11, 0)),
        (["/ouster/points"], [""], ["/odom", "/ouster/odom"], (10, 0)),
    ],
)
def test_poses_come_from_the_namespace_of_the_cloud(
    tmp_path, cloud_topics, tf_namespaces, odom_topics, expected_y_z
):
    path = write_fleet_bag(tmp_path / "a.mcap", cloud_topics, tf_namespaces, odom_topics)
    (scan,) = open_recording(path, cloud_topics[0])
    if expected_y_z is None:
        assert scan.pose is None
    else:
        np.testing.assert_allclose(scan.pose[:3, 3], [STAMP, *expected_y_z], atol=1e-6)
