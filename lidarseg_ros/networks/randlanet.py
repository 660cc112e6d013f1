"""RandLA-Net (Hu et al., 2020)."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from lidarseg_ros.geometry.neighbours import find_nearest_neighbours
from lidarseg_ros.model.point_input import XYZ, PointInputSpec, get_batch_positions
from lidarseg_ros.networks.blocks import Voxel
from lidarseg_ros.networks.sparse import PointNetwork, Pointwise, gather

_WIDTHS = (8, 32, 128, 256, 512)
_NEIGHBOUR_COUNT, _DOWNSAMPLING_RATIO = 16, 4
_leaky = partial(nn.LeakyReLU, 0.2)
_mlp = partial(Pointwise, activation=_leaky)


class _AttentivePooling(nn.Module):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.score, self.mix = nn.Linear(width, width, bias=False), _mlp(width, outputs)

    def forward(self, grouped: Tensor) -> Tensor:
        return self.mix((grouped * self.score(grouped).softmax(1)).sum(1))


class _DilatedResidual(nn.Module):
    """Two rounds of local spatial encoding and attentive pooling."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        quarter = outputs // 4
        self.narrow = _mlp(inputs, quarter)
        self.encode = nn.ModuleList(_mlp(input_width, quarter) for input_width in (10, quarter))
        self.pool = nn.ModuleList(_AttentivePooling(2 * quarter, n * quarter) for n in (1, 2))
        self.widen = Pointwise(2 * quarter, outputs, activation=nn.Identity)
        self.shortcut = Pointwise(inputs, outputs, activation=nn.Identity)
        self.activation = _leaky()

    def forward(self, x: Tensor, xyz: Tensor, neighbours: Tensor) -> Tensor:
        neighbour_xyz = gather(xyz, neighbours)
        centre_xyz = xyz[:, None].expand_as(neighbour_xyz)
        offset = centre_xyz - neighbour_xyz
        # Absolute positions are scaled to about the magnitude of the offsets.
        positions = torch.cat(
            [offset.norm(dim=2, keepdim=True), offset, centre_xyz / 30, neighbour_xyz / 30], dim=2
        )
        y = self.narrow(x)
        for encode, pool in zip(self.encode, self.pool, strict=True):
            positions = encode(positions)
            y = pool(torch.cat([gather(y, neighbours), positions], dim=2))
        return self.activation(self.widen(y) + self.shortcut(x))


class RandLANet(PointNetwork):
    """Four levels of local feature aggregation and seeded random sampling.

    Maps `sites` (M, 9), in metres in the current ray frame, to logits (rows of age 0, classes).
    """

    def __init__(self, classes: int, voxel: Voxel = 0.06) -> None:
        super().__init__()
        self.reads = PointInputSpec(voxel=voxel)
        self.stem = _mlp(5, _WIDTHS[0])
        self.down = nn.ModuleList(map(_DilatedResidual, _WIDTHS, _WIDTHS[1:]))
        self.middle = _mlp(512, 512)
        self.up = nn.ModuleList(
            _mlp(coarse + skip, skip)
            for coarse, skip in [(512, 256), (256, 128), (128, 32), (32, 32)]
        )
        self.mix = _mlp(32, 64, 32)
        self.head = nn.Linear(32, classes)

    def forward(self, image: Tensor, sites: Tensor) -> Tensor:
        # After one shuffle, every prefix is a random sample.
        order = np.random.default_rng(0).permutation(len(sites))
        sites = sites[self.tensor(order)]
        positions, x = (
            get_batch_positions(sites.cpu().numpy()),
            self.stem(self.gather_features(sites)),
        )
        skips: list[Tensor] = []
        parents = []
        for down in self.down:
            neighbours = self.tensor(
                find_nearest_neighbours(positions, positions, _NEIGHBOUR_COUNT)[1]
            )
            x = down(x, sites[: len(x), XYZ], neighbours)
            skips = skips or [x]
            kept_count = len(x) // _DOWNSAMPLING_RATIO + 2
            x = gather(x, neighbours[:kept_count]).amax(1)
            skips.append(x)
            parents.append(
                self.tensor(find_nearest_neighbours(positions[:kept_count], positions, 1)[1][:, 0])
            )
            positions = positions[:kept_count]
        x = self.middle(skips.pop())
        for up in self.up:
            x = up(torch.cat([gather(x, parents.pop()), skips.pop()], dim=1))
        return self.head(gather(self.mix(x), self.tensor(np.argsort(order))))
