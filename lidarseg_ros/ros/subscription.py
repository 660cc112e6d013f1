"""A cloud subscription that is as reliable as its publishers allow."""

from collections.abc import Callable
from typing import Any

import rclpy.subscription
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.utilities import get_rmw_implementation_identifier
from sensor_msgs.msg import PointCloud2

from lidarseg_ros.io.drivers import CLOUD, PACKET_DRIVERS
from lidarseg_ros.outputs.topics import CLOUD_TOPICS
from lidarseg_ros.ros.health import InputSource
from lidarseg_ros.ros.node_runner import create_steady_timer


class MatchingSubscription:
    """Best effort loses most large clouds, and reliable does not match a best-effort driver.

    `on_cloud` gets the serialised message, so a scan that is skipped is never deserialised.
    """

    def __init__(
        self, node: Node, on_cloud: Callable[[bytes], None], on_lost: Callable[[int], None]
    ) -> None:
        self._node, self._on_cloud, self._on_lost = node, on_cloud, on_lost
        self._subscribe(ReliabilityPolicy.RELIABLE)
        self.topic = str(self._subscription.topic_name)
        self._timer = create_steady_timer(node, 0.2, self._match_reliability)

    def close(self) -> None:
        self._node.destroy_timer(self._timer)
        self._node.destroy_subscription(self._subscription)

    def describe_source(self) -> InputSource:
        other_topics = [
            (topic, type_name)
            for topic, type_names in self._node.get_topic_names_and_types()
            for type_name in type_names
            if (type_name == CLOUD or type_name in PACKET_DRIVERS)
            and not topic.endswith(CLOUD_TOPICS)
            and self._node.get_publishers_info_by_topic(topic)
        ]
        return InputSource(
            self.topic,
            [info.topic_type for info in self._node.get_publishers_info_by_topic(self.topic)],
            self._reliability == ReliabilityPolicy.BEST_EFFORT,
            other_topics,
            get_rmw_implementation_identifier(),
        )

    def _subscribe(self, reliability: ReliabilityPolicy) -> None:
        self._reliability = reliability
        # Its own module has another name in each ROS distribution.
        events = rclpy.subscription.SubscriptionEventCallbacks(
            message_lost=self._on_loss,
            use_default_callbacks=False,  # they warn of a mismatch that the timer resolves
        )
        self._subscription = self._node.create_subscription(
            PointCloud2,
            "points",
            self._on_cloud,
            QoSProfile(depth=5, reliability=reliability),
            event_callbacks=events,
            raw=True,
        )

    def _on_loss(self, status: Any) -> None:
        self._on_lost(status.total_count_change)

    def _match_reliability(self) -> None:
        publishers = self._node.get_publishers_info_by_topic(self.topic)
        offered = {info.qos_profile.reliability for info in publishers if info.topic_type == CLOUD}
        has_best_effort = ReliabilityPolicy.BEST_EFFORT in offered
        required = ReliabilityPolicy.BEST_EFFORT if has_best_effort else ReliabilityPolicy.RELIABLE
        if offered and required != self._reliability:
            self._node.destroy_subscription(self._subscription)
            self._subscribe(required)
            self._node.get_logger().info(f"Listening to {self.topic} as {required.name.lower()}")
