"""A recording's TF tree, queried offline."""

from array import array
from functools import cached_property

import numpy as np
from scipy.spatial.transform import Rotation

from lidarseg_ros.geometry.poses import PoseHistory, build_pose
from lidarseg_ros.io.messages import Message


class TransformLink:
    """The poses of one frame in its `parent`. A link whose samples never change is static."""

    def __init__(self, parent: str) -> None:
        self.parent = parent
        # Rows of stamp, x y z, qx qy qz qw. Matrices are built only for links that are queried.
        self._values = array("d")

    def add_sample(self, stamp: float, position: Message, rotation: Message) -> None:
        quaternion = rotation.x, rotation.y, rotation.z, rotation.w
        self._values.extend((stamp, position.x, position.y, position.z, *quaternion))

    @cached_property
    def is_static(self) -> bool:
        return bool((self._samples[:, 1:] == self._samples[:1, 1:]).all())

    def get_pose(self, stamp: float) -> np.ndarray | None:
        """Return the 4x4 pose in the parent; None where the samples do not cover `stamp`."""
        if not len(self._samples):
            return None
        return self._history.get_pose(self._samples[0, 0] if self.is_static else stamp)

    @cached_property
    def _samples(self) -> np.ndarray:
        """The valid samples by stamp. A starting estimator publishes an all-zero quaternion."""
        samples = np.array(self._values).reshape(-1, 8)
        samples = samples[np.isfinite(samples).all(axis=1)]
        samples = samples[np.abs(np.linalg.norm(samples[:, 4:], axis=1) - 1) < 0.5]
        return samples[np.argsort(samples[:, 0], kind="stable")]

    @cached_property
    def _history(self) -> PoseHistory:
        history = PoseHistory(capacity=None)
        for sample in self._samples[: 1 if self.is_static else None]:
            history.add_pose(sample[0], build_pose(sample[1:4], Rotation.from_quat(sample[4:])))
        return history


class TransformTree:
    """Links by child frame. Add all transforms before the first query."""

    def __init__(self) -> None:
        self.links: dict[str, TransformLink] = {}

    def add_transform(self, message: Message, is_static: bool) -> None:
        """Add a TransformStamped. A static one replaces earlier ones, as does a new parent."""
        parent, child = message.header.frame_id.lstrip("/"), message.child_frame_id.lstrip("/")
        if is_static or child not in self.links or self.links[child].parent != parent:
            self.links[child] = TransformLink(parent)
        stamp = message.header.stamp.sec + message.header.stamp.nanosec * 1e-9
        self.links[child].add_sample(
            stamp, message.transform.translation, message.transform.rotation
        )

    def get_ancestors(self, frame: str) -> list[str]:
        """Return `frame`, its parent, and so on up to the root, or until the links form a loop."""
        frames = [frame]
        while (link := self.links.get(frames[-1])) and link.parent not in frames:
            frames.append(link.parent)
        return frames

    def lookup_transform(self, target: str, source: str, stamp: float) -> np.ndarray | None:
        """Return the 4x4 from `source` to `target`; None if they are not connected at `stamp`."""
        chains = self.get_ancestors(target), self.get_ancestors(source)
        if (common := next((frame for frame in chains[0] if frame in chains[1]), None)) is None:
            return None
        poses = [np.eye(4), np.eye(4)]
        for index, chain in enumerate(chains):
            for frame in chain[: chain.index(common)]:
                if (link_pose := self.links[frame].get_pose(stamp)) is None:
                    return None
                poses[index] = link_pose @ poses[index]
        return np.linalg.inv(poses[0]) @ poses[1]
