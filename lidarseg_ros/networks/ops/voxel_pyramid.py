"""Voxelisation and the kernel maps of a sparse U-Net, computed with torch on any device."""

from typing import NamedTuple

import torch
from torch import Tensor

_AXIS_BITS = 13
_AXIS_MASK = (1 << _AXIS_BITS) - 1
MAX_CELL = (1 << _AXIS_BITS - 1) - 2  # so that a neighbour's key never overflows its axis


class KernelMap(NamedTuple):
    """The int32 rows that each tap of a sparse convolution connects; -1 where there is none."""

    inputs: Tensor  # (taps, output rows)
    outputs: Tensor  # (taps, input rows)


def pack_keys(samples: Tensor, cells: Tensor) -> Tensor:
    """Return int64 keys for `cells` (N, 3) within `MAX_CELL` of zero, sorting by sample first."""
    return _pack_unsigned(samples, cells + (1 << _AXIS_BITS - 1))


def build_neighbour_map(keys: Tensor) -> KernelMap:
    """Return the map of a 3x3x3 submanifold convolution over the sorted, unique `keys`."""
    steps = torch.arange(-1, 2, device=keys.device)
    x, y, z = torch.cartesian_prod(steps, steps, steps).T
    queries = keys + ((x << 2 * _AXIS_BITS) + (y << _AXIS_BITS) + z)[:, None]
    rows = torch.searchsorted(keys, queries, out_int32=True).clamp_(max=len(keys) - 1)
    rows = torch.where(keys[rows] == queries, rows, -1)
    return KernelMap(rows, rows.flip(0))


def downsample_keys(keys: Tensor) -> tuple[Tensor, KernelMap]:
    """Return the keys of voxels of twice the size, and the map of the 2x2x2 convolution to them."""
    cells = torch.stack([keys >> n * _AXIS_BITS & _AXIS_MASK for n in (2, 1, 0)], dim=1)
    taps = (cells[:, 0] & 1) * 4 + (cells[:, 1] & 1) * 2 + (cells[:, 2] & 1)
    coarse, parents = _pack_unsigned(keys >> 3 * _AXIS_BITS, cells >> 1).unique(return_inverse=True)
    rows = torch.arange(len(keys), device=keys.device)
    inputs, outputs = (keys.new_full((8, len(k)), -1, dtype=torch.int32) for k in (coarse, keys))
    inputs[taps, parents], outputs[taps, rows] = rows.int(), parents.int()
    return coarse, KernelMap(inputs, outputs)


def _pack_unsigned(samples: Tensor, cells: Tensor) -> Tensor:
    x, y, z = cells.unbind(1)
    return ((samples << _AXIS_BITS | x) << _AXIS_BITS | y) << _AXIS_BITS | z
