"""MeteorNet (Liu et al., 2019): PointNet++ over several scans at once."""

from itertools import pairwise
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from lidarseg_ros.geometry.neighbours import find_nearest_neighbours
from lidarseg_ros.model.point_input import AGE, XYZ, PointInputSpec, get_batch_positions
from lidarseg_ros.networks.blocks import Voxel
from lidarseg_ros.networks.ops.grouping import group_points, sample_farthest_points
from lidarseg_ros.networks.sparse import PointNetwork, Pointwise, gather

_RADII = (0.6, 1.2, 2.4, 4.8)  # metres, within a scan
_RADIUS_GROWTH = 0.6  # metres per scan of age difference, in direct grouping
_WIDTHS = (5, 64, 128, 256, 512)
_NEIGHBOUR_COUNT, _DOWNSAMPLING_RATIO = 16, 4
_UNFUSED_LEVEL_COUNT = 2  # levels that process each scan separately, in late fusion


class MeteorNet(PointNetwork):
    """Four set-abstraction levels whose neighbourhoods span `scans` aligned scans.

    Maps `sites` (M, 9), in metres in the current ray frame, to logits (rows of age 0, classes).
    """

    def __init__(
        self,
        classes: int,
        voxel: Voxel = 0.15,
        scans: Annotated[int, Field(ge=1, le=4)] = 2,
        grouping: Literal["direct", "chained-flow"] = "direct",
        fusion: Literal["early", "late"] = "early",
    ) -> None:
        super().__init__()
        self.reads = PointInputSpec(scans, voxel)
        self._scans, self._first_fused_level = (
            scans,
            _UNFUSED_LEVEL_COUNT if fusion == "late" else 0,
        )
        self._radius_growth = _RADIUS_GROWTH if grouping == "direct" else None
        self.down = nn.ModuleList(
            Pointwise(inputs + 4, outputs // 2, outputs // 2, outputs)
            for inputs, outputs in pairwise(_WIDTHS)
        )
        self.up = nn.ModuleList(
            Pointwise(*widths)
            for widths in [(768, 256, 256), (384, 256, 256), (320, 256, 128), (133, 128, 128)]
        )
        self.head = nn.Linear(128, classes)

    def forward(self, image: Tensor, sites: Tensor) -> Tensor:
        levels = [(sites.cpu().numpy(), self.gather_features(sites))]
        for depth, (down, radius) in enumerate(zip(self.down, _RADII, strict=True)):
            points, x = levels[-1]
            centres = sample_farthest_points(points, _DOWNSAMPLING_RATIO)
            scans = self._scans if depth >= self._first_fused_level else 1
            members = group_points(
                points, centres, radius, _NEIGHBOUR_COUNT // scans, scans, self._radius_growth
            )
            offsets = points[members] - points[centres, None]
            relative_positions = np.concatenate(
                [offsets[..., XYZ] / radius, offsets[..., AGE, None]], axis=2
            )
            grouped = torch.cat(
                [self.tensor(relative_positions).to(x.dtype), gather(x, self.tensor(members))], 2
            )
            levels.append((points[centres], down(grouped).max(1).values))

        coarse, x = levels.pop()
        for up in self.up:
            points, skip = levels.pop()
            if not levels:
                is_current = points[:, AGE] == 0
                points, skip = points[is_current], skip[self.tensor(is_current)]
            distance, neighbours = find_nearest_neighbours(
                get_batch_positions(coarse), get_batch_positions(points), 3
            )
            weights = 1 / (distance.astype(np.float32) + 1e-3)
            normalised_weights = self.tensor(weights / weights.sum(1, keepdims=True)).to(x.dtype)
            x = (gather(x, self.tensor(neighbours)) * normalised_weights[..., None]).sum(1)
            x, coarse = up(torch.cat([x, skip], dim=1)), points
        return self.head(x)
