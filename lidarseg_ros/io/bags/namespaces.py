"""Selects the TF and odometry topics of a cloud's robot, in a bag that may hold several robots."""

from pathlib import PurePosixPath

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.io.bags.reader import Bag
from lidarseg_ros.io.bags.translation import TF_MESSAGE
from lidarseg_ros.io.drivers import CLOUD, LIVOX_SCANS, VELODYNE_SCAN

_TF_NAMES = ("tf", "tf_static")


def select_tf_topics(bag: Bag, cloud_topic: str) -> dict[str, str]:
    """Return the topics for `tf` and `tf_static` in the nearest namespace around `cloud_topic`.

    Without one, the bag's only such topic is taken, unless its namespace has a LiDAR of its own.
    """
    topics, selected = _index_topics(bag, TF_MESSAGE, "tf/msg/tfMessage"), {}
    lidar_paths = _index_topics(bag, CLOUD, VELODYNE_SCAN, *LIVOX_SCANS)
    for name in _TF_NAMES:
        paths = [path for path in topics if path.name == name]
        candidates = [parent / name for parent in _to_path(cloud_topic).parents]
        if len(paths) == 1 and not any(paths[0].parent in path.parents for path in lidar_paths):
            candidates += paths
        if match := next((path for path in candidates if path in paths), None):
            selected[name] = topics[match]
    return selected


def select_odometry_topics(bag: Bag, cloud_topic: str, odom_topic: str | None) -> list[str]:
    """Return `odom_topic`, or else the robot's `odom`, or else all of its odometry topics."""
    topics = _index_topics(bag, "nav_msgs/msg/Odometry")
    if odom_topic:
        if _to_path(odom_topic) not in topics:
            names = ", ".join(topics.values()) or "none"
            raise LidarsegError(f"no odometry on {odom_topic}; the bag has {names}")
        return [topics[_to_path(odom_topic)]]
    own_namespaces = [_to_path(name).parent for name in select_tf_topics(bag, cloud_topic).values()]
    tf_paths = _index_topics(bag, TF_MESSAGE, "tf/msg/tfMessage")
    tf_namespaces = {path.parent for path in tf_paths if path.name in _TF_NAMES}

    def is_own_input(path: PurePosixPath) -> bool:
        namespace = next((parent for parent in path.parents if parent in tf_namespaces), None)
        return namespace in (None, *own_namespaces) and not path.match("lidarseg/odometry")

    paths = [*filter(is_own_input, topics)]
    preferred = [parent / "odom" for parent in (*own_namespaces, *_to_path(cloud_topic).parents)]
    return [topics[path] for path in [path for path in preferred if path in paths][:1] or paths]


def _index_topics(bag: Bag, *message_types: str) -> dict[PurePosixPath, str]:
    return {_to_path(topic): topic for topic in bag.list_topics(*message_types)}


def _to_path(topic: str) -> PurePosixPath:
    """A ROS 1 bag may omit the leading slash."""
    return PurePosixPath("/", topic.lstrip("/"))
