"""An unbounded voxel grid with a mean position and class votes in each voxel."""

from typing import Any

import numpy as np
from numba import typed, types

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.fusion.voxel_map import VOXEL_DTYPE, add_vote, find_best_labels
from lidarseg_ros.geometry.voxel_keys import MAX_CELL, pack_voxel_keys, unpack_voxel_keys
from lidarseg_ros.runtime.jit import allocating_kernel


class VoxelGrid:
    """Voxels of `voxel_size` metres in a world frame, within 2^20 voxels of `origin` (3,).

    Rows are numbered in the order of insertion, and never change.
    """

    def __init__(self, voxel_size: float, origin: np.ndarray) -> None:
        self._voxel_size, self._origin = voxel_size, origin.round()
        self._rows_by_key, self._count = _create_dictionary(), 0
        self._voxels: np.ndarray = np.zeros(0, VOXEL_DTYPE)

    @property
    def voxels(self) -> np.ndarray:
        """A view of the (M,) rows of `VOXEL_DTYPE`, valid until the next insertion."""
        return self._voxels[: self._count]

    def find_rows(self, xyz: np.ndarray, world_from_points: np.ndarray) -> np.ndarray:
        """Return the (N,) row of each point of `xyz` (N, 3); -1 where there is no voxel."""
        cells = np.floor(self._convert_to_cells(xyz, world_from_points))
        return _find_rows(self._rows_by_key, pack_voxel_keys(cells))

    def insert_points(
        self,
        xyz: np.ndarray,
        world_from_points: np.ndarray,
        weight: np.ndarray,
        label: np.ndarray,
        probability: np.ndarray,
        scan_number: int,
    ) -> None:
        """Add points `xyz` (N, 3), each with a vote of `weight * probability` for its `label`."""
        cells, offsets = np.divmod(self._convert_to_cells(xyz, world_from_points), 1)
        if self._count + len(cells) > len(self._voxels):
            grown = np.zeros(self._count * 3 // 2 + len(cells), VOXEL_DTYPE)
            grown[: self._count] = self.voxels
            self._voxels = grown
        points = pack_voxel_keys(cells), offsets, weight, label, weight * probability.astype("f4")
        self._count = _insert_points(self._rows_by_key, self._voxels, *points, scan_number)

    def compute_positions(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the mean positions of `rows` in the world frame, as (M, 3) float64."""
        positions = self.voxels["offset"][rows].astype(np.float64)
        positions += unpack_voxel_keys(self.voxels["key"][rows], np.zeros(3))
        positions *= self._voxel_size
        positions += self._origin
        return positions

    def compute_labels(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the label of each of `rows`, and its share of the voxel's weight."""
        return find_best_labels(self.voxels[rows])

    def _convert_to_cells(self, xyz: np.ndarray, world_from_points: np.ndarray) -> np.ndarray:
        matrix = world_from_points[:3].copy()
        matrix[:, 3] -= self._origin
        cells = xyz @ (matrix[:, :3].T / self._voxel_size) + matrix[:, 3] / self._voxel_size
        if len(cells) and np.abs(cells).max() >= MAX_CELL:
            raise LidarsegError(
                f"the scans are more than {MAX_CELL * self._voxel_size / 1000:.0f} km from the "
                f"first one, the limit for --voxel-size {self._voxel_size:g}"
            )
        return cells


@allocating_kernel
def _create_dictionary() -> Any:
    return typed.Dict.empty(types.int64, types.int32)


@allocating_kernel
def _find_rows(rows_by_key: Any, keys: np.ndarray) -> np.ndarray:
    rows = np.empty(len(keys), np.int32)
    for i in range(len(keys)):
        rows[i] = rows_by_key.get(keys[i], np.int32(-1))
    return rows


@allocating_kernel
def _insert_points(
    rows_by_key: Any,
    voxels: np.ndarray,
    keys: np.ndarray,
    offsets: np.ndarray,
    weight: np.ndarray,
    label: np.ndarray,
    votes: np.ndarray,
    scan_number: int,
) -> int:
    """Return the new voxel count."""
    for i in range(len(keys)):
        voxel = voxels[rows_by_key.setdefault(keys[i], np.int32(len(rows_by_key)))]
        voxel.hit_count += voxel.hit_count == 0 or voxel.time != scan_number
        voxel.key, voxel.time = keys[i], scan_number
        voxel.weight += weight[i]
        for axis in range(3):
            voxel.offset[axis] += (offsets[i, axis] - voxel.offset[axis]) * weight[i] / voxel.weight
        add_vote(voxel, label[i], votes[i])
    return len(rows_by_key)
