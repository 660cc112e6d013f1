"""Projections of points in the cloud's frame to the pixels of a scene view."""

import math
from typing import NamedTuple

import numpy as np

_CHASE_PITCH = math.radians(28)
# In units of `max_distance`: the point on the x axis that the camera faces, and its distance.
_CHASE_TARGET, _CHASE_DISTANCE = 0.3, 0.8
_CHASE_FOCAL_LENGTH = 0.8  # in image widths
_MIN_DEPTH = 0.5  # metres


class TopCamera(NamedTuple):
    """Orthographic, with x to the right and y up, spanning `max_distance` metres each way."""

    width: int
    height: int
    max_distance: float

    def project_points(self, xyz: np.ndarray) -> np.ndarray:
        """Return (N, 3) for `xyz` (N, 3): the column, the row, and a depth that orders them."""
        scale = self.width / (2 * self.max_distance)
        return xyz * [scale, -scale, -1] + [self.width / 2, self.height / 2, 0]


class ChaseCamera(TopCamera):
    """A perspective along +x from behind and above the origin. Points behind it become NaN."""

    def project_points(self, xyz: np.ndarray) -> np.ndarray:
        cos, sin = math.cos(_CHASE_PITCH), math.sin(_CHASE_PITCH)
        x, y, z = xyz[:, 0] - _CHASE_TARGET * self.max_distance, xyz[:, 1], xyz[:, 2]
        depth = x * cos - z * sin + _CHASE_DISTANCE * self.max_distance
        scale = _CHASE_FOCAL_LENGTH * self.width / np.where(depth > _MIN_DEPTH, depth, np.nan)
        return np.c_[
            self.width / 2 - y * scale, self.height / 2 - (x * sin + z * cos) * scale, depth
        ]


CAMERAS = {"top": TopCamera, "chase": ChaseCamera}
