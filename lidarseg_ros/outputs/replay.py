"""The pose messages of a replayed or converted drive."""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Protocol, TypeVar

import numpy as np

from lidarseg_ros.geometry.poses import compute_relative_pose, compute_twist
from lidarseg_ros.io.messages import BASE_FRAME, SENSOR_FRAME, WORLD_FRAME, Message, MessageBuilder


class Posed(Protocol):
    """A scan with a 4x4 pose or none, and a stamp in seconds."""

    @property
    def pose(self) -> np.ndarray | None: ...

    @property
    def stamp(self) -> float: ...


T = TypeVar("T", bound=Posed)


def attach_twists(scans: Iterable[T]) -> Iterator[tuple[T, np.ndarray | None]]:
    """Yield each scan with its twist since the previous one, or else until the next one."""
    backward = None
    for scan, following in pairwise(chain(scans, [None])):
        assert scan is not None
        forward = None
        if following and scan.pose is not None and following.pose is not None:
            period = following.stamp - scan.stamp
            step = compute_relative_pose(scan.pose, following.pose)
            forward = compute_twist(step) / period if period > 0 else None
        yield scan, forward if backward is None else backward
        backward = forward


def build_base_pose(builder: MessageBuilder, pose: np.ndarray, time: int) -> Message:
    """Build the transform from `odom` to `base_link`, for the sensor's 4x4 `pose`."""
    return builder.build_tf(pose, time, (WORLD_FRAME, BASE_FRAME))


def build_mounting(builder: MessageBuilder, time: int) -> Message:
    """Build the static transform from `base_link` to the sensor.

    It is the identity, since scan files do not record the mounting.
    """
    return builder.build_tf(np.eye(4), time, (BASE_FRAME, SENSOR_FRAME))
