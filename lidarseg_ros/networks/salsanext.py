"""SalsaNext (Cortinhal et al., 2020), without its uncertainty estimate."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from lidarseg_ros.networks.blocks import EncoderDecoder, Standardise


def conv_leaky_norm(inputs: int, outputs: int, kernel: int, dilation: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, 1, dilation * (kernel - 1) // 2, dilation)
    return nn.Sequential(conv, nn.LeakyReLU(), nn.BatchNorm2d(outputs))


def _build_projection(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 1), nn.LeakyReLU())


class Context(nn.Module):
    """The context module: (B, inputs, H, W) to (B, width, H, W), with a dilated residual."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.project = _build_projection(inputs, width)
        self.body = nn.Sequential(*(conv_leaky_norm(width, width, 3, step) for step in (1, 2)))

    def forward(self, x: Tensor) -> Tensor:
        x = self.project(x)
        return x + self.body(x)


class Dilated(nn.Module):
    """Three chained convolutions with concatenated outputs: `inputs` to `width` channels."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.chain = nn.ModuleList(
            conv_leaky_norm(input_width, width, kernel, dilation)
            for input_width, kernel, dilation in [(inputs, 3, 1), (width, 3, 2), (width, 2, 2)]
        )
        self.mix = conv_leaky_norm(3 * width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        outputs = [x]
        for layer in self.chain:
            outputs.append(layer(outputs[-1]))
        return self.mix(torch.cat(outputs[1:], dim=1))


class DilatedResidual(nn.Module):
    """`Dilated` with a 1x1 shortcut: (B, inputs, H, W) to (B, width, H, W)."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.project, self.body = _build_projection(inputs, width), Dilated(inputs, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.project(x) + self.body(x)


def build_salsa_stem(outputs: int) -> nn.Sequential:
    contexts = (Context(inputs, 32) for inputs in (5, 32, 32))
    return nn.Sequential(*contexts, DilatedResidual(32, outputs))


class SalsaNext(EncoderDecoder):
    """A U-Net of dilated blocks, with average pooling and pixel shuffle.

    Maps range images (B, 6, H, W) to logits (B, classes, H, W).
    """

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.standardise = Standardise()
        self.stem = build_salsa_stem(64)
        self.down = nn.ModuleList(
            DilatedResidual(*widths) for widths in [(64, 128), (128, 256), (256, 256), (256, 256)]
        )
        self.up = nn.ModuleList(
            Dilated(coarse // 4 + 2 * width, width)
            for coarse, width in [(256, 128), (128, 128), (128, 64), (64, 32)]
        )
        self.head = nn.Conv2d(32, classes, 1)

    def encode(self, image: Tensor) -> list[Tensor]:
        features = [self.stem(self.standardise(image))]
        for down in self.down:
            features.append(down(functional.avg_pool2d(features[-1], 3, 2, 1)))
        return features

    def decode(self, features: list[Tensor]) -> Tensor:
        *skips, x = features
        for up in self.up:
            x = up(torch.cat([functional.pixel_shuffle(x, 2), skips.pop()], dim=1))
        return x
