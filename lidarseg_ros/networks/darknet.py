"""The DarkNets of RangeNet++ (Milioto et al., 2019)."""

from itertools import pairwise

from torch import Tensor, nn

from lidarseg_ros.networks.blocks import (
    HALF_WIDTH,
    EncoderDecoder,
    Standardise,
    Stride,
    build_upsampler,
    conv_norm,
    run_decoder_stages,
    run_encoder_stages,
)

BLOCKS = {21: (1, 1, 2, 2, 1), 53: (1, 2, 8, 8, 4)}
_WIDTHS = (32, 64, 128, 256, 512, 1024)


def build_leaky_conv(
    inputs: int, outputs: int, kernel: int = 3, stride: Stride = 1
) -> nn.Sequential:
    return conv_norm(inputs, outputs, kernel, stride).append(nn.LeakyReLU(0.1))


class DarkBlock(nn.Sequential):
    """A residual bottleneck of `inner` channels; the shape (B, width, H, W) is unchanged."""

    def __init__(self, width: int, inner: int) -> None:
        super().__init__(build_leaky_conv(width, inner, 1), build_leaky_conv(inner, width))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def build_decoder_stage(coarse: int, fine: int, upsample: bool = True) -> nn.Sequential:
    first = build_upsampler(coarse, fine) if upsample else nn.Conv2d(coarse, fine, 3, padding=1)
    return nn.Sequential(first, nn.BatchNorm2d(fine), nn.LeakyReLU(0.1), DarkBlock(fine, coarse))


class DarkNet(EncoderDecoder):
    """DarkNet with 21 or 53 `layers`, downsampling only the width.

    Maps range images (B, 6, H, W) to logits (B, classes, H, W).
    """

    width_step = 32

    def __init__(self, layers: int, classes: int) -> None:
        super().__init__()
        levels = list(pairwise(_WIDTHS))
        self.standardise = Standardise()
        self.stem = build_leaky_conv(5, _WIDTHS[0])
        self.down = nn.ModuleList(
            nn.Sequential(
                build_leaky_conv(fine, coarse, 3, HALF_WIDTH),
                *(DarkBlock(coarse, fine) for _ in range(count)),
            )
            for (fine, coarse), count in zip(levels, BLOCKS[layers], strict=True)
        )
        self.up = nn.ModuleList(build_decoder_stage(coarse, fine) for fine, coarse in levels[::-1])
        self.head = nn.Conv2d(_WIDTHS[0], classes, 3, padding=1)

    def encode(self, image: Tensor) -> list[Tensor]:
        return run_encoder_stages(self.stem(self.standardise(image)), self.down)

    def decode(self, features: list[Tensor]) -> Tensor:
        return run_decoder_stages(features, self.up)
