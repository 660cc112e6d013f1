"""Our teacher: a sparse 3D U-Net over 10 cm voxels, which is accurate but needs a GPU."""

from importlib.util import find_spec
from itertools import pairwise

import torch
from torch import Tensor, nn

from lidarseg_ros.model.point_input import FEATURES, SAMPLE, PointInputSpec
from lidarseg_ros.networks.ops import voxel_pyramid
from lidarseg_ros.networks.ops.voxel_pyramid import KernelMap
from lidarseg_ros.networks.sparse import (
    ConvolutionRules,
    PointNetwork,
    Pointwise,
    Rules,
    SparseChain,
    SparseConv,
    SparseResidual,
    gather,
)

VOXEL_SIZE = 0.1  # metres
_GROUND_Z = -1.73
_FEATURE_COUNT = 12
_ENCODER_WIDTHS, _BLOCK_COUNTS = (32, 64, 128, 128, 128, 128), (1, 1, 1, 2, 1, 1)
_DECODER_WIDTHS = (64, 64, 128, 128, 128)  # finest first
_RESIDUAL_DECODER_LEVELS = 3


class SparseUNet(PointNetwork):
    """Voxelises on the network's device, so that no neighbour search runs on the CPU."""

    reads = PointInputSpec()

    def __init__(self, classes: int) -> None:
        super().__init__()
        del self.standardise  # `voxelise_points` scales the features
        self.stem = Pointwise(_FEATURE_COUNT, _ENCODER_WIDTHS[0])
        self.encoder = nn.ModuleList(
            SparseChain(SparseResidual(width, 27) for _ in range(count))
            for width, count in zip(_ENCODER_WIDTHS, _BLOCK_COUNTS, strict=True)
        )
        self.down = nn.ModuleList(SparseConv(a, b, 8) for a, b in pairwise(_ENCODER_WIDTHS))
        self.up = nn.ModuleList(
            SparseConv(coarse, fine, 8, nn.Identity)
            for fine, coarse in pairwise((*_DECODER_WIDTHS, _ENCODER_WIDTHS[-1]))
        )
        self.skip = nn.ModuleList(
            nn.Identity() if a == b else nn.Linear(a, b, bias=False)
            for a, b in zip(_ENCODER_WIDTHS, _DECODER_WIDTHS, strict=False)
        )
        self.decoder = nn.ModuleList(
            SparseResidual(width, 27)
            if level < _RESIDUAL_DECODER_LEVELS
            else SparseConv(width, width, 27)
            for level, width in enumerate(_DECODER_WIDTHS)
        )
        self.head = nn.Linear(_DECODER_WIDTHS[0], classes)

    def forward(self, image: Tensor, sites: Tensor) -> Tensor:
        keys, features, point_voxels = voxelise_points(sites)
        # All maps come first: each `unique` waits for the GPU, which would stall the convolutions.
        neighbour_maps, down_maps = [voxel_pyramid.build_neighbour_map(keys)], []
        for _ in self.down:
            keys, down_map = voxel_pyramid.downsample_keys(keys)
            neighbour_maps.append(voxel_pyramid.build_neighbour_map(keys))
            down_maps.append(down_map)
        rules = [_build_rules(kernel_map) for kernel_map in neighbour_maps]

        skips = [self.encoder[0](self.stem(features), rules[0])]
        for level, down_map in enumerate(down_maps, 1):
            x = self.down[level - 1](skips[-1], _build_rules(down_map))
            skips.append(self.encoder[level](x, rules[level]))
        x = skips.pop()
        for level, (inputs, outputs) in reversed(list(enumerate(down_maps))):
            x = self.up[level](x, _build_rules(KernelMap(outputs, inputs)))
            x = self.decoder[level]((x + self.skip[level](skips.pop())).relu(), rules[level])
        return gather(self.head(x).float(), point_voxels)


def voxelise_points(sites: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the sorted voxel keys, the voxels' features, and each point's voxel."""
    points, limit = sites[:, FEATURES][:, 1:], voxel_pyramid.MAX_CELL
    scaled = (points[:, :3] / VOXEL_SIZE).clamp(-limit, limit)
    keys = voxel_pyramid.pack_keys(sites[:, SAMPLE].long(), scaled.floor().long())
    keys, point_voxels, counts = keys.unique(return_inverse=True, return_counts=True)
    offsets = scaled - scaled.floor() - 0.5
    values = torch.cat([points, offsets, offsets[:, 2:] ** 2], dim=1)
    means = values.new_zeros(len(keys), 8).index_add_(0, point_voxels, values) / counts[:, None]
    x, y, z, intensity, dx, dy, dz, dz_squared = means.unbind(1)
    distance, height = torch.hypot(x, y) + 0.01, z - _GROUND_Z
    features = [
        *((distance + 1).log() - 2.5, x / distance, y / distance),
        *(2 * (height / 4).tanh(), (2 * height).tanh(), (8 * height).tanh()),
        *(3 * dx, 3 * dy, 3 * dz, 6 * (dz_squared - dz**2).clamp(min=0).sqrt()),
        *(4 * intensity - 1, 0.7 * counts.log()),
    ]
    return keys, torch.stack(features, dim=1), point_voxels


def _build_rules(kernel_map: KernelMap) -> ConvolutionRules:
    device = kernel_map.inputs.device
    if device.type == "cuda" and torch.is_autocast_enabled("cuda") and find_spec("triton"):
        from lidarseg_ros.networks.ops.triton_conv import TritonRules

        return TritonRules(kernel_map)
    return Rules(kernel_map.inputs.cpu().numpy(), device)
