"""Free-space carving: counts the scans whose rays passed through each point of a map."""

from collections.abc import Iterable

import numpy as np
from scipy.spatial import cKDTree

from lidarseg_ros.geometry.free_space import FreeSpace
from lidarseg_ros.geometry.projection import ImageGrid, build_range_image
from lidarseg_ros.geometry.transforms import build_translation
from lidarseg_ros.geometry.voxel_keys import compute_voxel_keys
from lidarseg_ros.mapping.spool import SpooledScan

_IMAGE_WIDTH = 512
_TILE_SIZE = 16.0  # metres
_MAX_RANGE = 60.0  # metres; errors of the poses' rotation grow with the range


def count_free_scans(
    positions: np.ndarray, scans: Iterable[tuple[SpooledScan, np.ndarray]]
) -> np.ndarray:
    """Return (M,) how many `scans` saw through each of `positions` (M, 3), in the world frame.

    Each scan comes with its 4x4 `world_from_rays`, and is tested only against the tiles in its
    range, so that the time grows linearly with the drive.
    """
    counts = np.zeros(len(positions), np.int32)
    if not len(positions):
        return counts
    origin = positions[0]
    keys = compute_voxel_keys(positions - origin, _TILE_SIZE)
    order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.diff(keys[order], prepend=keys.min() - 1))
    bounds = np.append(starts, len(order))
    points = np.zeros((len(order), 4), np.float32)
    points[:, :3] = positions[order] - origin
    tiles = cKDTree((np.floor(points[starts, :3] / _TILE_SIZE) + 0.5) * _TILE_SIZE)
    for scan, world_from_rays in scans:
        local_from_rays = build_translation(-origin) @ world_from_rays
        if near := tiles.query_ball_point(local_from_rays[:3, 3], _MAX_RANGE + _TILE_SIZE):
            indices = np.concatenate([np.arange(bounds[tile], bounds[tile + 1]) for tile in near])
            free_space = _measure_free_space(scan, local_from_rays)
            is_free = free_space.contains_points(points.take(indices, axis=0), np.eye(4))
            counts[order[indices[is_free]]] += 1
    return counts


def _measure_free_space(scan: SpooledScan, local_from_rays: np.ndarray) -> FreeSpace:
    points = np.zeros((len(scan.xyz), 4), np.float32)
    points[:, :3] = scan.xyz
    grid = ImageGrid(int(scan.beam_rows.max()) + 1, _IMAGE_WIDTH, scan.beam_rows)
    _, ranges, pixels = grid.project_points(points, np.eye(4))
    image = build_range_image(points, np.minimum(ranges, np.float32(_MAX_RANGE)), pixels, grid)
    return FreeSpace.from_image(image, local_from_rays)
