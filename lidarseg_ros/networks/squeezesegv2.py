"""SqueezeSegV2 (Wu et al., 2019), the baseline of `lidarseg bench`."""

from torch import Tensor, nn

from lidarseg_ros.networks.blocks import Stride, conv_norm, conv_norm_relu
from lidarseg_ros.networks.squeezeseg import SqueezeSeg


class ContextAggregation(nn.Module):
    """Gates (B, width, H, W) by a 7x7 maximum, for robustness to missing returns."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(
            nn.MaxPool2d(7, 1, 3),
            conv_norm_relu(width, width // 16, 1),
            conv_norm(width // 16, width, 1),
            nn.Sigmoid(),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x)


class SqueezeSegV2(SqueezeSeg):
    """SqueezeSeg with batch norm and context aggregation.

    Maps range images (B, 6, H, W) to logits (B, classes, H, W).
    """

    def build_conv(
        self, inputs: int, outputs: int, kernel: int, stride: Stride = 1
    ) -> nn.Sequential:
        return conv_norm(inputs, outputs, kernel, stride)

    def build_gate(self, width: int) -> nn.Module:
        return ContextAggregation(width)
