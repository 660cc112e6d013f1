"""CENet (Cheng et al., 2022)."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from lidarseg_ros.networks.blocks import (
    EncoderDecoder,
    Residual,
    Standardise,
    conv_norm,
    run_encoder_stages,
)

_WIDTH = 128


class CENet(EncoderDecoder):
    """A ResNet-34 encoder whose levels are upsampled bilinearly and concatenated.

    Maps range images (B, 6, H, W) to logits (B, classes, H, W).
    """

    def __init__(
        self, classes: int, activation: Literal["Hardswish", "SiLU", "LeakyReLU"] = "Hardswish"
    ) -> None:
        super().__init__()
        activation_type = getattr(nn, activation)

        def build_convolutions(*widths: tuple[int, int]) -> nn.Sequential:
            return nn.Sequential(*(conv_norm(*pair).append(activation_type()) for pair in widths))

        self.standardise = Standardise()
        self.stem = build_convolutions((5, 64), (64, _WIDTH), (_WIDTH, _WIDTH))
        self.down = nn.ModuleList(
            nn.Sequential(
                *(Residual(_WIDTH, 1 if n else stride, activation_type) for n in range(blocks))
            )
            for blocks, stride in [(3, 1), (4, 2), (6, 2), (3, 2)]
        )
        self.mix = build_convolutions((5 * _WIDTH, 2 * _WIDTH), (2 * _WIDTH, _WIDTH))
        self.head = nn.Conv2d(_WIDTH, classes, 1)
        self.auxiliary = nn.ModuleList(nn.Conv2d(_WIDTH, classes, 1) for _ in range(3))

    def encode(self, image: Tensor) -> list[Tensor]:
        return run_encoder_stages(self.stem(self.standardise(image)), self.down)

    def decode(self, features: list[Tensor]) -> Tensor:
        coarse = [
            functional.interpolate(x, features[0].shape[2:], mode="bilinear", align_corners=True)
            for x in features[2:]
        ]
        if self.training:
            self.auxiliary_logits = [
                head(x) for head, x in zip(self.auxiliary, coarse, strict=True)
            ]
        return self.mix(torch.cat([*features[:2], *coarse], dim=1))
