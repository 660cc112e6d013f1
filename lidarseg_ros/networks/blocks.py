"""Base classes and layers that the networks share. Feature maps are (B, C, H, W)."""

from collections.abc import Callable
from itertools import accumulate
from typing import Annotated

from pydantic import Field
from torch import Tensor, nn

from lidarseg_ros.model.point_input import PointInputSpec

HALF_WIDTH = (1, 2)
Stride = int | tuple[int, int]
Activation = Callable[[], nn.Module]
Width = Annotated[int, Field(ge=8, le=512, multiple_of=8)]
Voxel = Annotated[float, Field(ge=0.01, le=2)]


class Network(nn.Module):
    """The base class of networks. `head` is the last layer, with a row of weights per class.

    The image input (B, 6, H, W) has the `INPUT_CHANNELS`, with lengths in metres in the ray frame.
    """

    head: nn.Conv2d | nn.Linear
    reads: PointInputSpec | None = None  # set by networks that label points, not pixels
    exportable = True
    width_step = min_width = 16  # image columns

    def __init__(self) -> None:
        super().__init__()
        # Set by the forward pass in training, from the heads in a module named `auxiliary`.
        self.auxiliary_logits: list[Tensor] = []


class EncoderDecoder(Network):
    """An encoder, a decoder and a head, between which `Recurrent` can insert its units.

    Maps range images (B, 6, H, W) to logits (B, classes, H, W).
    """

    def encode(self, image: Tensor) -> list[Tensor]:
        """Return the skip connections' feature maps, finest first, and then the bottleneck's."""
        raise NotImplementedError

    def decode(self, features: list[Tensor]) -> Tensor:
        raise NotImplementedError

    def forward(self, image: Tensor) -> Tensor:
        return self.head(self.decode(self.encode(image)))


def run_encoder_stages(x: Tensor, stages: nn.ModuleList) -> list[Tensor]:
    """Return `x` and each stage's output."""
    return list(accumulate(stages, lambda features, stage: stage(features), initial=x))


def run_decoder_stages(features: list[Tensor], stages: nn.ModuleList) -> Tensor:
    """Decode from the bottleneck, adding a skip connection after each stage."""
    *skips, x = features
    for stage in stages:
        x = stage(x) + skips.pop()
    return x


class Standardise(nn.BatchNorm2d):
    """Maps (B, 6, H, W) to range, x, y, z and intensity with zero mean and unit variance."""

    def __init__(self) -> None:
        super().__init__(5, affine=False)

    def forward(self, image: Tensor) -> Tensor:
        return super().forward(image[:, :5])


def build_upsampler(inputs: int, outputs: int) -> nn.ConvTranspose2d:
    return nn.ConvTranspose2d(inputs, outputs, (1, 4), HALF_WIDTH, (0, 1))


def conv_norm(inputs: int, outputs: int, kernel: int = 3, stride: Stride = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
    )


def conv_norm_relu(inputs: int, outputs: int, kernel: int = 3, stride: Stride = 1) -> nn.Sequential:
    return conv_norm(inputs, outputs, kernel, stride).append(nn.ReLU(inplace=True))


class Residual(nn.Module):
    """ResNet's basic block: (B, width, H, W) to (B, width, H / stride, W / stride)."""

    def __init__(self, width: int, stride: int = 1, activation: Activation = nn.ReLU) -> None:
        super().__init__()
        self.body = nn.Sequential(
            conv_norm(width, width, 3, stride).append(activation()), conv_norm(width, width)
        )
        self.shortcut = conv_norm(width, width, 1, stride) if stride > 1 else nn.Identity()
        self.activation = activation()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.shortcut(x) + self.body(x))
