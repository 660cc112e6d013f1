"""Detection of the planes that bound a cloud in any orientation: ground, walls and ceiling."""

from typing import NamedTuple

import numpy as np

from lidarseg_ros.geometry.transforms import build_levelling_transform
from lidarseg_ros.runtime.jit import kernel

# Lengths are in metres.
_RADIUS, _VOXEL_SIZE, _CELL_SIZE, _TRIANGLE_SIZE = 25.0, 0.3, 0.4, 5.0
_INLIER_DISTANCE, _BENEATH_DISTANCE = 0.12, 0.4
_MAX_PLANE_COUNT, _MAX_VOXEL_COUNT = 7, 2500
_MIN_INLIER_COUNT, _MIN_CELL_COUNT = 25, 10
_MIN_CLEAR_FRACTION = 0.5
_RANSAC_SAMPLES = np.random.default_rng(0).random((500, 25))


class Plane(NamedTuple):
    """The plane where `normal` times a point equals `offset`. The normal points into the scene."""

    normal: np.ndarray  # (3,) unit vector
    offset: float
    area: float  # square metres of clear cells: those with points on the plane and none just off it
    width: float  # their standard deviation across their main direction, in metres
    clear_fraction: float  # of the cells with points on the plane
    beneath_ratio: float  # voxels behind the plane per voxel on it

    def compute_height(self, point: np.ndarray) -> float:
        return float(self.normal @ point - self.offset)

    def move_to_height(self, point: np.ndarray, height: float) -> np.ndarray:
        """Return `point` (3,), moved along the normal to `height` metres above the plane."""
        return np.asarray(point + (height - self.compute_height(point)) * self.normal)


def find_planes(sample: np.ndarray) -> list[Plane]:
    """Return the largest planes near the median of `sample` (N, 4), by sequential RANSAC."""
    xyz = sample[:, :3].astype(np.float64)
    centre = np.median(xyz, axis=0)
    xyz = xyz[np.linalg.norm(xyz - centre, axis=1) < _RADIUS]
    keys = ((xyz - centre + _RADIUS) // _VOXEL_SIZE * [1, 1 << 10, 1 << 20]).sum(axis=1)
    voxels = xyz[np.unique(keys, return_index=True)[1]]
    voxels = np.ascontiguousarray(voxels[:: len(voxels) // _MAX_VOXEL_COUNT + 1].T)
    is_free = np.ones(voxels.shape[1], bool)
    planes: list[Plane] = []
    for _ in range(_MAX_PLANE_COUNT):
        if is_free.sum() < _MIN_INLIER_COUNT:
            break
        (x, y, z), free = voxels, np.flatnonzero(is_free)
        *components, offset = _find_best_plane(x, y, z, is_free, free, _RANSAC_SAMPLES)
        normal = np.array(components)
        for _ in range(3):
            inliers = voxels[:, is_free & (np.abs(normal @ voxels - offset) < _INLIER_DISTANCE)]
            if inliers.shape[1] < _MIN_INLIER_COUNT:
                return planes
            normal = np.linalg.eigh(np.cov(inliers))[1][:, 0]
            offset = float(normal @ inliers.mean(axis=1))
        heights = normal @ voxels - offset
        if np.sum(heights < -_BENEATH_DISTANCE) > np.sum(heights > _BENEATH_DISTANCE):
            normal, offset, heights = -normal, -offset, -heights
        is_free &= np.abs(heights) > 2 * _INLIER_DISTANCE
        cells, clear_fraction = _find_clear_cells(xyz, normal, offset)
        if len(cells) >= _MIN_CELL_COUNT and clear_fraction > _MIN_CLEAR_FRACTION:
            width = float(np.sqrt(abs(np.linalg.eigvalsh(np.cov(cells.T))[0])))
            beneath_ratio = float(np.sum(heights < -_BENEATH_DISTANCE) / inliers.shape[1])
            area = len(cells) * _CELL_SIZE**2
            planes.append(Plane(normal, offset, area, width, clear_fraction, beneath_ratio))
    return planes


def _find_clear_cells(
    xyz: np.ndarray, normal: np.ndarray, offset: float
) -> tuple[np.ndarray, float]:
    """Return the (M, 2) positions of a plane's clear cells, and their fraction of its cells.

    A plane that merely cuts through walls, as a single beam does, has few clear cells.
    """
    axes = build_levelling_transform(normal, np.zeros(3))[:3, :3]
    x, y, z = np.einsum("ij,nj->in", axes, xyz)
    cells, distances = np.floor(x / _CELL_SIZE) + 1j * np.floor(y / _CELL_SIZE), np.abs(z - offset)
    occupied = np.unique(cells[distances < _INLIER_DISTANCE])
    clear = np.setdiff1d(occupied, cells[(distances > 1.5 * _INLIER_DISTANCE) & (distances < 1)])
    return np.c_[clear.real, clear.imag] * _CELL_SIZE, len(clear) / len(occupied)


@kernel
def _find_best_plane(
    x: np.ndarray,
    y: np.ndarray,
    z: np.ndarray,
    is_free: np.ndarray,
    free: np.ndarray,
    samples: np.ndarray,
) -> tuple[float, float, float, float]:
    """Maximise the inliers at the indices `free`, less a penalty for voxels on both sides.

    Returns the normal's components and the offset.
    """
    best, best_score = (0.0, 0.0, 1.0, np.inf), -np.inf
    for trial in range(samples.shape[0]):
        a = b = c = free[int(samples[trial, 0] * len(free))]
        for draw in range(1, samples.shape[1]):  # prefer a small triangle, on one surface
            c = free[int(samples[trial, draw] * len(free))]
            dx, dy, dz = x[c] - x[a], y[c] - y[a], z[c] - z[a]
            if dx * dx + dy * dy + dz * dz < _TRIANGLE_SIZE**2:
                if b != a:
                    break
                b = c
        ux, uy, uz = x[b] - x[a], y[b] - y[a], z[b] - z[a]
        vx, vy, vz = x[c] - x[a], y[c] - y[a], z[c] - z[a]
        nx, ny, nz = uy * vz - uz * vy, uz * vx - ux * vz, ux * vy - uy * vx
        norm = np.sqrt(nx * nx + ny * ny + nz * nz)
        if norm < 0.1:
            continue
        nx, ny, nz = nx / norm, ny / norm, nz / norm
        offset = nx * x[a] + ny * y[a] + nz * z[a]
        inlier_count = above_count = below_count = 0
        for i in range(len(x)):
            height = nx * x[i] + ny * y[i] + nz * z[i] - offset
            inlier_count += is_free[i] & (abs(height) < _INLIER_DISTANCE)
            above_count += height > _BENEATH_DISTANCE
            below_count += height < -_BENEATH_DISTANCE
        score = inlier_count - 0.3 * min(above_count, below_count)
        if score > best_score:
            best, best_score = (nx, ny, nz, offset), score
    return best
