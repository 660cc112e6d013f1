"""The adapter to tf2, which a ROS installation has and the PyPI wheels do not."""

import re
import threading

import numpy as np
import tf2_ros
from rclpy.node import Node
from rclpy.time import Time

from lidarseg_ros.io.messages import Message, to_pose_matrix

_LINK_PATTERN = re.compile(r"^Frame (.+) exists with parent (.+)\.$", re.MULTILINE)


class _Buffer(tf2_ros.Buffer):
    """Keeps the static transforms in `clear`. Lyrical's erases them, and none is sent again."""

    def __init__(self) -> None:
        super().__init__()
        self._static_lock = threading.Lock()
        self._static_transforms: dict[str, tuple[Message, str]] = {}  # by child frame

    def set_transform_static(self, transform: Message, authority: str) -> None:
        with self._static_lock:
            self._static_transforms[transform.child_frame_id] = transform, authority
            super().set_transform_static(transform, authority)

    def clear(self) -> None:
        with self._static_lock:
            super().clear()
            for transform, authority in self._static_transforms.values():
                super().set_transform_static(transform, authority)


class Transforms:
    """A TF buffer, filled from `/tf` and `/tf_static`."""

    def __init__(self, node: Node) -> None:
        self._buffer = _Buffer()
        self._listener = tf2_ros.TransformListener(self._buffer, node)

    def get_transform(self, target: str, source: str, stamp: Message | None) -> np.ndarray | None:
        """Return the 4x4 `target_from_source` at `stamp` (None: the latest), if TF has it."""
        time = Time() if stamp is None else Time.from_msg(stamp)
        try:
            stamped = self._buffer.lookup_transform_core(
                target.lstrip("/"), source.lstrip("/"), time
            )
        except tf2_ros.TransformException:
            return None
        return to_pose_matrix(stamped.transform.translation, stamped.transform.rotation)

    def get_parents(self) -> dict[str, str]:
        """Return the parent of each frame that has one."""
        links = _LINK_PATTERN.findall(self._buffer.all_frames_as_string())
        return {child: parent for child, parent in links if parent != "NO_PARENT"}

    def clear(self) -> None:
        self._buffer.clear()

    def close(self) -> None:
        self._listener.unregister()
