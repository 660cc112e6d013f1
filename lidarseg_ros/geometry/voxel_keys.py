"""Integer keys of voxels, and voxel downsampling."""

import numpy as np

AXIS_BITS = 18
_ORIGIN = 1 << AXIS_BITS - 1
_MIN_VOXEL_SIZE = 0.03  # metres


def pack_voxel_keys(cells: np.ndarray) -> np.ndarray:
    """Return an int64 key for each row of `cells` (N, 3), whole numbers within 2^17 of zero."""
    x, y, z = (cells.astype(np.int64) + _ORIGIN).T
    return x << 2 * AXIS_BITS | y << AXIS_BITS | z


def compute_voxel_keys(xyz: np.ndarray, voxel_size: float) -> np.ndarray:
    """Return the key of the voxel of each point of `xyz` (N, 3)."""
    return pack_voxel_keys(np.floor(xyz / voxel_size))


def downsample_points(
    xyz: np.ndarray, voxel_size: float, max_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Keep one point per voxel, enlarging the voxels until at most `max_count` remain.

    Returns the indices of the kept points and, for each point, its row among them.
    `voxel_size` 0 keeps every point while there are at most `max_count`.
    """
    kept = inverse = np.arange(len(xyz))
    while voxel_size or len(kept) > max_count:
        voxel_size = voxel_size or _MIN_VOXEL_SIZE
        keys = compute_voxel_keys(xyz, voxel_size)
        _, kept, inverse = np.unique(keys, return_index=True, return_inverse=True)
        voxel_size = 1.5 * voxel_size if len(kept) > max_count else 0
    return kept, inverse
