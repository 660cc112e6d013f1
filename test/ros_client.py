"""Run by test_node.py in a separate process: publishes clouds, and saves the outputs.

usage: ros_client.py SCENARIO[,SCENARIO...] DIRECTORY OUTPUT NODE_PID --ros-args ...
"""

import pickle
import sys
import time
from pathlib import Path

import numpy as np
import rclpy
from nav_msgs.msg import Odometry
from rclpy.qos import QoSProfile, ReliabilityPolicy
from scipy.spatial.transform import Rotation
from sensor_msgs.msg import PointCloud2
from std_srvs.srv import Trigger

from lidarseg_ros.geometry.poses import build_pose
from lidarseg_ros.io.kitti import read_frames
from lidarseg_ros.io.messages import get_stamp_seconds, to_pose_matrix
from lidarseg_ros.io.scans import read_scan
from lidarseg_ros.ros.node_runner import BUILD
from lidarseg_ros.ros.replay import ScanPublisher

scenarios, (directory, output) = sys.argv[1].split(","), sys.argv[2:4]
MOUNTING = build_pose([1.0, 0.2, 1.5], Rotation.from_euler("z", 1.0))

rclpy.init()
node = rclpy.create_node("client")
scans = ScanPublisher(node, with_tf="tf" in scenarios)
best_effort_qos = QoSProfile(depth=10, reliability=ReliabilityPolicy.BEST_EFFORT)
if "best_effort" in scenarios:
    node.destroy_publisher(scans.clouds)
    scans.clouds = node.create_publisher(PointCloud2, "points", best_effort_qos)
received, odometry = {}, []
node.create_subscription(Odometry, "lidarseg/odometry", odometry.append, 100)
node.create_subscription(
    PointCloud2,
    "points_labelled",
    lambda cloud: received.update({(cloud.header.stamp.sec, cloud.header.stamp.nanosec): cloud}),
    best_effort_qos if "best_effort" in scenarios else 10,
)


def wait_until(condition, timeout, repeat=lambda: None):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out waiting for the node"
        repeat()
        rclpy.spin_once(node, timeout_sec=0.1)


def send_pose(pose, stamp):
    if "tf" in scenarios:
        scans.tf.publish(BUILD.build_tf(pose, stamp, ("odom", "base_link")))
    elif "odometry" in scenarios:
        message = BUILD.build_odometry(pose @ np.linalg.inv(MOUNTING), stamp)
        message.child_frame_id = "base_link"
        scans.odometry.publish(message)


def send_probe():
    send_pose(np.eye(4), 1)
    empty = PointCloud2()
    empty.header.frame_id = "velodyne"
    scans.clouds.publish(empty)
    time.sleep(0.2)


poses = scans.tf or scans.odometry
wait_until(lambda: received and poses.get_subscription_count(), 200, send_probe)
for _ in range(5):
    send_probe()

reset = node.create_client(Trigger, "lidarseg/reset")
responses = []
for frame in read_frames(Path(directory)):
    stamp = round((frame.stamp + 100) * 1e9)
    cloud = BUILD.build_cloud(read_scan(frame.path), stamp)
    if "reset" in scenarios:
        wait_until(reset.service_is_ready, 30)
        response = reset.call_async(Trigger.Request())
        wait_until(response.done, 30)
        assert response.result().success
    if "malformed" in scenarios:
        malformed = BUILD.build_cloud(np.ones((9, 4)), 5)
        malformed.width = 1000
        scans.clouds.publish(malformed)
    # Poses on both sides of the stamp, the second one late: they must be waited for.
    step = np.eye(4)
    step[0, 3] = 0.5
    send_pose(np.linalg.inv(step) @ frame.pose, stamp - 20_000_000)
    scans.clouds.publish(cloud)
    time.sleep(0.03)
    send_pose(step @ frame.pose, stamp + 20_000_000)
    key = divmod(stamp, 10**9)
    wait_until(lambda key=key: key in received, 30)
    responses.append(received[key])

wait_until(lambda: odometry and odometry[-1].header.stamp == responses[-1].header.stamp, 30)
records = [
    {
        "frame": cloud.header.frame_id,
        "stamp": get_stamp_seconds(cloud),
        "shape": (cloud.height, cloud.width, cloud.point_step, cloud.row_step),
        "fields": [(f.name, f.offset, f.datatype, f.count) for f in cloud.fields],
        "data": bytes(cloud.data),
    }
    for cloud in responses
]
pose, velocity = odometry[-1].pose.pose, odometry[-1].twist.twist.linear
records[-1] |= {
    "world_frame": odometry[-1].header.frame_id,
    "pose": to_pose_matrix(pose.position, pose.orientation),
    "velocity": [velocity.x, velocity.y, velocity.z],
}
if "tf" in scenarios:  # only a real ROS has tf2, and with it this independent reader
    from sensor_msgs_py.point_cloud2 import read_points

    for entry, cloud in zip(records, responses, strict=True):
        entry["label"] = read_points(cloud)["label"].tolist()
Path(output).write_bytes(pickle.dumps(records))
