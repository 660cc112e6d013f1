"""Run by test_node.py in a separate process: checks a node through its ROS interfaces.

usage: ros_checks.py CHECK DIRECTORY NODE_PID --ros-args ...
"""

import json
import os
import pickle
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import rclpy
import yaml
from diagnostic_msgs.msg import DiagnosticStatus
from lifecycle_msgs.msg import Transition
from lifecycle_msgs.srv import ChangeState, GetState
from nav_msgs.msg import Odometry
from rcl_interfaces.srv import DescribeParameters, GetParameters, ListParameters
from rclpy.parameter import parameter_value_to_python
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from ros_operator import (
    POINTS,
    call_service,
    directory,
    exchange_scan,
    node,
    reports,
    set_parameter,
    subscribe,
    wait_for_status,
    wait_until,
)
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Image, LaserScan, PointCloud2
from std_msgs.msg import String
from visualization_msgs.msg import Marker, MarkerArray

from lidarseg_ros.io.pointcloud2 import view_records
from lidarseg_ros.model.classes import SEMANTIC_KITTI, get_group_ids
from lidarseg_ros.ros.node_runner import BUILD

GROUND_IDS = get_group_ids("ground", SEMANTIC_KITTI)
BEST_EFFORT = QoSProfile(depth=10, reliability=ReliabilityPolicy.BEST_EFFORT)


def check_layouts():
    responses = subscribe(PointCloud2, "points_labelled", raw=True)
    publisher = node.create_publisher(PointCloud2, "points", 10)
    wait_until(lambda: responses, lambda: publisher.publish(PointCloud2()))
    wait_for_status("Labelling")
    responses.clear()
    for raw, is_valid in pickle.loads((directory / "sent").read_bytes()):
        expected = len(responses) + is_valid
        publisher.publish(raw)
        wait_until(lambda expected=expected: len(responses) == expected)
    (directory / "responses").write_bytes(pickle.dumps(responses))
    wait_until(lambda: wait_for_status("")[1]["refused"] == "3")


def check_lifecycle():
    def change_state(label):
        return call_service(ChangeState, "change_state", transition=Transition(label=label)).success

    responses = subscribe(PointCloud2, "points_labelled")
    publisher = node.create_publisher(PointCloud2, "points", 10)
    assert call_service(GetState, "get_state").current_state.label == "unconfigured"
    assert set_parameter("model", "gone.onnx").successful and not change_state("configure")
    wait_for_status("gone.onnx: no such model file")
    assert set_parameter("model", "").successful
    for _ in range(2):
        assert change_state("configure")
        wait_for_status("Inactive")
        assert not publisher.get_subscription_count()
        assert change_state("activate")
        exchange_scan(publisher, responses)
        assert change_state("deactivate")
        wait_until(lambda: not publisher.get_subscription_count())
        assert change_state("cleanup")
    for transition_id in (Transition.TRANSITION_DEACTIVATE, 200):
        assert not call_service(
            ChangeState, "change_state", transition=Transition(id=transition_id)
        ).success
    assert not change_state("activate")
    assert call_service(GetState, "get_state").current_state.label == "unconfigured"
    for transition_id in (Transition.TRANSITION_CONFIGURE, Transition.TRANSITION_CLEANUP):
        assert call_service(
            ChangeState, "change_state", transition=Transition(id=transition_id)
        ).success
    assert change_state("configure") and change_state("activate") and change_state("shutdown")


def dump_parameters():
    """Writes every parameter to `parameters.yaml`, in the layout of `ros2 param dump`."""
    names = call_service(ListParameters, "list_parameters").result.names
    messages = call_service(GetParameters, "get_parameters", names=names).values
    values = dict(zip(names, map(parameter_value_to_python, messages), strict=True))
    document = {f"{node.get_namespace()}/lidarseg": {"ros__parameters": values}}
    (directory / "parameters.yaml").write_text(yaml.safe_dump(document))


def wait_until_active():
    wait_until(lambda: call_service(GetState, "get_state").current_state.label == "active")


