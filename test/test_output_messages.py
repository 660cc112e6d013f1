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
from lidarseg_ros.io.messages import to_pose_matrix
from lidarseg_ros.io.pointcloud2 import view_records
from lidarseg_ros.io.scans import Scan
from lidarseg_ros.model.class_table import ClassTable
from lidarseg_ros.model.classes import SEMANTIC_KITTI_OBJECTS as CLASSES
from lidarseg_ros.objects.tracked_object import TrackedObject, build_objects
from lidarseg_ros.objects.tracks import TRACK_DTYPE
from lidarseg_ros.outputs.builder import BaseFrame, LabelledScan, OutputBuilder, RateLimiter
from lidarseg_ros.outputs.objects import MarkerBuilder, build_detections
from lidarseg_ros.outputs.odometry_tf import OdometryLinks
from lidarseg_ros.outputs.replay import attach_twists
from lidarseg_ros.settings import OutputSettings


def build_object(track_id, label, x, speed=0.0):
    position, size, velocity = np.array([[x, 0, 0], [4, 2, 1.5], [0, speed, 0]])
    orientation, covariance = Rotation.from_euler("z", 0.5).as_matrix(), np.diag(np.arange(1.0, 7))
    values = position, size, 0.5, velocity, speed > 0, orientation, covariance
    return TrackedObject(track_id, label, 0.9, *values)


@pytest.fixture
def build_outputs(segmenter):
    """Build the messages of a cloud with the given labels, whose x is the point's index."""

    def build(labels, topics, settings=None, semantic_map=None, **fields):
        points = np.zeros((len(labels), 4), np.float32)
        points[:, 0] = np.arange(len(labels))
        result = replace(segmenter(points), label=np.uint32(labels), **{"is_blind": False} | fields)
        scan = LabelledScan(
            OUTPUT_BUILDER.build_cloud(points, 7), points, result, semantic_map=semantic_map
        )
        builder = OutputBuilder(OUTPUT_BUILDER, CLASSES, settings or OutputSettings())
        return dict(builder.build_messages(scan, topics))

    return build


def test_subsets_select_by_class_and_motion(build_outputs):
    messages = build_outputs(
        [0, 1, 40, 72, 10, 10, 30, 99],
        {"points_obstacles", "points_static", "points_filtered"},
        OutputSettings(keep="vehicles, people, ground", remove="terrain"),
        moving=np.arange(8) == 5,
        obstacle=np.arange(8) > 3,
    )
    assert {topic: view_records(m)["x"][0].tolist() for topic, m in messages.items()} == {
        "points_obstacles": [4, 5, 6, 7],
        "points_static": [2, 3, 4, 6, 7],
        "points_filtered": [2, 4, 5, 6],
    }


def test_obstacle_cloud_is_empty_for_free_ground_and_absent_for_a_blind_sensor(build_outputs):
    assert build_outputs([40, 0], {"points_obstacles"})["points_obstacles"].width == 0
    assert (
        build_outputs([40, 0], {"points_obstacles", "objects", "tracked_objects"}, is_blind=True)
        == {}
    )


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
        ("a/car/text", 1): 0,
        ("a/car/velocity", 1): 0,
        ("a/person", 2): 0,
        ("a/person/text", 2): 0,
    }
    assert build_actions("b") == {}
    assert build_actions("a", build_object(1, 10, 5)) == {
        ("a/car", 1): 0,
        ("a/car/text", 1): 0,
        ("a/car/velocity", 1): 2,
        ("a/person", 2): 2,
        ("a/person/text", 2): 2,
    }


def test_detection_has_the_box_class_and_track_id():
    header = OUTPUT_BUILDER.build_header(1, "a")
    (detection,) = build_detections(OUTPUT_BUILDER, header, [build_object(7, 30, 5)]).detections
    box, hypothesis = detection.bbox, detection.results[0].hypothesis
    assert (detection.id, hypothesis.class_id, hypothesis.score) == ("7", "30", 0.9)
    assert (box.center.position.x, box.size.x, box.size.y, box.size.z) == (5, 4, 2, 1.5)
    assert 2 * np.arctan2(box.center.orientation.z, box.center.orientation.w) == pytest.approx(0.5)
    variances = detection.results[0].pose.covariance[::7]
    np.testing.assert_allclose(variances, [1, 2, 3, 0.05**2, 0.05**2, 0.2**2])


def test_marker_text_has_the_class_and_speed_above_the_box():
    objects = [build_object(1, 10, 5, speed=2.04), build_object(2, 30, 9)]
    header = OUTPUT_BUILDER.build_header(1, "a")
    markers = MarkerBuilder(OUTPUT_BUILDER, CLASSES).build_markers(header, objects).markers
    texts = [
        (m.text, m.pose.position.x, round(m.pose.position.z, 6)) for m in markers if m.type == 9
    ]
    assert texts == [("car\n2.0m/s", 5, 1.25), ("person", 9, 1.25)]


