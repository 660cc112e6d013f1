"""An unbounded voxel grid with a mean position and class votes in each voxel."""

from typing import Any

import numpy as np
from numba import typed, types

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.runtime.jit import allocating_kernel

_AXIS_BITS = 21
_MAX_CELL = 1 << _AXIS_BITS - 1
_CANDIDATE_COUNT = 3  # classes that a voxel counts votes for

VOXEL_DTYPE = np.dtype(
    [
        ("key", np.int64),
        ("offset", np.float32, (3,)),  # the weighted mean position, from 0 to 1 within the voxel
        ("weight", np.float32),
        ("votes", np.float32, (_CANDIDATE_COUNT,)),
        ("labels", np.uint16, (_CANDIDATE_COUNT,)),
        ("last_scan", np.int32),
        ("hit_count", np.int32),  # scans with a point in it
    ],
    align=True,
)


class VoxelGrid:
    """Voxels of `voxel_size` metres in a world frame, within 2^20 voxels of `origin` (3,).

    Rows are numbered in the order of insertion, and never change.
    """

    def __init__(self, voxel_size: float, origin: np.ndarray) -> None:
        self._voxel_size, self._origin = voxel_size, origin.round()
        self._rows_by_key, self._count = _create_dictionary(), 0
        self._voxels = np.zeros(0, VOXEL_DTYPE)

    @property
    def voxels(self) -> np.ndarray:
        """A view of the (M,) rows of `VOXEL_DTYPE`, valid until the next insertion."""
        return self._voxels[: self._count]

    def find_rows(self, xyz: np.ndarray, world_from_points: np.ndarray) -> np.ndarray:
        """Return the (N,) row of each point of `xyz` (N, 3); -1 where there is no voxel."""
        return _find_rows(self._rows_by_key, self._convert_to_cells(xyz, world_from_points))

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
        cells = self._convert_to_cells(xyz, world_from_points)
        if self._count + len(cells) > len(self._voxels):
            grown = np.zeros(self._count * 3 // 2 + len(cells), VOXEL_DTYPE)
            grown[: self._count] = self.voxels
            self._voxels = grown
        votes = weight * probability.astype(np.float32)
        self._count = _insert_points(
            self._rows_by_key, self._voxels, cells, weight, label, votes, scan_number
        )

    def compute_positions(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the mean positions of `rows` in the world frame, as (M, 3) float64."""
        keys, positions = self.voxels["key"][rows], self.voxels["offset"][rows].astype(np.float64)
        for axis in range(3):
            positions[:, axis] += (keys >> axis * _AXIS_BITS & 2 * _MAX_CELL - 1) - _MAX_CELL
        positions *= self._voxel_size
        positions += self._origin
        return positions

    def compute_labels(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the label of each of `rows`, and its share of the voxel's weight."""
        votes = self.voxels["votes"][rows]
        label = self.voxels["labels"][rows, votes.argmax(axis=1)]
        return label, np.minimum(votes.max(axis=1) / self.voxels["weight"][rows], 1)

    def _convert_to_cells(self, xyz: np.ndarray, world_from_points: np.ndarray) -> np.ndarray:
        matrix = world_from_points[:3].copy()
        matrix[:, 3] -= self._origin
        cells = xyz @ (matrix[:, :3].T / self._voxel_size) + matrix[:, 3] / self._voxel_size
        if len(cells) and np.abs(cells).max() >= _MAX_CELL:
            raise LidarsegError(
                f"the scans are more than {_MAX_CELL * self._voxel_size / 1000:.0f} km from the "
                f"first one, the limit for --voxel-size {self._voxel_size:g}"
            )
        return cells + _MAX_CELL


@allocating_kernel
def _create_dictionary() -> Any:
    return typed.Dict.empty(types.int64, types.int32)


@allocating_kernel
def _pack_key(x: float, y: float, z: float) -> int:
    return int(x) | int(y) << _AXIS_BITS | int(z) << 2 * _AXIS_BITS


@allocating_kernel
def _find_rows(rows_by_key: Any, cells: np.ndarray) -> np.ndarray:
    rows = np.empty(len(cells), np.int32)
    for i in range(len(cells)):
        rows[i] = rows_by_key.get(_pack_key(cells[i, 0], cells[i, 1], cells[i, 2]), np.int32(-1))
    return rows


@allocating_kernel
def _insert_points(
    rows_by_key: Any,
    voxels: np.ndarray,
    cells: np.ndarray,
    weight: np.ndarray,
    label: np.ndarray,
    votes: np.ndarray,
    scan_number: int,
) -> int:
    """Return the new voxel count. A further class replaces the weakest one, if it is stronger."""
    for i in range(len(cells)):
        key = _pack_key(cells[i, 0], cells[i, 1], cells[i, 2])
        voxel = voxels[rows_by_key.setdefault(key, np.int32(len(rows_by_key)))]
        voxel.hit_count += voxel.hit_count == 0 or voxel.last_scan != scan_number
        voxel.key, voxel.last_scan = key, scan_number
        voxel.weight += weight[i]
        for axis in range(3):
            fraction = cells[i, axis] - int(cells[i, axis])
            voxel.offset[axis] += (fraction - voxel.offset[axis]) * weight[i] / voxel.weight
        slot = 0
        for candidate in range(_CANDIDATE_COUNT):
            if voxel.labels[candidate] == label[i]:
                slot = candidate
                break
            if voxel.votes[candidate] < voxel.votes[slot]:
                slot = candidate
        if voxel.labels[slot] == label[i]:
            voxel.votes[slot] += votes[i]
        else:
            if votes[i] >= voxel.votes[slot]:
                voxel.labels[slot] = label[i]
            voxel.votes[slot] = abs(votes[i] - voxel.votes[slot])
    return len(rows_by_key)
