"""Covariances of poses and steps.

They are 6x6, of a twist in the ray frame: rotation in radians, then translation in metres.
"""

import numpy as np

MAX_SPEED = 80.0  # m/s
_MIN_LOST_SECONDS = 1.0
# A given pose is verified against the scans to about these deviations.
GIVEN_POSE_COVARIANCE = np.diag([0.015**2] * 3 + [0.15**2] * 3)
_STEP_COVARIANCE = np.diag([0.002**2] * 3 + [0.02**2] * 3)  # the noise of one step
# Per metre travelled: 0.6 degrees and 1 m after 100 m.
_DRIFT_COVARIANCE = np.diag([0.001**2] * 3 + [0.1**2] * 3)
_LEVER_ARM = 10.0  # metres; a rotation drifts like the distance that it moves a point this far away


def compute_step_covariance(unobserved: np.ndarray) -> np.ndarray:
    """`unobserved` is the covariance along the directions that the scene does not constrain."""
    return _STEP_COVARIANCE + unobserved


def propagate_covariance(
    covariance: np.ndarray, previous_from_current: np.ndarray, twist: np.ndarray
) -> np.ndarray:
    """Return the previous pose's `covariance` after a registered step, with that step's drift."""
    distance = np.linalg.norm(twist[3:]) + _LEVER_ARM * np.linalg.norm(twist[:3])
    return transform_covariance(covariance, previous_from_current) + distance * _DRIFT_COVARIANCE


def compute_lost_covariance(seconds: float | None) -> np.ndarray:
    """Return the covariance of a motion that was not observed for `seconds`."""
    distance = MAX_SPEED * min(max(_MIN_LOST_SECONDS, abs(seconds or 0)), 1e5)
    return np.diag([np.pi**2] * 3 + [distance**2] * 3)


def transform_covariance(covariance: np.ndarray, old_from_new: np.ndarray) -> np.ndarray:
    """Return `covariance` for a frame that is rigidly attached, by the 4x4 `old_from_new`."""
    adjoint, (x, y, z) = np.zeros((6, 6)), old_from_new[:3, 3].tolist()
    adjoint[:3, :3] = adjoint[3:, 3:] = rotation = old_from_new[:3, :3].T
    adjoint[3:, :3] = rotation @ [[0, z, -y], [-z, 0, x], [y, -x, 0]]
    return adjoint @ covariance @ adjoint.T


def convert_to_ros_order(covariance: np.ndarray, rotation: np.ndarray) -> np.ndarray:
    """Return `covariance` with the translation first, along the axes that `rotation` maps to."""
    matrix = np.zeros((6, 6))
    matrix[:3, 3:] = matrix[3:, :3] = rotation
    return matrix @ covariance @ matrix.T
