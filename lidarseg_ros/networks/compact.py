"""Our own networks: U-Nets of plain 3x3 convolutions, which CPUs run near their peak rate."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from lidarseg_ros.networks.blocks import (
    EncoderDecoder,
    Residual,
    Width,
    conv_norm,
    conv_norm_relu,
    run_encoder_stages,
)

FEATURE_COUNT = 12


def _compute_differences(image: Tensor, is_valid: Tensor) -> tuple[Tensor, Tensor]:
    """Return each pixel minus its lower and minus its right neighbour; 0 next to an empty pixel."""
    down = (image[:, :, :-1] - image[:, :, 1:]) * (is_valid[:, :, :-1] * is_valid[:, :, 1:])
    right = (image[..., :-1] - image[..., 1:]) * (is_valid[..., :-1] * is_valid[..., 1:])
    return functional.pad(down, (0, 0, 0, 1)), functional.pad(right, (0, 1))


def compute_surface_features(image: Tensor) -> Tensor:
    """Return yaw-invariant local shape features (B, 12, H, W) of the input (B, 6, H, W)."""
    distance, _, _, z, intensity, hit = image.split(1, dim=1)
    is_valid = distance.sign()
    log_range = (distance + 1).log()
    height = (z + 1.73) * is_valid
    down, right = _compute_differences(torch.cat([log_range, distance, z], dim=1), is_valid)
    log_down, range_down, z_down = down.split(1, dim=1)
    log_right, range_right, z_right = right.split(1, dim=1)
    return torch.cat(
        [
            log_range - 2 * is_valid,
            intensity * 4 - is_valid,
            hit,
            (height / 4).tanh() * 2,
            (height * 2).tanh(),
            z_down / (z_down.abs() + range_down.abs() + 0.01),  # 0 on the ground, 1 on a wall
            (log_down * 8).tanh(),
            (log_right * 8).tanh(),
            # Centimetre-scale differences: kerbs, grass and foliage.
            (range_down * 5).tanh(),
            (range_right * 10).tanh(),
            (z_down * 20).tanh(),
            (z_right * 40).tanh(),
        ],
        dim=1,
    )


class SurfaceUNet(EncoderDecoder):
    """A five-level U-Net on surface features, with additive skip connections.

    Maps range images (B, 6, H, W) to logits (B, classes, H, W). `widths` are the channel counts
    of the levels, finest first; ONNX Runtime is fastest with multiples of 16. `block_counts` are
    the residual blocks of each level after the first.
    """

    def __init__(self, classes: int, widths: Sequence[int], block_counts: Sequence[int]) -> None:
        super().__init__()
        self.widths, levels = widths, list(pairwise(widths))
        self.stem = conv_norm_relu(FEATURE_COUNT, widths[0])
        self.down = nn.ModuleList(
            nn.Sequential(
                conv_norm_relu(fine, coarse, stride=2), *(Residual(coarse) for _ in range(count))
            )
            for (fine, coarse), count in zip(levels, block_counts, strict=True)
        )
        self.narrow = nn.ModuleList(conv_norm(coarse, fine, 1) for fine, coarse in levels[::-1])
        self.up = nn.ModuleList(conv_norm_relu(fine, fine) for fine, _ in levels[::-1])
        self.head = nn.Conv2d(widths[0], classes, 1)

    def encode(self, image: Tensor) -> list[Tensor]:
        return run_encoder_stages(self.stem(compute_surface_features(image)), self.down)

    def decode(self, features: list[Tensor]) -> Tensor:
        *skips, x = features
        for narrow, up in zip(self.narrow, self.up, strict=True):
            x = up(functional.interpolate(narrow(x), scale_factor=2.0) + skips.pop())
        return x


def build_compact(classes: int, width: Width = 32) -> SurfaceUNet:
    """`width` is the channel count at full resolution, where channels cost the most time."""
    return SurfaceUNet(classes, (width, width + 16, 64, 96, 128), (1, 1, 1, 1))


def build_lean(classes: int) -> SurfaceUNet:
    """Spends its operations at the coarse levels, which halves the time of `compact`."""
    return SurfaceUNet(classes, (16, 32, 48, 96, 128), (0, 1, 1, 2))
