"""The output topics, by their names relative to the node."""

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.io.drivers import CLOUD
from lidarseg_ros.settings import BagSettings
from lidarseg_ros.validation import format_unknown_name

NODE_NAME = "lidarseg"
SCAN_TOPICS = {  # message types; published in this order, so the most urgent come first
    "obstacle_scan": "sensor_msgs/msg/LaserScan",
    "points_labelled": CLOUD,
    "points_obstacles": CLOUD,
    "~/odometry": "nav_msgs/msg/Odometry",
    "objects": "vision_msgs/msg/Detection3DArray",
    "tracked_objects": "autoware_perception_msgs/msg/TrackedObjects",
    "points_static": CLOUD,
    "points_filtered": CLOUD,
    "object_markers": "visualization_msgs/msg/MarkerArray",
    "range_image": "sensor_msgs/msg/Image",
    "semantic_map": CLOUD,
}
LATCHED_TOPICS = {"legend": "std_msgs/msg/String", "label_info": "vision_msgs/msg/LabelInfo"}
CLOUD_TOPICS = tuple(topic for topic, type_name in SCAN_TOPICS.items() if type_name == CLOUD)
WORLD_TOPICS = {"~/odometry", "tracked_objects"}  # need a pose, which temporal=none lacks
# The subsets would double a bag's size, and each further topic slows the labelling of a bag.
_DEFAULT_BAG_TOPICS = ("~/odometry", "objects", "object_markers", "semantic_map")


def resolve_topic(topic: str) -> str:
    """Return the full name that `topic` has when the node is in the root namespace."""
    return "/" + topic.replace("~", NODE_NAME)


def select_bag_topics(settings: BagSettings) -> set[str]:
    """Return the relative names of the outputs that a labelled bag gets."""
    known = {topic.removeprefix("~/"): {topic} for topic in SCAN_TOPICS} | {"all": {*SCAN_TOPICS}}
    topics = {"points_labelled", "legend", *(() if settings.outputs else _DEFAULT_BAG_TOPICS)}
    for name in settings.outputs or ():
        if (key := name.rpartition("/")[2]) not in known:
            raise LidarsegError(format_unknown_name("output", name, known))
        topics |= known[key]
    if settings.keep or settings.remove:
        topics.add("points_filtered")
    return topics | ({"label_info"} if "objects" in topics else set())
