"""The output messages and the `Labeller`, with rosbags' message classes."""

import json
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from lidarseg_ros import labeller
from lidarseg_ros.batch.bag_types import OUTPUT_BUILDER, OUTPUT_TYPES
from lidarseg_ros.fusion.bayes_filter import SemanticMap
from lidarseg_ros.geometry.poses import build_pose
from lidarseg_ros.geometry.quaternions import compute_quaternion
from lidarseg_ros.io.lidar_frames import list_lidar_frames, select_viewpoint
from lidarseg_ros.io.pointcloud2 import view_records
from lidarseg_ros.io.scans import Scan
from lidarseg_ros.model.classes import SEMANTIC_KITTI_OBJECTS as CLASSES
from lidarseg_ros.objects.tracker import TrackedObject
from lidarseg_ros.outputs.builder import LabelledScan, OutputBuilder, RateLimiter
from lidarseg_ros.outputs.objects import MarkerBuilder, build_detections
from lidarseg_ros.outputs.replay import attach_twists
from lidarseg_ros.settings import OutputSettings


def build_object(track_id, label, x, speed=0.0):
    position, size, velocity = np.array([[x, 0, 0], [4, 2, 1.5], [0, speed, 0]])
    return TrackedObject(track_id, label, 0.9, position, size, 0.5, velocity, speed > 0)


@pytest.fixture
def build_outputs(segmenter):
    """Build the messages of a cloud with the given labels, whose x is the point's index."""

    def build(labels, topics, settings=None, semantic_map=None, **fields):
        points = np.zeros((len(labels), 4), np.float32)
        points[:, 0] = np.arange(len(labels))
        result = replace(segmenter(points), label=np.uint32(labels), **{"is_blind": False} | fields)
        scan = LabelledScan(OUTPUT_BUILDER.build_cloud(points, 7), result, None, semantic_map)
        builder = OutputBuilder(OUTPUT_BUILDER, CLASSES, settings or OutputSettings())
        return dict(builder.build_messages(scan, topics))

    return build


def test_subsets_select_by_class_and_motion(build_outputs):
    messages = build_outputs(
        [0, 1, 40, 72, 10, 10, 30, 99],
        {"points_obstacles", "points_static", "points_filtered"},
        OutputSettings(keep="vehicles, people, ground", remove="terrain"),
        moving=np.arange(8) == 5,
    )
    assert {topic: view_records(m)["x"][0].tolist() for topic, m in messages.items()} == {
        "points_obstacles": [4, 5, 6, 7],
        "points_static": [2, 3, 4, 6, 7],
        "points_filtered": [2, 4, 5, 6],
    }


def test_obstacle_cloud_is_empty_for_free_ground_and_absent_for_a_blind_sensor(build_outputs):
    assert build_outputs([40, 0], {"points_obstacles"})["points_obstacles"].width == 0
    assert build_outputs([40, 0], {"points_obstacles", "objects"}, is_blind=True) == {}


def test_odometry_has_the_covariances_of_the_result(build_outputs):
    covariance = np.diag(np.arange(1.0, 7))
    (message,) = build_outputs([40], {"~/odometry"}, pose_covariance=covariance).values()
    np.testing.assert_array_equal(message.pose.covariance, covariance.ravel())
    assert (np.reshape(message.twist.covariance, (6, 6)).diagonal() == 1e6).all()


def test_map_is_in_the_cloud_frame_and_exact_at_utm_coordinates(build_outputs):
    pose = build_pose([4e5, 5.4e6, 100], Rotation.from_euler("xz", [0.1, 2]))
    expected = np.array([[1.01, 2.02, 3.03], [-40.04, 5.05, 0]])
    voxels = SemanticMap(
        expected @ pose[:3, :3].T + pose[:3, 3], np.uint32([40, 50]), np.float32([0.5, 1])
    )
    (cloud,) = build_outputs([40], {"semantic_map"}, semantic_map=voxels, pose=pose).values()
    table = view_records(cloud)[0]
    np.testing.assert_allclose(np.transpose([table[axis] for axis in "xyz"]), expected, atol=1e-5)
    assert cloud.header.frame_id == "velodyne" and table["label"].tolist() == [40, 50]
    assert table["rgb"].view("u4")[0] == 0x7D7F8C


def test_rate_limiter_restarts_when_time_jumps_back():
    limiter = RateLimiter()
    assert [t for t in (5, 5.5, 6, 6.9, 2, 2.5) if limiter.try_acquire(t, 1)] == [5, 6, 2]


