"""RangeViT (Ando et al., 2023)."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from lidarseg_ros.model.point_input import (
    COLUMN,
    ROW,
    SAMPLE,
    XYZ,
    PointInputSpec,
    find_point_neighbours,
)
from lidarseg_ros.networks.blocks import Network, Standardise, Width
from lidarseg_ros.networks.salsanext import build_salsa_stem, conv_leaky_norm
from lidarseg_ros.networks.vit import TOKEN_WIDTH, VisionTransformer

_PATCH = (2, 8)
_KERNEL_POINTS, _RADIUS, _INFLUENCE = 15, 0.6, 1.2


class KPConv(nn.Module):
    """Kernel point convolution (Thomas et al., 2019), with linear influence.

    Maps features (M, width), positions (M, 3) in metres and neighbour indices (M, K) to (M, width).
    """

    kernel_points: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.randn(_KERNEL_POINTS, width, width) / (5 * width**0.5))
        # The centre, and a spiral that covers a sphere evenly.
        step = torch.arange(_KERNEL_POINTS - 1)
        z, azimuth = 1 - (2 * step + 1) / len(step), step * math.pi * (3 - math.sqrt(5))
        shell = torch.stack(
            [(1 - z**2).sqrt() * azimuth.cos(), (1 - z**2).sqrt() * azimuth.sin(), z], 1
        )
        self.register_buffer("kernel_points", functional.pad(0.66 * _RADIUS * shell, (0, 0, 1, 0)))

    def forward(self, x: Tensor, xyz: Tensor, neighbours: Tensor) -> Tensor:
        offsets, grouped = xyz[neighbours] - xyz[:, None], x[neighbours]
        total = torch.zeros_like(x)
        for point, weights in zip(self.kernel_points, self.weights, strict=True):
            influence = (1 - (offsets - point).square().sum(2).sqrt() / _INFLUENCE).relu()
            total = total + (influence[:, None] @ grouped)[:, 0] @ weights
        return total


def _sample_bilinear(features: Tensor, sample: Tensor, row: Tensor, column: Tensor) -> Tensor:
    """Interpolate `features` (B, C, H, W) at coordinates (M,) measured from a pixel's corner."""
    height, width = features.shape[2:]
    flat = features.permute(0, 2, 3, 1).flatten(0, 2)
    row, column = (row - 0.5).clamp(0, height - 1), (column - 0.5).clamp(0, width - 1)
    top, left = row.floor().clamp(max=height - 2), column.floor().clamp(max=width - 2)
    corner = (sample.long() * height + top.long()) * width + left.long()
    down, right = (row - top)[:, None], (column - left)[:, None]
    upper, lower = (
        flat[index] * (1 - right) + flat[index + 1] * right for index in (corner, corner + width)
    )
    return upper * (1 - down) + lower * down


class RangeViT(Network):
    """A convolutional stem, a ViT-S over windows of `window` columns, and a KPConv refiner.

    Maps range images (B, 6, H, W) and `sites` (M, 9) to logits (M, classes).
    """

    reads = PointInputSpec()

    def __init__(
        self,
        classes: int,
        height: int,
        hidden: Width = 128,
        window: Annotated[int, Field(ge=16, le=1024, multiple_of=16)] = 384,
        frozen_attention: bool = False,
        from_ahead: bool = False,
    ) -> None:
        super().__init__()
        self.min_width, self._from_ahead = window, from_ahead
        self.standardise = Standardise()
        self.stem = build_salsa_stem(hidden)
        self.tokenise = nn.Sequential(
            nn.AvgPool2d((3, 9), _PATCH, (1, 4)), nn.Conv2d(hidden, TOKEN_WIDTH, 1)
        )
        self.vit = VisionTransformer(height // _PATCH[0], window // _PATCH[1], frozen_attention)
        self.expand = nn.Conv2d(TOKEN_WIDTH, hidden * math.prod(_PATCH), 1)
        self.mix = nn.Sequential(
            conv_leaky_norm(2 * hidden, hidden, 3), conv_leaky_norm(hidden, hidden, 1)
        )
        self.kpconv, self.norm = KPConv(hidden), nn.BatchNorm1d(hidden)
        self.head = nn.Linear(hidden, classes)

    def forward(self, image: Tensor, sites: Tensor, neighbours: Tensor | None = None) -> Tensor:
        if neighbours is None:
            neighbours = torch.from_numpy(find_point_neighbours(sites.cpu().numpy())).to(
                sites.device
            )
        image, column, width = self.standardise(image), sites[:, COLUMN], image.shape[3]
        if self._from_ahead:  # the authors' KITTI images start at +x, in the opposite direction
            image, column = image.flip(3).roll(width // 2, 3), 1.5 * width - column
            column = torch.where(column >= width, column - width, column)
        x = _sample_bilinear(
            self._average_window_features(image), sites[:, SAMPLE], sites[:, ROW], column
        )
        return self.head(self.norm(self.kpconv(x, sites[:, XYZ], neighbours)).relu())

    def _average_window_features(self, image: Tensor) -> Tensor:
        """Return the mean of the features of windows that overlap by a third."""
        window, last_start = self.min_width, image.shape[3] - self.min_width
        starts = [*range(0, last_start, 2 * window // 3), last_start]
        windows = self._compute_features(
            torch.cat([image[..., start : start + window] for start in starts])
        )
        total = count = image.new_zeros(())
        for start, features in zip(starts, windows.chunk(len(starts)), strict=True):
            total = total + functional.pad(features, (start, last_start - start))
            count = count + functional.pad(image.new_ones(window), (start, last_start - start))
        return total / count

    def _compute_features(self, image: Tensor) -> Tensor:
        skip = self.stem(image)
        patches = self.expand(self.vit(self.tokenise(skip))).unflatten(1, (-1, *_PATCH))
        pixels = patches.permute(0, 1, 4, 2, 5, 3).reshape(skip.shape)
        return self.mix(torch.cat([pixels, skip], dim=1))