def check_derived_outputs(publisher, labelled_messages, latched_qos):
    """Every output agrees with `points_labelled`."""
    topics = [subscribe(PointCloud2, f"points_{name}") for name in ("obstacles", "static")]
    markers, maps = subscribe(MarkerArray, "object_markers"), subscribe(PointCloud2, "semantic_map")
    others = subscribe(Odometry, "lidarseg/odometry"), subscribe(LaserScan, "obstacle_scan")
    assert set_parameter("max_obstacle_height", 1.5).successful
    labelled, obstacles, static, _, odometry, laser_scan = exchange_scan(
        publisher, labelled_messages, *topics, maps, *others
    )
    table = view_records(labelled)[0]
    is_solid = table["label"] > 1
    expected = table[(table["obstacle"] == 1) & (table["height"] <= 1.5)]
    nearest_range = np.hypot(expected["x"], expected["y"]).min()
    assert abs(np.nanmin(laser_scan.ranges) - nearest_range) < 1e-4
    assert len(expected) and view_records(obstacles)[0].tolist() == expected.tolist()
    assert view_records(static)[0].tolist() == table[is_solid & (table["moving"] == 0)].tolist()
    assert (odometry.header.frame_id, odometry.child_frame_id) == ("velodyne_odom", "velodyne")
    assert maps[-1].header.frame_id == "velodyne"

    assert set_parameter("map_period", 3600).successful
    wait_until(lambda: markers and markers[-1].markers, lambda: exchange_scan(publisher, topics[0]))
    assert Marker.CUBE in {marker.type for marker in markers[-1].markers}
    maps.clear()
    exchange_scan(publisher, topics[0])
    assert not maps
    if find_spec("vision_msgs"):
        from vision_msgs.msg import Detection3DArray, LabelInfo

        infos = subscribe(LabelInfo, "label_info", latched_qos)
        objects = subscribe(Detection3DArray, "objects")
        labelled, objects = exchange_scan(publisher, labelled_messages, objects)
        wait_until(lambda: infos)
        names = {str(entry.class_id): entry.class_name for entry in infos[0].class_map}
        assert "car" in {names[d.results[0].hypothesis.class_id] for d in objects.detections}
        track_ids = set(view_records(labelled)["track_id"][0]) - {0}
        assert track_ids and track_ids <= {int(detection.id) for detection in objects.detections}


def check_unusable_input(publisher):
    """An all-NaN cloud and an empty one give a warning, and no obstacle cloud."""
    obstacles = subscribe(PointCloud2, "points_obstacles")
    exchange_scan(publisher, obstacles)
    cloud = BUILD.build_cloud(np.full_like(POINTS, np.nan), 5 * 10**9)
    status, _ = wait_for_status("NaN", lambda: publisher.publish(cloud))
    assert status.level == DiagnosticStatus.WARN
    publisher.publish(BUILD.build_cloud(POINTS[:0], 6 * 10**9))
    cloud = BUILD.build_cloud(POINTS, 7 * 10**9)
    wait_until(lambda: obstacles[-1].header.stamp.sec == 7, lambda: publisher.publish(cloud))
    assert not {5, 6} & {cloud.header.stamp.sec for cloud in obstacles}
    cloud = BUILD.build_cloud(POINTS[POINTS[:, 0] < 0], 7 * 10**9)
    wait_for_status("(front) gives no returns", lambda: publisher.publish(cloud))


def check_outputs_and_parameters():
    publisher = node.create_publisher(PointCloud2, "points", 10)
    topics = [subscribe(PointCloud2, f"points_{name}") for name in ("labelled", "filtered")]
    labelled, filtered, image = exchange_scan(publisher, *topics, subscribe(Image, "range_image"))
    table = view_records(labelled)[0]
    assert view_records(filtered)[0].tolist() == table[table["label"] != 40].tolist()
    assert 0 < filtered.width < labelled.width

    latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    legend = subscribe(String, "legend", latched)
    wait_until(lambda: legend)
    road = next(entry for entry in json.loads(legend[0].data) if entry["id"] == 40)
    assert road == {"id": 40, "name": "road", "colour": "#7d7f8c"}
    pixels = np.reshape(image.data, (image.height, image.width, 3))
    assert (pixels[-3:] == [0x7D, 0x7F, 0x8C]).all(axis=2).mean() > 0.1

    check_derived_outputs(publisher, topics[0], latched)
    check_unusable_input(publisher)
    if find_spec("autoware_perception_msgs"):
        check_tracked_objects(publisher)
    if not find_spec("tf2_msgs"):
        assert "needs the ROS package tf2_msgs" in set_parameter("publish_tf", True).reason

    assert "'person'" in set_parameter("keep", ["persn"]).reason
    assert "cannot change" in set_parameter("threads", 3).reason
    assert not set_parameter("pose_timeout", 5.0).successful
    assert set_parameter("keep", [10, 40]).successful and set_parameter("body_radius", 9).successful
    labelled, filtered = exchange_scan(publisher, *topics)
    assert set(view_records(filtered)["label"][0]) == {10}
    assert not view_records(labelled)["label"][0][np.hypot(*POINTS.T[:2]) < 8.5].any()
    assert set_parameter("keep", "ground").successful
    labels = set(view_records(exchange_scan(publisher, topics[1])[0])["label"][0])
    assert labels and labels <= {*GROUND_IDS} - {40}
    (descriptor,) = call_service(
        DescribeParameters, "describe_parameters", names=["pose_timeout"]
    ).descriptors
    assert descriptor.floating_point_range[0].to_value == 1 and "Seconds" in descriptor.description