def test_box_of_a_pitched_sensor_is_upright_and_has_the_covariance_of_its_filter():
    tracks, table = np.zeros(1, TRACK_DTYPE), ClassTable(CLASSES)
    values = {"axis": 1j, "is_transposed": True, "size": 2 + 4j, "top": 1.5, "velocity": 3}
    values |= {"position_variance": (1, 2), "covariance": (0.1, 0.2), "velocity_variance": (3, 4)}
    for name, value in (values | {"is_reported": True, "moving": True}).items():
        tracks[name] = value
    cloud_from_level = build_pose([0, 0, 0], Rotation.from_euler("yz", [0.5, 1]))
    (tracked,) = build_objects(tracks, table, cloud_from_level)
    np.testing.assert_allclose(tracked.orientation, cloud_from_level[:3, :3], atol=1e-12)
    level_from_cloud = np.kron(np.eye(2), cloud_from_level[:3, :3].T)
    expected = np.diag([2, 1, 0.01, 4, 3, 0.01])
    expected[[0, 3, 1, 4], [3, 0, 4, 1]] = 0.2, 0.2, 0.1, 0.1
    covariance = level_from_cloud @ tracked.covariance @ level_from_cloud.T
    np.testing.assert_allclose(covariance, expected, atol=1e-12)

    header = OUTPUT_BUILDER.build_header(1, "a")
    for pose in (
        build_detections(OUTPUT_BUILDER, header, [tracked]).detections[0].bbox.center,
        MarkerBuilder(OUTPUT_BUILDER, CLASSES).build_markers(header, [tracked]).markers[0].pose,
    ):
        matrix = to_pose_matrix(pose.position, pose.orientation)
        np.testing.assert_allclose(matrix[:3, :3], tracked.orientation, atol=1e-12)


def test_tracked_objects_are_in_the_world_frame_with_twists_in_their_own(build_outputs):
    pose = build_pose([100, 200, 3], Rotation.from_euler("z", np.pi / 2))
    objects = build_object(258, 30, 5, speed=2), build_object(3, 10, 9), build_object(4, 99, 9)
    (message,) = build_outputs([40], {"tracked_objects"}, pose=pose, objects=objects).values()
    assert (message.header.frame_id, message.header.stamp.nanosec) == ("velodyne_odom", 7)
    assert [tracked.classification[0].label for tracked in message.objects] == [7, 1, 0]
    person, car = (tracked.kinematics for tracked in message.objects[:2])
    assert [(k.is_stationary, k.orientation_availability) for k in (person, car)] == [
        (0, 2),
        (1, 1),
    ]
    assert message.objects[0].object_id.uuid[-4:].tolist() == [0, 0, 1, 2]
    assert message.objects[0].shape.dimensions.x == 4

    box, twist = person.pose_with_covariance, person.twist_with_covariance
    expected = build_pose([100, 205, 3], Rotation.from_euler("z", np.pi / 2 + 0.5))
    actual = to_pose_matrix(box.pose.position, box.pose.orientation)
    np.testing.assert_allclose(actual, expected, atol=1e-12)
    np.testing.assert_allclose(box.covariance[:15:7], [2, 1, 3])
    linear = twist.twist.linear
    assert (linear.x, linear.y) == pytest.approx((2 * np.sin(0.5), 2 * np.cos(0.5)))
    assert twist.covariance[0] == pytest.approx(4 + np.sin(0.5) ** 2)


@pytest.mark.parametrize(
    "type_name",
    [
        "vision_msgs/msg/Detection3DArray",
        "vision_msgs/msg/LabelInfo",
        "autoware_perception_msgs/msg/TrackedObjects",
    ],
)
def test_bag_type_hash_equals_that_of_the_installed_package(type_name):
    package, _, name = type_name.split("/")
    if not find_spec(package):
        pytest.skip(f"{package} has no wheel")
    from ament_index_python.packages import get_package_share_directory

    path = Path(get_package_share_directory(package), f"msg/{name}.json")
    if not path.exists():
        pytest.skip("Humble has no type hashes")
    expected = json.loads(path.read_text())["type_hashes"][0]["hash_string"]
    assert OUTPUT_TYPES.hash_rihs01(type_name) == expected


def test_published_tf_starts_at_the_base_frame_and_connects_the_odometry(segmenter, caplog):
    mounting = build_pose([1, 0, 2], Rotation.from_euler("y", 0.5))
    motion = build_pose([3, 1, 0], Rotation.from_euler("z", 0.3))
    points, base = np.ones((1, 4), np.float32), BaseFrame("base_link", np.linalg.inv(mounting))
    result = replace(segmenter(points), label=np.uint32([40]), pose=base.pose @ motion @ mounting)
    scan = LabelledScan(OUTPUT_BUILDER.build_cloud(points, 7), points, result, base=base)
    links = OdometryLinks()
    assert links.compute_links(scan._replace(base=None), "odom") == []
    assert "publish_tf needs the pose of velodyne" in caplog.text
    vehicle, odometry = links.compute_links(scan, "odom")
    assert (vehicle.frames, odometry.frames) == (("odom", "base_link"), ("odom", "velodyne_odom"))
    np.testing.assert_allclose([vehicle.pose, odometry.pose], [motion, mounting], atol=1e-12)

    given = scan._replace(world_frame="world", result=replace(result, pose=motion @ mounting))
    (vehicle,) = links.compute_links(given, "odom")
    assert vehicle.frames == ("world", "base_link")
    np.testing.assert_allclose(vehicle.pose, motion, atol=1e-12)
    scan.cloud.header.frame_id = "rear"
    assert links.compute_links(scan, "odom") == []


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
