"""Each cloud's pose, viewpoint and up direction, from a bag's odometry and TF."""

import logging
import re
from typing import NamedTuple

import numpy as np

from lidarseg_ros.io.bags.namespaces import select_odometry_topics, select_tf_topics
from lidarseg_ros.io.bags.reader import Bag
from lidarseg_ros.io.bags.transform_tree import TransformLink, TransformTree
from lidarseg_ros.io.lidar_frames import (
    LIDAR_FRAME,
    NOT_Z_UP_FRAME,
    ODOMETRY_FRAME,
    list_lidar_frames,
    select_viewpoint,
)
from lidarseg_ros.io.messages import Message, get_stamp_seconds

logger = logging.getLogger(__name__)
_BASE_FRAME = re.compile(r"(^|/)base_(link|footprint)$")


class CloudLocation(NamedTuple):
    """As in `InputScan`. Each is None where the bag does not determine it."""

    pose: np.ndarray | None
    viewpoint: np.ndarray | None
    up: np.ndarray | None
    base: np.ndarray | None
    base_frame: str  # empty if `base` is None


class BagPoses:
    """Poses come from one odometry topic if TF connects it to the cloud, and otherwise from TF."""

    def __init__(self, bag: Bag, cloud_topic: str, odom_topic: str | None) -> None:
        self._tree, self._logged_sources = TransformTree(), set[str]()
        self._odometry: TransformLink | None = None
        self.world_frames: dict[str, str] = {}  # of the poses, by the cloud's frame id
        self._tracked_frame = ""
        self._odom_topics = select_odometry_topics(bag, cloud_topic, odom_topic)
        tf_names = {topic: name for name, topic in select_tf_topics(bag, cloud_topic).items()}
        odom_topics = self._odom_topics if len(self._odom_topics) == 1 else []
        # One pass, since each reads and decompresses nearly all of an MCAP's chunks.
        for topic, message in bag.read_topics([*tf_names, *odom_topics]):
            if topic in tf_names:
                for transform in message.transforms:
                    self._tree.add_transform(transform, is_static=tf_names[topic] == "tf_static")
            else:
                self._add_odometry(message)
        if self._odometry and self._odometry.parent and self._tracked_frame:
            self._tree.links.setdefault(self._tracked_frame, self._odometry)

    def locate_cloud(self, frame: str, stamp: float) -> CloudLocation:
        frame = frame.lstrip("/")
        base_frame, base = self._find_base(frame, stamp)
        return CloudLocation(
            self._find_pose(frame, stamp),
            self._find_viewpoint(frame, stamp),
            self._find_root_up(frame, stamp) if base is None else base[:3, 2],
            base,
            base_frame,
        )

    def _add_odometry(self, message: Message) -> None:
        self._odometry = self._odometry or TransformLink(message.header.frame_id.lstrip("/"))
        self._tracked_frame, pose = message.child_frame_id.lstrip("/"), message.pose.pose
        self._odometry.add_sample(get_stamp_seconds(message), pose.position, pose.orientation)

    def _find_pose(self, frame: str, stamp: float) -> np.ndarray | None:
        ancestors, tracked_frame = self._tree.get_ancestors(frame), self._tracked_frame or frame
        if self._odometry and self._tree.get_ancestors(tracked_frame)[-1] == ancestors[-1]:
            self._log_source(f"Poses come from {self._odom_topics[0]}")
            pose, self.world_frames[frame] = self._odometry.get_pose(stamp), self._odometry.parent
            mounting = self._tree.lookup_transform(tracked_frame, frame, stamp)
            return None if pose is None or mounting is None else pose @ mounting
        if fixed_frame := self._find_fixed_frame(frame):
            self._log_source(f"Poses come from TF, in the frame {fixed_frame}")
            self.world_frames[frame] = fixed_frame
            return self._tree.lookup_transform(fixed_frame, frame, stamp)
        reason = (
            f"TF does not connect {tracked_frame} to {frame}"
            if self._odometry
            else f"{len(self._odom_topics)} odometry topics, and no moving frame in TF"
        )
        self._log_source(f"Motion is estimated from the scans: {reason}")
        return None

    def _find_fixed_frame(self, frame: str) -> str | None:
        """Return `odom`, which is continuous, or else the root; None if the vehicle never moves."""
        chain = self._tree.get_ancestors(next(iter(self._list_lidar_frames(frame)), frame))
        is_moving = [not self._tree.links[name].is_static for name in chain[:-1]]
        # A moving link below the base is a joint, not the vehicle's motion.
        base_index = next((i for i, name in enumerate(chain) if _BASE_FRAME.search(name)), 0)
        candidates = [name for i, name in enumerate(chain) if any(is_moving[base_index:i])]
        return next(filter(ODOMETRY_FRAME.search, candidates), chain[-1]) if candidates else None

    def _find_viewpoint(self, frame: str, stamp: float) -> np.ndarray | None:
        """Return the pose of the only LiDAR below `frame`. A merged cloud has no one viewpoint."""
        names = self._list_lidar_frames(frame)
        return select_viewpoint(self._tree.lookup_transform(frame, name, stamp) for name in names)

    def _list_lidar_frames(self, frame: str) -> list[str]:
        parents = {name: link.parent for name, link in self._tree.links.items()}
        return list_lidar_frames(parents, frame)

    def _find_base(self, frame: str, stamp: float) -> tuple[str, np.ndarray | None]:
        """Return the name of the base frame, and its pose in `frame`."""
        names = {*self._tree.links, *self._tree.get_ancestors(frame)}
        for name in sorted(filter(_BASE_FRAME.search, names)):
            if (pose := self._tree.lookup_transform(frame, name, stamp)) is not None:
                return name, pose
        return "", None

    def _find_root_up(self, frame: str, stamp: float) -> np.ndarray | None:
        """Return the z axis of the tree's root, unless that is a sensor's frame."""
        root = self._tree.get_ancestors(frame)[-1]
        is_sensor_root = LIDAR_FRAME.search(root) or NOT_Z_UP_FRAME.search(root)
        if is_sensor_root or all(link.parent != root for link in self._tree.links.values()):
            return None
        pose = self._tree.lookup_transform(frame, root, stamp)
        return None if pose is None else pose[:3, 2]

    def _log_source(self, message: str) -> None:
        if message not in self._logged_sources:
            self._logged_sources.add(message)
            logger.info("%s", message)
