"""Point-to-plane ICP of surface samples against a range image, with projective association."""

from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dsyev

from lidarseg_ros.geometry.poses import integrate_twist, measure_twist
from lidarseg_ros.geometry.projection import search_window
from lidarseg_ros.geometry.spherical import to_spherical
from lidarseg_ros.geometry.transforms import transform_points
from lidarseg_ros.odometry.surfaces import SurfaceSamples
from lidarseg_ros.runtime.jit import kernel
from lidarseg_ros.scan_data import ScanData


class RegistrationParameters(NamedTuple):
    """Lengths are in units of `SurfaceSamples.voxel_size`, which is about 0.5 m in a street."""

    kernel_scales: tuple[float, ...] = (1.0, 0.4, 0.2, 0.12)  # Geman-McClure, coarse to fine
    max_iterations: int = 4  # at each scale
    coarse_sample_count: int = 500  # at all scales but the last
    inlier_distance: float = 0.16
    lever_arm: float = 20.0  # makes rotations comparable with translations
    min_information: float = 0.004  # of the total weight; a direction with less is not updated
    unobserved_step: float = 3.0  # metres; the deviation of one step along such a direction
    # A pose is refuted by this count plus this fraction of the samples, plus this multiple of the
    # votes for it, from `min_sectors` of `sector_count` directions.
    min_votes: int = 3
    min_vote_fraction: float = 0.01
    min_vote_ratio: float = 2.0
    sector_count: int = 24
    min_sectors: int = 4


REGISTRATION = RegistrationParameters()


class Registration(NamedTuple):
    """A hypothesis of the samples' pose in the target image's frame, and how well it fits."""

    target_from_source: np.ndarray  # (4, 4)
    inliers: np.ndarray  # (M,) bool, the samples that lie on a surface of the target
    # (6, 6) the covariance of a twist along the directions that the scene does not constrain
    unobserved: np.ndarray = np.zeros((6, 6))

    @property
    def inlier_ratio(self) -> float:
        return np.count_nonzero(self.inliers) / max(len(self.inliers), 1)


def evaluate_pose(samples: SurfaceSamples, target: ScanData, pose: np.ndarray) -> Registration:
    residuals, _ = _linearise(samples, target, pose, 1.0)
    return Registration(pose, np.abs(residuals) < REGISTRATION.inlier_distance * samples.voxel_size)


def refine_pose(samples: SurfaceSamples, target: ScanData, pose: np.ndarray) -> Registration:
    """Run ICP from the 4x4 `pose`. What the scene does not constrain keeps its initial value."""
    subset, lever_arm = (
        samples.select_subset(REGISTRATION.coarse_sample_count),
        REGISTRATION.lever_arm * samples.voxel_size,
    )
    units = np.array([1 / lever_arm] * 3 + [1.0] * 3)
    projector = np.eye(6)  # onto the directions that may be updated
    projector[3:, 3:] -= samples.unconstrained.T @ samples.unconstrained
    for scale in REGISTRATION.kernel_scales:
        is_final, scale = scale == REGISTRATION.kernel_scales[-1], scale * samples.voxel_size
        for _ in range(REGISTRATION.max_iterations):
            residuals, system = _linearise(samples if is_final else subset, target, pose, scale)
            total_weight, hessian = system[3, 3] + system[4, 4] + system[5, 5], system[:6]
            if len(samples.unconstrained):
                hessian = projector @ (hessian + np.tril(hessian, -1).T) @ projector
            values, vectors, _ = dsyev(hessian, lower=True)  # a third of `np.linalg.eigh`'s time
            values[values <= 1 + REGISTRATION.min_information * total_weight] = np.inf
            update = -units * vectors.dot(system[6].dot(vectors) / values)
            pose = pose @ integrate_twist(update)
            if measure_twist(update, lever_arm) < (0.05 if is_final else 0.1) * scale:
                break
    directions = REGISTRATION.unobserved_step * units[:, None] * vectors[:, np.isinf(values)]
    inliers = np.abs(residuals) < REGISTRATION.inlier_distance * samples.voxel_size
    return Registration(pose, inliers, directions @ directions.T)


