"""`replay_node`: plays a KITTI directory on `points`, with its poses and clock."""

import time
from importlib.util import find_spec
from itertools import count
from pathlib import Path

import numpy as np
import rclpy
from nav_msgs.msg import Odometry
from rclpy.duration import Duration
from rclpy.node import Node
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import PointCloud2

from lidarseg_ros.io.kitti import read_frames
from lidarseg_ros.io.messages import to_nanoseconds
from lidarseg_ros.io.tables import build_table
from lidarseg_ros.outputs.replay import attach_twists, build_base_pose, build_mounting
from lidarseg_ros.ros.node_runner import (
    BUILD,
    LATCHED_QOS,
    forward_logs,
    import_message_class,
    run_node,
)
from lidarseg_ros.ros.parameters import declare_settings
from lidarseg_ros.settings import ReplaySettings

_MAX_PAUSE_SECONDS = 1.0  # seconds, where frames are missing


class ScanPublisher:
    """Publishers of clouds and odometry and, `with_tf`, of the transforms."""

    def __init__(self, node: Node, with_tf: bool) -> None:
        self.clouds = node.create_publisher(PointCloud2, "points", 5)
        self.odometry = node.create_publisher(Odometry, "odom", 100)
        self.tf = None
        if with_tf:
            self.tf = node.create_publisher(
                import_message_class("tf2_msgs/msg/TFMessage"), "/tf", 100
            )
            static_tf = node.create_publisher(self.tf.msg_type, "/tf_static", LATCHED_QOS)
            static_tf.publish(build_mounting(BUILD, 0))

    def publish_pose(
        self, pose: np.ndarray | None, time: int, twist: np.ndarray | None = None
    ) -> None:
        if pose is not None:
            if self.tf:
                self.tf.publish(build_base_pose(BUILD, pose, time))
            self.odometry.publish(BUILD.build_odometry(pose, time, twist))


class ReplayNode(Node):
    """Waits for a subscriber, then plays `sequence` at `rate` times its recorded speed."""

    def __init__(self) -> None:
        super().__init__("lidarseg_replay")
        forward_logs(self)
        self._settings = declare_settings(self, ReplaySettings)
        self._frames = read_frames(Path(self._settings.sequence))
        self._scans = ScanPublisher(self, with_tf=find_spec("tf2_msgs") is not None)
        self._clock_publisher = self.create_publisher(Clock, "/clock", 10)

    def play(self) -> None:
        self.get_logger().info(f"Waiting for a subscriber to {self._scans.clouds.topic_name}")
        while not self._scans.clouds.get_subscription_count():
            rclpy.spin_once(self, timeout_sec=0.1)
        self._spin_until(time.monotonic() + 1)  # the subscriber learns of the match after us
        self.get_logger().info(f"Playing {len(self._frames)} scans")
        first_stamp = self._frames[0].stamp
        # Stamps keep rising from loop to loop, with a gap that resets the temporal state.
        loop_seconds = self._frames[-1].stamp - first_stamp + 2 * _MAX_PAUSE_SECONDS
        for loop_index in count() if self._settings.loop else [0]:
            self._play_once(first_stamp, loop_index * loop_seconds)
        self._scans.clouds.wait_for_all_acked(Duration(seconds=2))
        self._spin_until(time.monotonic() + 1)

    def _play_once(self, first_stamp: float, offset: float) -> None:
        deadline, previous_stamp = time.monotonic(), first_stamp - 0.1
        for frame, twist in attach_twists(self._frames):
            nanoseconds = to_nanoseconds(frame.stamp + offset, first_stamp)
            scan = frame.read()
            cloud = BUILD.build_cloud(build_table(scan.points, scan.ring, scan.times), nanoseconds)
            deadline += min(frame.stamp - previous_stamp, _MAX_PAUSE_SECONDS) / self._settings.rate
            deadline, previous_stamp = max(deadline, time.monotonic()), frame.stamp
            self._spin_until(deadline)
            self._clock_publisher.publish(Clock(clock=cloud.header.stamp))
            self._scans.publish_pose(frame.pose, nanoseconds, twist)
            self._scans.clouds.publish(cloud)

    def _spin_until(self, deadline: float) -> None:
        while (remaining := deadline - time.monotonic()) > 0:
            rclpy.spin_once(self, timeout_sec=min(remaining, 0.2))


def main() -> None:
    run_node(ReplayNode, ReplayNode.play)


if __name__ == "__main__":
    main()
