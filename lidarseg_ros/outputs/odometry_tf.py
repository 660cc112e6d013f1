"""The transforms of `publish_tf`."""

import logging
from typing import NamedTuple

import numpy as np

from lidarseg_ros.outputs.builder import LabelledScan

logger = logging.getLogger(__name__)


class Link(NamedTuple):
    """One transform of a TF tree."""

    pose: np.ndarray  # (4, 4), from the child frame to the parent
    frames: tuple[str, str]  # parent and child


class OdometryLinks:
    """Follows the first frame id that it gets, since a TF frame has one parent and one pose."""

    def __init__(self) -> None:
        self._cloud_frame = ""
        self._fixed_from_world = np.eye(4)
        self._has_warned = False

    def compute_links(self, scan: LabelledScan, fixed_frame: str) -> list[Link]:
        """Return the pose of the vehicle's frame, and of the frame of an estimated odometry.

        Without given poses, `fixed_frame` is where the vehicle's frame was at the first scan.
        """
        frame, world_frame = scan.cloud.header.frame_id, scan.get_world_frame()
        if not scan.result.label.any() or frame in (world_frame, fixed_frame):
            return []
        if scan.base is None:
            if not self._has_warned:
                logger.warning(
                    "publish_tf needs the pose of %s in base_frame: publish it on TF, set "
                    "`mounting`, or set base_frame to %s",
                    frame,
                    frame,
                )
            self._has_warned = True
            return []
        if not self._cloud_frame:
            self._cloud_frame, self._fixed_from_world = frame, np.linalg.inv(scan.base.pose)
        if frame != self._cloud_frame:
            return []
        world_from_base = scan.result.pose @ scan.base.pose
        if scan.world_frame:
            return [Link(world_from_base, (world_frame, scan.base.name))]
        return [
            Link(self._fixed_from_world @ world_from_base, (fixed_frame, scan.base.name)),
            Link(self._fixed_from_world, (fixed_frame, world_frame)),
        ]