def check_diagnostics():
    status, _ = wait_for_status("nothing publishes")
    assert status.level == DiagnosticStatus.WARN and status.name.endswith("/lidarseg")
    clock = node.create_publisher(Clock, "clock", 10)
    wait_until(
        lambda: reports and reports[-1].header.stamp.sec == 77,
        lambda: clock.publish(Clock(clock=BUILD.build_time(77 * 10**9))),
    )
    other = node.create_publisher(PointCloud2, "elsewhere", 10)
    wait_for_status(f"one of: {other.topic_name}")
    command = ["publish_laser_scans", directory, "0", *sys.argv[4:]]
    with subprocess.Popen([sys.executable, __file__, *command]) as scan_publisher:
        try:
            wait_for_status("carries sensor_msgs/msg/LaserScan, not PointCloud2")
        finally:
            scan_publisher.terminate()

    responses = subscribe(PointCloud2, "points_labelled", BEST_EFFORT)
    for qos in (10, BEST_EFFORT, 10):  # a driver that restarts with another reliability
        publisher = node.create_publisher(PointCloud2, "points", qos)
        exchange_scan(publisher, responses)
        node.destroy_publisher(publisher)
    publisher, cloud = (
        node.create_publisher(PointCloud2, "points", 10),
        BUILD.build_cloud(POINTS, 1),
    )
    status, values = wait_for_status("Labelling", lambda: publisher.publish(cloud))
    assert status.level == DiagnosticStatus.OK and float(values["output Hz"]) > 0
    assert (values["device"], values["pose source"]) == ("cpu", "the scans")
    assert values["sensor"].startswith("16 beams")
    _, values = wait_for_status(
        "faster than", lambda: [publisher.publish(cloud) for _ in range(30)]
    )
    assert int(values["skipped"]) > 0


def check_tracked_objects(publisher):
    from autoware_perception_msgs.msg import ObjectClassification, TrackedObjects
    from test_output_messages import build_object

    from lidarseg_ros.outputs.autoware import TrackedObjectsBuilder

    (message,) = exchange_scan(publisher, subscribe(TrackedObjects, "tracked_objects"))
    assert message.header.frame_id == "velodyne_odom"
    assert ObjectClassification.CAR in {o.classification[0].label for o in message.objects}

    script = Path(__file__).parents[1] / "examples/nearest_person.py"
    objects = [build_object(1, 10, 2), build_object(2, 30, 9), build_object(3, 30, 5, speed=1.5)]
    pose, builder = np.eye(4) - 8 * np.eye(4, k=3), TrackedObjectsBuilder(BUILD, SEMANTIC_KITTI)
    messages = {
        "lidarseg/odometry": BUILD.build_odometry(pose, 1),
        "tracked_objects": builder.build_objects(message.header, "velodyne", pose, objects),
    }
    command, publishers = [sys.executable, script, *sys.argv[4:]], {}
    for topic, example in messages.items():
        publishers[topic] = node.create_publisher(type(example), f"example/{topic}", 1)
        command += ["-r", f"{topic}:=example/{topic}"]
    log_path = directory / "stdout"
    with log_path.open("w") as file, subprocess.Popen(command, stdout=file) as subscriber:
        try:
            wait_until(
                lambda: "\n" in log_path.read_text(),
                lambda: [publishers[topic].publish(m) for topic, m in messages.items()],
            )
        finally:
            subscriber.kill()
    assert log_path.read_text().splitlines()[0] == "Nearest person: 5.0 m, 1.5 m/s"


def publish_laser_scans():
    node.create_publisher(LaserScan, "points", 10)
    deadline = time.monotonic() + 120
    while rclpy.ok() and time.monotonic() < deadline:  # rclpy handles SIGTERM
        time.sleep(0.1)


def check_lost_in_transport():
    publisher, cloud = (
        node.create_publisher(PointCloud2, "points", BEST_EFFORT),
        BUILD.build_cloud(POINTS, 1),
    )
    exchange_scan(publisher, subscribe(PointCloud2, "points_labelled"))
    os.kill(int(sys.argv[3]), signal.SIGSTOP)
    for _ in range(200):  # far more than the shared memory holds
        publisher.publish(cloud)
    os.kill(int(sys.argv[3]), signal.SIGCONT)
    status, values = wait_for_status("lost in transport", lambda: publisher.publish(cloud))
    assert "fastdds.xml" in status.message and int(values["lost in transport"]) > 0


globals()[sys.argv[1]]()
