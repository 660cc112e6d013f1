"""Sparse voxel grids, and the input voxel of each tap of a 3D kernel."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from lidarseg_ros.geometry.voxel_keys import pack_voxel_keys
from lidarseg_ros.model.point_input import AGE, SAMPLE, XYZ, get_batch_positions

_AXIS_BITS = 18  # leaves a key's upper bits for the scan
_OFFSETS = pack_voxel_keys(np.array([*product((-1, 0, 1), repeat=3)]), _AXIS_BITS)


class Voxels:
    """The occupied voxels of `sites` (M, 9), given their integer `cells` (M, 3).

    Each scan of each sample has its own grid. The first `current_count` voxels are those of age 0.
    `sites` becomes one row per voxel, at its points' centroid.
    """

    def __init__(self, sites: np.ndarray, cells: np.ndarray) -> None:
        scan = sites[:, AGE].astype(np.int64) << 7 | sites[:, SAMPLE].astype(np.int64)
        self.keys, self.first_sites, self.site_voxels = np.unique(
            (scan << 3 * _AXIS_BITS) + pack_voxel_keys(cells, _AXIS_BITS),
            return_index=True,
            return_inverse=True,
        )
        self.cells, self.sites = cells[self.first_sites], sites[self.first_sites]
        counts = np.bincount(self.site_voxels)
        self.sites[:, XYZ] = np.column_stack(
            [np.bincount(self.site_voxels, axis) / counts for axis in sites[:, XYZ].T]
        )
        self.current_count = int(np.count_nonzero(self.sites[:, AGE] == 0))

    @classmethod
    def from_sites(cls, sites: np.ndarray, size: float) -> "Voxels":
        return cls(sites, np.floor(sites[:, XYZ] / size).astype(np.int64))

    @property
    def positions(self) -> np.ndarray:
        return get_batch_positions(self.sites)

    def find_tap_indices(self, count: int | None = None) -> Iterator[np.ndarray]:
        """For each 3x3x3 offset, yield the neighbour of the first `count` voxels, or -1."""
        keys = self.keys[:count]
        for offset in _OFFSETS:
            indices = np.minimum(np.searchsorted(keys, keys + offset), len(keys) - 1)
            yield np.where(keys[indices] == keys + offset, indices, -1)

    def downsample(self) -> tuple["Voxels", np.ndarray, np.ndarray]:
        """Return voxels of twice the size, and the 8 taps of the kernels to them and back."""
        coarse = Voxels(self.sites, self.cells >> 1)
        corner, fine_indices = (self.cells & 1) @ [4, 2, 1], np.arange(len(self.cells))
        children, parents = np.full((8, len(coarse.cells)), -1), np.full((8, len(fine_indices)), -1)
        children[corner, coarse.site_voxels], parents[corner, fine_indices] = (
            fine_indices,
            coarse.site_voxels,
        )
        return coarse, children, parents
