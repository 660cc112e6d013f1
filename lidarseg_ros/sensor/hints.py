"""What the caller states about the sensor's mounting. The scan can overrule all of it."""

import math
from typing import NamedTuple

import numpy as np

from lidarseg_ros.sensor.floor import UpPrior

Z_AXIS = np.array([0.0, 0.0, 1.0])
# Log odds. Poses count less than `up`, since their world frame is often a camera's or the sensor's.
_UP_WEIGHT, _POSE_WEIGHT, _Z_AXIS_WEIGHT = 4.5, 3.0, 2.5
_MIN_SIMILAR_COSINE = math.cos(math.radians(25))


class MountingHints(NamedTuple):
    """The fields of `InputScan` that bear on the mounting."""

    offset: np.ndarray = np.zeros(3)
    viewpoint: np.ndarray | None = None
    up: np.ndarray | None = None
    pose: np.ndarray | None = None

    @property
    def has_viewpoint(self) -> bool:
        """False for the identity, which files store when the viewpoint is unknown."""
        return self.viewpoint is not None and not np.array_equal(self.viewpoint, np.eye(4))

    @property
    def has_up(self) -> bool:
        """Whether `up` or `pose` states the up direction."""
        return self.get_up_priors()[0].weight > _Z_AXIS_WEIGHT

    def get_up_priors(self) -> list[UpPrior]:
        """Return the likely up directions in the cloud's frame, the strongest first."""
        z_prior = UpPrior(Z_AXIS, _Z_AXIS_WEIGHT)
        if self.up is not None:
            # An identity transform is a common placeholder, so z and `up` never add up.
            up_prior = UpPrior(self.up, _UP_WEIGHT)
            return [up_prior, z_prior] if self.up[2] < _MIN_SIMILAR_COSINE else [up_prior]
        # Odometry starts at the identity however the sensor is mounted, so that proves nothing.
        if self.pose is not None and self.pose[2, 2] < _MIN_SIMILAR_COSINE:
            direction = self.pose[2, :3] / np.linalg.norm(self.pose[2, :3])
            return [UpPrior(direction, _POSE_WEIGHT), z_prior]
        return [z_prior]

    def is_similar(self, other: "MountingHints") -> bool:
        """Return whether a search with `other` would start from the same assumptions."""
        cosine = self.get_up_priors()[0].direction @ other.get_up_priors()[0].direction
        return self.has_viewpoint == other.has_viewpoint and bool(cosine > _MIN_SIMILAR_COSINE)
