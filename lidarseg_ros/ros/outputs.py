"""The node's publishers."""

from importlib.util import find_spec

from rclpy.node import Node

from lidarseg_ros.outputs.builder import LabelledScan, OutputBuilder
from lidarseg_ros.outputs.topics import LATCHED_TOPICS, SCAN_TOPICS
from lidarseg_ros.ros.node_runner import LATCHED_QOS, import_message_class

_QUEUE_DEPTH = 5


class OutputPublisher:
    """Has a publisher for each output whose message package is installed."""

    def __init__(self, node: Node, builder: OutputBuilder) -> None:
        self._node, self._builder = node, builder
        has_vision_msgs = find_spec("vision_msgs") is not None
        if not has_vision_msgs:
            node.get_logger().info("The topic `objects` is off: vision_msgs is not installed")
        self._publishers = {
            topic: node.create_publisher(
                import_message_class(type_name),
                topic,
                LATCHED_QOS if topic in LATCHED_TOPICS else _QUEUE_DEPTH,
            )
            for topic, type_name in (SCAN_TOPICS | LATCHED_TOPICS).items()
            if has_vision_msgs or not type_name.startswith("vision_msgs/")
        }
        for topic in self._publishers.keys() & LATCHED_TOPICS:
            self._publishers[topic].publish(builder.build_latched_message(topic))

    def get_subscribed_topics(self) -> set[str]:
        publishers = self._publishers.items()
        return {topic for topic, publisher in publishers if publisher.get_subscription_count()}

    def publish_scan(self, scan: LabelledScan, topics: set[str]) -> None:
        for topic, message in self._builder.build_messages(scan, topics):
            self._publishers[topic].publish(message)

    def close(self) -> None:
        for publisher in self._publishers.values():
            self._node.destroy_publisher(publisher)