def test_stale_markers_are_deleted_for_each_frame_id():
    builder = MarkerBuilder(OUTPUT_BUILDER, CLASSES)

    def build_actions(frame, *objects):
        markers = builder.build_markers(OUTPUT_BUILDER.build_header(1, frame), objects).markers
        return {(marker.ns, marker.id): marker.action for marker in markers}

    assert build_actions("a", build_object(1, 10, 5, speed=2), build_object(2, 30, 5)) == {
        ("a/car", 1): 0,
        ("a/car/velocity", 1): 0,
        ("a/person", 2): 0,
    }
    assert build_actions("b") == {}
    assert build_actions("a", build_object(1, 10, 5)) == {
        ("a/car", 1): 0,
        ("a/car/velocity", 1): 2,
        ("a/person", 2): 2,
    }


def test_detection_has_the_box_class_and_track_id():
    header = OUTPUT_BUILDER.build_header(1, "a")
    (detection,) = build_detections(OUTPUT_BUILDER, header, [build_object(7, 30, 5)]).detections
    box, hypothesis = detection.bbox, detection.results[0].hypothesis
    assert (detection.id, hypothesis.class_id, hypothesis.score) == ("7", "30", 0.9)
    assert (box.center.position.x, box.size.x, box.size.y, box.size.z) == (5, 4, 2, 1.5)
    assert 2 * np.arctan2(box.center.orientation.z, box.center.orientation.w) == pytest.approx(0.5)


@pytest.mark.skipif(not find_spec("vision_msgs"), reason="vision_msgs has no wheel")
@pytest.mark.parametrize("name", ["Detection3DArray", "LabelInfo"])
def test_bag_type_hash_equals_that_of_vision_msgs(name):
    from ament_index_python.packages import get_package_share_directory

    path = Path(get_package_share_directory("vision_msgs"), f"msg/{name}.json")
    if not path.exists():
        pytest.skip("Humble has no type hashes")
    expected = json.loads(path.read_text())["type_hashes"][0]["hash_string"]
    assert OUTPUT_TYPES.hash_rihs01(f"vision_msgs/msg/{name}") == expected


def test_twist_of_a_circular_drive_is_constant_in_the_sensor_frame():
    stamps, radius, yaw_rate = np.array([0, 0.1, 0.2, 0.5]), 20, 0.5
    poses = [
        build_pose([radius * np.sin(a), radius * (1 - np.cos(a)), 0], Rotation.from_euler("z", a))
        for a in yaw_rate * stamps
    ]
    scans = [Scan(None, None, None, *values) for values in zip(poses, stamps, strict=True)]
    for _, twist in attach_twists(scans):
        np.testing.assert_allclose(twist, [0, 0, yaw_rate, radius * yaw_rate, 0, 0], atol=1e-9)
    assert [twist for _, twist in attach_twists(scans[:1])] == [None]


def test_alternating_frame_ids_have_separate_state(segmenter, simulated, monkeypatch):
    monkeypatch.setattr(labeller, "MAX_FRAME_IDS", 2)
    scans = [Scan(s.points, None, None, s.pose, s.stamp, "front") for s in simulated[:3]]
    label_scan = labeller.Labeller(segmenter)
    expected = [label_scan(scan).probability for scan in scans]
    label_scan.reset()
    for scan, probability in zip(scans, expected, strict=True):
        np.testing.assert_array_equal(label_scan(scan).probability, probability)
        rear = label_scan(scan._replace(points=scan.points[::4] * [-1, -1, 1, 1], frame="rear"))
        assert not any("frame ids" in warning for warning in rear.warnings)
    evicting = label_scan(scans[0]._replace(frame="third"))
    np.testing.assert_array_equal(evicting.probability, expected[0])
    assert "frame ids" in evicting.warnings[-1]


def test_viewpoint_is_that_of_the_only_lidar_below_the_cloud_frame():
    parents = {"base_link": "odom", "os_sensor": "base_link", "os_lidar": "os_sensor"}
    assert list_lidar_frames(parents | {"lidar_imu": "os_sensor"}, "odom") == [
        "os_lidar",
        "os_sensor",
    ]
    assert list_lidar_frames(parents, "os_sensor") == list_lidar_frames(parents, "map") == []
    front, housing, rear = (build_pose([x, 0, 2], Rotation.identity()) for x in (1, 1.04, -1))
    assert select_viewpoint([None, front, housing]) is front
    assert select_viewpoint([front, rear]) is None and select_viewpoint([None]) is None


def test_quaternion_equals_that_of_scipy_also_for_half_turns():
    vectors = [*np.pi * np.eye(3), np.zeros(3), *np.random.default_rng(0).normal(0, 2, (50, 3))]
    for matrix in Rotation.from_rotvec(vectors).as_matrix():
        quaternion = compute_quaternion(matrix)
        assert np.linalg.norm(quaternion) == pytest.approx(1) and quaternion[3] >= 0
        np.testing.assert_allclose(Rotation.from_quat(quaternion).as_matrix(), matrix, atol=1e-12)
