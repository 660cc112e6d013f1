"""Integer keys of voxels, and voxel downsampling."""

from typing import Any

import numpy as np

from lidarseg_ros.runtime.jit import inner_kernel

AXIS_BITS = 21
MAX_CELL = 1 << AXIS_BITS - 1  # keys are distinct, and ordered, within this many cells of any one
_MIN_VOXEL_SIZE = 0.03  # metres


@inner_kernel
def pack_voxel_key(x: Any, y: Any, z: Any, axis_bits: int) -> Any:
    """Return the key of an int64 cell. It is linear: a neighbour's key has a constant offset."""
    return (x << 2 * axis_bits) + (y << axis_bits) + z


def pack_voxel_keys(cells: np.ndarray, axis_bits: int = AXIS_BITS) -> np.ndarray:
    """Return an int64 key for each row of `cells` (N, 3), which are whole numbers."""
    x, y, z = cells.astype(np.int64).T
    return np.asarray(pack_voxel_key(x, y, z, axis_bits))


def unpack_voxel_keys(keys: np.ndarray, near_cell: np.ndarray) -> np.ndarray:
    """Return the (N, 3) cells of `keys`, which are within `MAX_CELL` of `near_cell` (3,)."""
    corner = near_cell.astype(np.int64) - MAX_CELL
    offsets = keys - pack_voxel_keys(corner[None])
    return (offsets[:, None] >> np.array([2, 1, 0]) * AXIS_BITS & 2 * MAX_CELL - 1) + corner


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
