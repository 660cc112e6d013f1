"""SpSequenceNet (Shi et al., 2020): a sparse 3D U-Net that also reads the previous scan."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from lidarseg_ros.geometry.neighbours import find_nearest_neighbours
from lidarseg_ros.model.point_input import AGE, SAMPLE, PointInputSpec
from lidarseg_ros.networks.blocks import Voxel, Width
from lidarseg_ros.networks.ops.voxels import Voxels
from lidarseg_ros.networks.sparse import (
    PointNetwork,
    Rules,
    SparseChain,
    SparseConv,
    SparseResidual,
    gather,
)

_NEIGHBOUR_COUNT, _INTERPOLATION_RADIUS = 3, 0.5


class GlobalAttention(nn.Module):
    """Cross-frame global attention (CGA): the previous scan's mean gates the current channels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.look = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, x: Tensor, sample: Tensor, is_previous: Tensor) -> Tensor:
        """`x` is (M, width); `sample` (M,) and `is_previous` (M,) give each row's scan."""
        membership = nn.functional.one_hot(sample).T * is_previous
        mean = (membership / membership.sum(1, keepdim=True).clamp(min=1)) @ self.look(x)
        return torch.where(is_previous[:, None], x, x * gather(mean.sigmoid(), sample))


def compute_interpolation(
    positions: np.ndarray, is_previous: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Cross-frame local interpolation (CLI): indices and weights (M, 3) in the previous scan."""
    distance, neighbours = find_nearest_neighbours(
        positions[is_previous], positions, _NEIGHBOUR_COUNT
    )
    weights = (
        _INTERPOLATION_RADIUS - np.minimum(distance, _INTERPOLATION_RADIUS)
    ) / _INTERPOLATION_RADIUS
    return np.flatnonzero(is_previous)[neighbours], weights.astype(np.float32)


class SpSequenceNet(PointNetwork):
    """A sparse U-Net on voxels of `voxel` metres, with one encoder for both scans.

    Maps `sites` (M, 9), in metres in the current ray frame, to logits (rows of age 0, classes).
    """

    def __init__(
        self,
        classes: int,
        voxel: Voxel = 0.05,
        width: Width = 32,
        global_attention: bool = True,
        local_interpolation: bool = True,
    ) -> None:
        super().__init__()
        self.reads = PointInputSpec(1 + (global_attention or local_interpolation), voxel)
        self._voxel, self._interpolates = voxel, local_interpolation
        # Downsample to voxels of about 0.8 m, which suit `_INTERPOLATION_RADIUS`.
        widths = [width * n for n in range(1, max(round(np.log2(0.8 / voxel)), 2) + 2)]
        self.stem = SparseChain([SparseConv(5, width, 27), SparseResidual(width, 27)])
        self.halve = nn.ModuleList(SparseConv(*pair, 8) for pair in pairwise(widths))
        self.down = nn.ModuleList(SparseResidual(channels, 27) for channels in widths[1:])
        self.attention = nn.ModuleDict(
            {
                str(channels): GlobalAttention(channels)
                for channels in widths[-3:]
                if global_attention
            }
        )
        bottleneck_width = widths[-1]
        self.middle = SparseChain(
            [SparseConv(bottleneck_width * (1 + local_interpolation), bottleneck_width, 27)]
            + [SparseResidual(bottleneck_width, 27) for _ in range(2)]
        )
        self.widen = nn.ModuleList(SparseConv(*pair, 8) for pair in pairwise(widths[::-1]))
        self.up = nn.ModuleList(
            SparseConv(2 * channels, channels, 27) for channels in widths[-2::-1]
        )
        self.head = nn.Linear(width, classes)

    def forward(self, image: Tensor, sites: Tensor) -> Tensor:
        # Each scan of each sample is a separate grid.
        level = Voxels.from_sites(sites.cpu().numpy(), self._voxel)
        first_sites, site_voxels = level.first_sites, level.site_voxels
        device, skips = sites.device, []
        level_rules = Rules(level.find_tap_indices(), device)
        x = self._apply_attention(
            self.stem(self.gather_features(sites[self.tensor(first_sites)]), level_rules), level
        )
        for halve, down in zip(self.halve, self.down, strict=True):
            coarse, children, parents = level.downsample()
            skips.append((x, level, parents))
            level, level_rules = coarse, Rules(coarse.find_tap_indices(), device)
            x = self._apply_attention(down(halve(x, Rules(children, device)), level_rules), level)

        is_previous = level.sites[:, AGE] > 0
        if self._interpolates:
            neighbours, weights = map(
                self.tensor, compute_interpolation(level.positions, is_previous)
            )
            x = torch.cat(
                [x, (gather(x, neighbours) * weights[..., None]).sum(1).to(x.dtype)], dim=1
            )
        # The current scan's voxels come first, and only they are decoded.
        x = self.middle(
            x[: level.current_count], Rules(level.find_tap_indices(level.current_count), device)
        )
        for widen, up in zip(self.widen, self.up, strict=True):
            skip, level, parents = skips.pop()
            x = torch.cat(
                [
                    widen(x, Rules(parents[:, : level.current_count], device)),
                    skip[: level.current_count],
                ],
                1,
            )
            x = up(x, Rules(level.find_tap_indices(level.current_count), device))
        return self.head(gather(x, self.tensor(site_voxels[site_voxels < level.current_count])))

    def _apply_attention(self, x: Tensor, level: Voxels) -> Tensor:
        if str(x.shape[1]) not in self.attention:
            return x
        sites = self.tensor(level.sites)
        return self.attention[str(x.shape[1])](x, sites[:, SAMPLE].long(), sites[:, AGE] > 0)
