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
