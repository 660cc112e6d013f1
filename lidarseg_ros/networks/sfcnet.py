"""SFCNet (Zheng et al., 2024): 2D convolutions that keep every point of a pixel."""

from functools import partial

import torch
from torch import Tensor, nn

from lidarseg_ros.model.point_input import PointInputSpec
from lidarseg_ros.networks.blocks import Width
from lidarseg_ros.networks.ops.frusta import Frusta
from lidarseg_ros.networks.sparse import (
    PointNetwork,
    Rules,
    SparseChain,
    SparseConv,
    SparseResidual,
    gather,
)

_conv = partial(SparseConv, taps=9, activation=nn.Hardswish)
_UP_KERNELS = (3, 7, 15)


class _DownsamplingBlock(SparseResidual):
    def forward(self, x: Tensor, rules: Rules, strided_rules: Rules, kept: Tensor) -> Tensor:  # type: ignore[override]
        return self.activation(gather(x, kept) + self.second(self.first(x, strided_rules), rules))


class SFCNet(PointNetwork):
    """CENet's layout with spherical frustum convolutions (SFC) and sampling (F2PS).

    Maps `sites` (M, 9), in metres in the current ray frame, to logits (rows of age 0, classes).
    """

    reads = PointInputSpec()

    def __init__(self, classes: int, width: Width = 128) -> None:
        super().__init__()
        block = width, 9, nn.Hardswish
        self.stem = SparseChain(
            [_conv(5, width // 2), _conv(width // 2, width), _conv(width, width)]
        )
        self.halve = nn.ModuleList(_DownsamplingBlock(*block) for _ in _UP_KERNELS)
        self.stages = nn.ModuleList(
            SparseChain(SparseResidual(*block) for _ in range(count)) for count in (3, 3, 5, 2)
        )
        self.up = nn.ModuleList(_conv(width, width, taps=size**2) for size in _UP_KERNELS)
        self.mix = SparseChain([_conv(5 * width, 2 * width), _conv(2 * width, width)])
        self.head = nn.Linear(width, classes)

    def forward(self, image: Tensor, sites: Tensor) -> Tensor:
        rules = partial(Rules, device=sites.device)
        level = finest = Frusta.from_sites(sites.cpu().numpy(), *image.shape[2:])
        finest_rules = rules(finest.find_tap_indices(finest))
        outputs = [self.stem(self.gather_features(sites), finest_rules)]
        outputs.append(x := self.stages[0](outputs[0], finest_rules))
        for depth, size in enumerate(_UP_KERNELS):
            kept, coarse = level.downsample()
            level_rules = rules(coarse.find_tap_indices(coarse))
            x = self.halve[depth](
                x, level_rules, rules(level.find_tap_indices(level, kept)), self.tensor(kept)
            )
            x, level = self.stages[depth + 1](x, level_rules), coarse
            upsampling_rules = rules(level.find_tap_indices(finest, size=size, scale=2 << depth))
            outputs.append(self.up[depth](x, upsampling_rules))
        return self.head(self.mix(torch.cat(outputs, dim=1), finest_rules))
