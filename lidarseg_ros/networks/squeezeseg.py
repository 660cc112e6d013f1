"""SqueezeSeg (Wu et al., 2018) at its SemanticKITTI size."""

import torch
from torch import Tensor, nn

from lidarseg_ros.networks.blocks import (
    HALF_WIDTH,
    EncoderDecoder,
    Standardise,
    Stride,
    build_upsampler,
    run_decoder_stages,
    run_encoder_stages,
)


class Fire(nn.Module):
    """A fire module: a squeeze layer, then concatenated 1x1 and 3x3 expand layers."""

    def __init__(self, squeeze: nn.Module, narrow: nn.Module, wide: nn.Module) -> None:
        super().__init__()
        self.squeeze, self.narrow, self.wide = squeeze, narrow, wide

    def forward(self, x: Tensor) -> Tensor:
        x = self.squeeze(x)
        return torch.cat([self.narrow(x), self.wide(x)], dim=1)


class SqueezeSeg(EncoderDecoder):
    """An encoder and decoder of fire modules, downsampling only the width.

    Maps range images (B, 6, H, W) to logits (B, classes, H, W).
    """

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.standardise = Standardise()
        self.shortcut = self.build_conv(5, 64, 1)
        fire, gate = self._build_fire, self.build_gate
        stages: list[list[nn.Module]] = [
            [fire(64, 16, 128), gate(128), fire(128, 16, 128), gate(128)],
            [fire(128, 32, 256), fire(256, 32, 256)],
            [fire(256, 48, 384), fire(384, 48, 384), fire(384, 64, 512), fire(512, 64, 512)],
        ]
        self.down = nn.ModuleList(
            [
                nn.Sequential(self.build_conv(5, 64, 3, HALF_WIDTH).append(nn.ReLU()), gate(64)),
                *(nn.Sequential(nn.MaxPool2d(3, HALF_WIDTH, 1), *stage) for stage in stages),
            ]
        )
        self.up = nn.ModuleList(
            fire(*widths, upsample=True)
            for widths in [(512, 64, 256), (256, 32, 128), (128, 16, 64), (64, 16, 64)]
        )
        self.head = nn.Conv2d(64, classes, 3, padding=1)

    def build_conv(
        self, inputs: int, outputs: int, kernel: int, stride: Stride = 1
    ) -> nn.Sequential:
        layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2)
        nn.init.kaiming_normal_(layer.weight)  # without batch norm, the default's output vanishes
        return nn.Sequential(layer)

    def build_gate(self, width: int) -> nn.Module:
        return nn.Identity()

    def encode(self, image: Tensor) -> list[Tensor]:
        x = self.standardise(image)
        return [self.shortcut(x), *run_encoder_stages(x, self.down)[1:]]

    def decode(self, features: list[Tensor]) -> Tensor:
        return run_decoder_stages(features, self.up)

    def _build_fire(self, inputs: int, width: int, outputs: int, upsample: bool = False) -> Fire:
        squeeze = self.build_conv(inputs, width, 1).append(nn.ReLU())
        if upsample:
            squeeze.extend([build_upsampler(width, width), nn.ReLU()])
        narrow, wide = (
            self.build_conv(width, outputs // 2, size).append(nn.ReLU()) for size in (1, 3)
        )
        return Fire(squeeze, narrow, wide)
