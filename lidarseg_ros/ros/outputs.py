"""The node's publishers."""

from importlib.util import find_spec

from rclpy.node import Node
from rclpy.publisher import Publisher

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.outputs.builder import LabelledScan, OutputBuilder
from lidarseg_ros.outputs.odometry_tf import OdometryLinks
from lidarseg_ros.outputs.topics import LATCHED_TOPICS, SCAN_TOPICS
from lidarseg_ros.ros.node_runner import BUILD, LATCHED_QOS, import_message_class
from lidarseg_ros.settings import NodeSettings

_QUEUE_DEPTH, _TF_QUEUE_DEPTH = 5, 100
_OPTIONAL_PACKAGES = {"vision_msgs": "objects", "autoware_perception_msgs": "tracked_objects"}


def check_tf_support(settings: NodeSettings) -> None:
    if settings.publish_tf and not find_spec("tf2_msgs"):
        raise LidarsegError("publish_tf needs the ROS package tf2_msgs, which is not installed")


class OutputPublisher:
    """Has a publisher for each output whose message package is installed."""

    def __init__(self, node: Node, builder: OutputBuilder) -> None:
        self._node, self._builder, self._links = node, builder, OdometryLinks()
        self._tf_publisher: Publisher | None = None
        missing_packages = [package for package in _OPTIONAL_PACKAGES if not find_spec(package)]
        for package in missing_packages:
            topic = _OPTIONAL_PACKAGES[package]
            node.get_logger().info(f"The topic `{topic}` is off: {package} is not installed")
        self._publishers = {
            topic: node.create_publisher(
                import_message_class(type_name),
                topic,
                LATCHED_QOS if topic in LATCHED_TOPICS else _QUEUE_DEPTH,
            )
            for topic, type_name in (SCAN_TOPICS | LATCHED_TOPICS).items()
            if type_name.partition("/")[0] not in missing_packages
        }
        for topic in self._publishers.keys() & LATCHED_TOPICS:
            self._publishers[topic].publish(builder.build_latched_message(topic))

    def get_subscribed_topics(self) -> set[str]:
        publishers = self._publishers.items()
        return {topic for topic, publisher in publishers if publisher.get_subscription_count()}

    def publish_scan(self, scan: LabelledScan, topics: set[str]) -> None:
        for topic, message in self._builder.build_messages(scan, topics):
            self._publishers[topic].publish(message)

    def publish_tf(self, scan: LabelledScan, fixed_frame: str) -> None:
        if self._tf_publisher is None:
            message_class = import_message_class("tf2_msgs/msg/TFMessage")
            self._tf_publisher = self._node.create_publisher(message_class, "/tf", _TF_QUEUE_DEPTH)
        for pose, frames in self._links.compute_links(scan, fixed_frame):
            message = BUILD.build_tf(pose, 0, frames)
            message.transforms[0].header.stamp = scan.cloud.header.stamp
            self._tf_publisher.publish(message)

    def close(self) -> None:
        for publisher in filter(None, [*self._publishers.values(), self._tf_publisher]):
            self._node.destroy_publisher(publisher)
