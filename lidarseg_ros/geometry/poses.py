"""Poses as 4x4 matrices: conversion, twists and interpolation.

A twist (6,) is a motion at constant velocity: a rotation vector in radians, then a translation in
metres along the moving frame's axes.
"""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence

import numpy as np
from scipy.spatial.transform import Rotation

_MAX_INTERPOLATION_INTERVAL = 1.0  # seconds
_STAMP_TOLERANCE = 1e-3


def build_pose(position: Sequence[float] | np.ndarray, rotation: Rotation) -> np.ndarray:
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = rotation.as_matrix(), position
    return pose


def integrate_twist(twist: np.ndarray) -> np.ndarray:
    """Return the 4x4 pose that `twist` leads to: the exponential map of SE(3)."""
    x, y, z, u, v, w = twist.tolist()
    angle = max(math.hypot(x, y, z), 1e-4)
    first, second = math.sin(angle) / angle, 2 * (math.sin(angle / 2) / angle) ** 2
    cosine = 1 - second * (x * x + y * y + z * z)
    along = (1 - first) / angle**2 * (x * u + y * v + z * w)
    a, b, c = y * w - z * v, z * u - x * w, x * v - y * u
    xy, xz, yz = second * x * y, second * x * z, second * y * z
    translation = [
        first * p + second * q + along * r for p, q, r in ((u, a, x), (v, b, y), (w, c, z))
    ]
    return np.array(
        [
            (cosine + second * x * x, xy - first * z, xz + first * y, translation[0]),
            (xy + first * z, cosine + second * y * y, yz - first * x, translation[1]),
            (xz - first * y, yz + first * x, cosine + second * z * z, translation[2]),
            (0.0, 0.0, 0.0, 1.0),
        ]
    )


def compute_twist(pose: np.ndarray) -> np.ndarray:
    """Invert `integrate_twist`, for a rotation of less than 180 degrees."""
    (xx, xy, xz, u), (yx, yy, yz, v), (zx, zy, zz, w) = pose[:3].tolist()
    x, y, z = zy - yz, xz - zx, yx - xy
    norm = max(math.hypot(x, y, z), 1e-12)
    angle = math.atan2(norm, xx + yy + zz - 1)
    x, y, z = x * angle / norm, y * angle / norm, z * angle / norm
    factor = (1 - angle / 2 / math.tan(angle / 2)) / angle**2 if angle > 1e-3 else 1 / 12
    a, b, c = y * w - z * v, z * u - x * w, x * v - y * u
    d, e, f = y * c - z * b, z * a - x * c, x * b - y * a
    return np.array(
        [x, y, z, u - a / 2 + factor * d, v - b / 2 + factor * e, w - c / 2 + factor * f]
    )


def measure_twist(twist: np.ndarray, lever_arm: float = 10.0) -> float:
    """Return about how many metres `twist` displaces a point that is `lever_arm` metres away."""
    x, y, z, u, v, w = twist.tolist()
    return math.hypot(lever_arm * math.hypot(x, y, z), u, v, w)


def compute_relative_pose(reference: np.ndarray, pose: np.ndarray) -> np.ndarray:
    """Return `pose` in the frame of `reference`. Both are 4x4 poses in one frame."""
    return invert_pose(reference).dot(pose)


def invert_pose(pose: np.ndarray) -> np.ndarray:
    """Return the inverse of any affine 4x4 `pose`, without the overhead of `np.linalg`."""
    (a, b, c, x), (d, e, f, y), (g, h, i, z), _ = pose.tolist()
    s = 1 / (a * (e * i - f * h) + b * (f * g - d * i) + c * (d * h - e * g))
    rows = (
        (s * (e * i - f * h), s * (c * h - b * i), s * (b * f - c * e)),
        (s * (f * g - d * i), s * (a * i - c * g), s * (c * d - a * f)),
        (s * (d * h - e * g), s * (b * g - a * h), s * (a * e - b * d)),
    )
    return np.array(
        [*((u, v, w, -u * x - v * y - w * z) for u, v, w in rows), (0.0, 0.0, 0.0, 1.0)]
    )


def interpolate_pose(first: np.ndarray, second: np.ndarray, fraction: float) -> np.ndarray:
    start, end = Rotation.from_matrix(first[:3, :3]), Rotation.from_matrix(second[:3, :3])
    rotation = Rotation.from_rotvec(fraction * (start.inv() * end).as_rotvec())
    return build_pose(first[:3, 3] + fraction * (second[:3, 3] - first[:3, 3]), start * rotation)


class PoseHistory:
    """The latest `capacity` 4x4 poses of one frame, by stamp in seconds."""

    def __init__(self, capacity: int | None = 2000) -> None:
        self._poses: deque[tuple[float, np.ndarray]] = deque(maxlen=capacity)

    def add_pose(self, stamp: float, pose: np.ndarray) -> None:
        if self._poses and stamp <= self._poses[-1][0]:
            if stamp > self._poses[-1][0] - 0.1:
                return  # a duplicate, or out of order
            self._poses.clear()  # a recording has restarted
        self._poses.append((stamp, pose))

    def get_pose(self, stamp: float) -> np.ndarray | None:
        """Return the pose at `stamp`, interpolated; None without poses close on both sides."""
        index = bisect_left(self._poses, stamp - _STAMP_TOLERANCE, key=lambda entry: entry[0])
        if index == len(self._poses):
            return None
        end, second = self._poses[index]
        if end <= stamp + _STAMP_TOLERANCE:
            return second
        start, first = self._poses[index - 1]
        if index == 0 or end - start > _MAX_INTERPOLATION_INTERVAL:
            return None
        return interpolate_pose(first, second, (stamp - start) / (end - start))
