"""Linear transforms of a whole scan: orientation, scale and sensor position."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from lidarseg_ros.geometry.transforms import transform_points
from lidarseg_ros.training.targets import Scan
from lidarseg_ros.training.transforms.base import Random


def transform_scan(scan: Scan, matrix: np.ndarray) -> Scan:
    return Scan(transform_points(scan.points, matrix), scan.targets)


def build_yaw_matrix(yaw: float) -> np.ndarray:
    matrix, cos, sin = np.eye(4), np.cos(yaw), np.sin(yaw)
    matrix[:2, :2] = [[cos, -sin], [sin, cos]]
    return matrix


def build_tilt_matrix(up: np.ndarray) -> np.ndarray:
    """The smallest rotation (4, 4) that maps the z axis to the unit vector `up`."""
    matrix = np.eye(4)
    matrix[:2, :2] -= np.outer(up[:2], up[:2]) / (1 + up[2])
    matrix[:3, 2], matrix[2, :2] = up, -up[:2]
    return matrix


class RandomMatrix:
    """A transform by a 4x4 matrix, which a window also applies to its poses."""

    def sample_matrix(self, random: Random) -> np.ndarray:
        raise NotImplementedError

    def __call__(self, scan: Scan, random: Random) -> Scan:
        matrix = self.sample_matrix(random)
        return scan if np.array_equal(matrix, np.eye(4)) else transform_scan(scan, matrix)


class RandomPose(RandomMatrix):
    """Rotates, tilts, mirrors and scales about the origin, which preserves the rays."""

    def sample_matrix(self, random: Random) -> np.ndarray:
        tilt = random.choice([0, 0.008, 0.06], p=[0.6, 0.33, 0.07])
        angles = [random.uniform(-np.pi, np.pi), *random.normal(0, tilt, 2)]
        scale = random.uniform(0.88, 1.12) * np.array([random.choice([-1, 1]), 1, 1])
        matrix = np.eye(4)
        matrix[:3, :3] = Rotation.from_euler("zyx", angles).as_matrix() * scale
        return matrix


@dataclass
class RandomOrigin(RandomMatrix):
    """Moves the origin to another mounting height, or by an origin estimation error."""

    height_probability: float
    error_probability: float

    def sample_matrix(self, random: Random) -> np.ndarray:
        matrix, value = np.eye(4), random.random()
        if value < self.height_probability:
            matrix[2, 3] = random.uniform(-0.7, 1.0)
        elif value < self.height_probability + self.error_probability:
            matrix[:3, 3] = random.normal(0, [0.15, 0.15, 0.02])
        return matrix
