"""DBLiDARNet (Dewan and Burgard, 2019)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from lidarseg_ros.networks.blocks import EncoderDecoder, Standardise, conv_norm_relu

_GROWTH_RATE = 16


def _build_dense_layer(inputs: int, separable: bool) -> nn.Sequential:
    layer = nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(inplace=True))
    if separable:
        layer.append(nn.Conv2d(inputs, inputs, 3, padding=1, groups=inputs, bias=False))
        return layer.append(nn.Conv2d(inputs, _GROWTH_RATE, 1))
    return layer.append(nn.Conv2d(inputs, _GROWTH_RATE, 3, padding=1))


class DenseBlock(nn.ModuleList):
    """A DenseNet block: each layer appends 16 channels. `only_new` omits the input channels."""

    def __init__(self, inputs: int, layers: int, only_new: bool, separable: bool = False) -> None:
        super().__init__(
            _build_dense_layer(inputs + n * _GROWTH_RATE, separable) for n in range(layers)
        )
        self._first_output_channel = inputs if only_new else 0

    def forward(self, x: Tensor) -> Tensor:
        for layer in self:
            x = torch.cat([x, layer(x)], dim=1)
        return x[:, self._first_output_channel :]


class DBLiDARNet(EncoderDecoder):
    """An encoder and decoder of dense blocks, depthwise separable in the decoder.

    Maps range images (B, 6, H, W) to logits (B, classes, H, W).
    """

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.standardise = Standardise()
        self.fine = nn.Sequential(
            conv_norm_relu(5, 48), conv_norm_relu(48, 48), DenseBlock(48, 6, only_new=False)
        )
        self.middle = DenseBlock(144, 8, only_new=False)
        self.coarse = nn.Sequential(
            DenseBlock(272, 10, only_new=False), DenseBlock(432, 15, only_new=True)
        )
        self.widen = nn.ModuleList(nn.ConvTranspose2d(n, n, 3, 2, 1, 1) for n in (240, 128))
        self.up = nn.ModuleList(
            DenseBlock(*size, only_new=True, separable=True) for size in [(512, 8), (272, 6)]
        )
        self.head = nn.Conv2d(96, classes, 1)

    def encode(self, image: Tensor) -> list[Tensor]:
        fine = self.fine(self.standardise(image))
        middle = self.middle(functional.max_pool2d(fine, 2))
        return [fine, middle, self.coarse(functional.max_pool2d(middle, 2))]

    def decode(self, features: list[Tensor]) -> Tensor:
        *skips, x = features
        for widen, up in zip(self.widen, self.up, strict=True):
            x = up(torch.cat([widen(x), skips.pop()], dim=1))
        return x