def count_votes(
    samples: SurfaceSamples, first: Registration, second: Registration, tolerance: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """Return the azimuths of the samples that fit only `first`, and only `second`.

    A sample votes only if the two poses differ along its normal, by `tolerance` metres or more.
    So the ground and a tunnel's walls abstain from a vote on the distance travelled.
    """
    difference = np.linalg.solve(first.target_from_source, second.target_from_source) - np.eye(4)
    shifts = transform_points(samples.points, difference)[:, :3]
    along_normal = np.abs(np.einsum("ij,ij->i", shifts, samples.normals))
    limit = np.maximum(0.4 * np.sqrt(np.einsum("ij,ij->i", shifts, shifts)), tolerance)
    votes = (along_normal > limit) & (first.inliers != second.inliers)
    azimuths = to_spherical(samples.points).azimuth
    return azimuths[votes & first.inliers], azimuths[votes & second.inliers]


def is_better_pose(
    samples: SurfaceSamples, current: Registration, candidate: Registration, tolerance: float
) -> bool:
    """Whether `candidate` wins a clear majority, from more directions than one vehicle covers."""
    in_favour, against = count_votes(samples, candidate, current, tolerance)
    min_votes = REGISTRATION.min_votes + REGISTRATION.min_vote_fraction * len(samples.points)
    if len(in_favour) < min_votes + REGISTRATION.min_vote_ratio * len(against):
        return False
    return (
        len(np.unique(np.floor(in_favour * REGISTRATION.sector_count / (2 * np.pi))))
        >= REGISTRATION.min_sectors
    )


def _linearise(
    samples: SurfaceSamples, target: ScanData, pose: np.ndarray, scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the residuals (infinite without a match), and the normal equations (7, 6).

    The target's movable pixels give no match. The equations' rows hold the lower triangle of the
    Hessian, then the gradient.
    """
    image = target.image
    moved, _, pixels = image.grid.project_points(samples.points, pose)
    residuals, system = np.empty(len(moved)), np.zeros((7, 6))
    _build_normal_equations(
        samples.points,
        samples.normals,
        moved,
        pixels,
        np.ascontiguousarray(pose),
        image.search_points,
        image.beam_steps,
        target.is_movable,
        image.grid.width,
        scale,
        samples.voxel_size,
        residuals,
        system,
    )
    return residuals, system


@kernel
def _build_normal_equations(
    points: np.ndarray,
    normals: np.ndarray,
    moved: np.ndarray,
    pixels: np.ndarray,
    pose: np.ndarray,
    search_points: np.ndarray,
    beam_steps: np.ndarray,
    is_movable: np.ndarray,
    width: int,
    scale: float,
    voxel_size: float,
    residuals: np.ndarray,
    system: np.ndarray,
) -> None:
    unit = 1 / (REGISTRATION.lever_arm * voxel_size)
    for i in range(len(points)):
        match, squared = search_window(
            search_points,
            beam_steps,
            width,
            max(pixels[i], 0),
            moved[i, 0],
            moved[i, 1],
            moved[i, 2],
        )
        squared_distance = squared / (voxel_size * voxel_size)
        if pixels[i] < 0 or not squared_distance < 4**2 or (len(is_movable) and is_movable[match]):
            residuals[i] = np.inf
            continue
        a, b, c, residual = normals[i, 0], normals[i, 1], normals[i, 2], 0.0
        for axis in range(3):
            difference = moved[i, axis] - search_points[4 * match + axis]
            residual += difference * (pose[axis, 0] * a + pose[axis, 1] * b + pose[axis, 2] * c)
        residuals[i] = residual
        # The error of a normal matters more, the further along the plane the match lies.
        falloff = 1 + residual * residual / (scale * scale)
        weight = 1 / (falloff * falloff * (1 + squared_distance / 2**2))
        x, y, z = unit * points[i, 0], unit * points[i, 1], unit * points[i, 2]
        rotational = y * c - z * b, z * a - x * c, x * b - y * a
        terms = rotational + (np.float64(a), np.float64(b), np.float64(c), residual)  # noqa: RUF005
        for row in range(7):
            for column in range(min(row + 1, 6)):
                system[row, column] += weight * terms[row] * terms[column]
