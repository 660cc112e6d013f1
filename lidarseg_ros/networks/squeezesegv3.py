"""SqueezeSegV3 (Xu et al., 2020)."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

from lidarseg_ros.networks.blocks import HALF_WIDTH, EncoderDecoder, Standardise, conv_norm_relu
from lidarseg_ros.networks.darknet import BLOCKS, build_decoder_stage, build_leaky_conv

_WIDTHS = (32, 64, 128, 256, 256, 256)


class SpatiallyAdaptive(nn.Module):
    """Spatially adaptive convolution (SAC) of (B, width, H, W), weighted by xyz (B, 3, H, W)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention = nn.Sequential(
            nn.Conv2d(3, 9 * width, 7, padding=3), nn.BatchNorm2d(9 * width), nn.Sigmoid()
        )
        self.mix = nn.Sequential(conv_norm_relu(9 * width, width, 1), conv_norm_relu(width, width))

    def forward(self, x: Tensor, xyz: Tensor) -> Tensor:
        neighbourhoods = functional.unfold(x, 3, padding=1).unflatten(2, x.shape[2:])
        return x + self.mix(self.attention(xyz) * neighbourhoods)


class _Stage(nn.Module):
    def __init__(self, fine: int, coarse: int, blocks: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(SpatiallyAdaptive(fine) for _ in range(blocks))
        self.halve = build_leaky_conv(fine, coarse, 3, HALF_WIDTH) if coarse > fine else None


class SqueezeSegV3(EncoderDecoder):
    """DarkNet's layout with SAC blocks, in 21 or 53 `layers`.

    Maps range images (B, 6, H, W) to logits (B, classes, H, W).
    """

    def __init__(self, layers: int, classes: int) -> None:
        super().__init__()
        levels = list(pairwise(_WIDTHS))
        self.standardise = Standardise()
        self.stem = build_leaky_conv(5, _WIDTHS[0])
        self._stages = [_Stage(*pair, n) for pair, n in zip(levels, BLOCKS[layers], strict=True)]
        self.down = nn.ModuleList(self._stages)
        self.up = nn.ModuleList(build_decoder_stage(c, fine, c > fine) for fine, c in levels[::-1])
        self.head = nn.Conv2d(_WIDTHS[0], classes, 3, padding=1)
        self.auxiliary = nn.ModuleList(nn.Conv2d(fine, classes, 1) for fine, _ in levels[:0:-1])

    def encode(self, image: Tensor) -> list[Tensor]:
        image = self.standardise(image)
        xyz, x, skips = image[:, 1:4], self.stem(image), []
        for stage in self._stages:
            stage_input = x
            for block in stage.blocks:
                x = block(x, xyz)
            if stage.halve is not None:
                x = stage.halve(x)
                xyz = functional.interpolate(xyz, x.shape[2:], mode="bilinear", align_corners=True)
                skips.append(stage_input)
        return [*skips, x]

    def decode(self, features: list[Tensor]) -> Tensor:
        *skips, x = features
        outputs = []
        for up in self.up:
            x = up(x)
            x = x + skips.pop() if x.shape == skips[-1].shape else x
            outputs.append(x)
        if self.training:
            self.auxiliary_logits = [
                head(y) for head, y in zip(self.auxiliary, outputs, strict=False)
            ]
        return x
