"""Layers over lists of points, which the point networks share."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from lidarseg_ros.model.point_input import FEATURES
from lidarseg_ros.networks.blocks import Activation, Network


class PointNetwork(Network):
    """(image, sites) to the logits (sites of age 0, classes).

    Neighbours are found on the CPU as it runs, so it is no ONNX graph.
    """

    exportable = False

    def __init__(self) -> None:
        super().__init__()
        self.standardise = nn.BatchNorm1d(5, affine=False)

    def gather_features(self, sites: Tensor) -> Tensor:
        return self.standardise(sites[:, FEATURES])

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.head.weight.device)


def gather(x: Tensor, indices: Tensor) -> Tensor:
    """`x[indices]`, whose gradient is several times slower."""
    return x.index_select(0, indices.flatten()).unflatten(0, indices.shape)


class Pointwise(nn.Sequential):
    """Linear layers with batch norm, over the last axis."""

    def __init__(self, *widths: int, activation: Activation = nn.ReLU) -> None:
        super().__init__()
        for inputs, outputs in pairwise(widths):
            self.append(nn.Linear(inputs, outputs, bias=False))
            self.append(nn.BatchNorm1d(outputs)).append(activation())

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(0, -2)).unflatten(0, x.shape[:-1])


class ConvolutionRules(Protocol):
    """The connections of a sparse convolution, and the code that applies them."""

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        """`x` is (rows, inputs), and `weight` (outputs, taps, inputs)."""


class Rules:
    """For each tap of a kernel, which outputs read which inputs."""

    def __init__(self, taps: Iterable[np.ndarray], device: torch.device) -> None:
        """`taps`: for each output its input, or -1."""
        self.pairs: list[Tensor] = []
        for inputs in taps:
            self.size, outputs = len(inputs), np.flatnonzero(inputs >= 0)
            self.pairs.append(torch.from_numpy(np.stack([outputs, inputs[outputs]])).to(device))

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return _Convolve.apply(x, weight, self)


class _Convolve(torch.autograd.Function):
    """Autograd alone would keep each tap's inputs, and fill a whole gradient for each."""

    @staticmethod
    def forward(context, x: Tensor, weight: Tensor, rules: Rules) -> Tensor:  # type: ignore[no-untyped-def]
        context.save_for_backward(x, weight)
        context.rules = rules
        total = x.new_zeros(rules.size, len(weight))
        for tap, (outputs, inputs) in zip(weight.unbind(1), rules.pairs, strict=True):
            total.index_add_(0, outputs, x.index_select(0, inputs) @ tap.T)
        return total

    @staticmethod
    def backward(context, gradient: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[no-untyped-def,override]
        x, weight = context.saved_tensors
        x_gradient, tap_gradients = torch.zeros_like(x), []
        for tap, (outputs, inputs) in zip(weight.unbind(1), context.rules.pairs, strict=True):
            output_gradient = gradient.index_select(0, outputs)
            x_gradient.index_add_(0, inputs, output_gradient @ tap)
            tap_gradients.append(output_gradient.T @ x.index_select(0, inputs))
        return x_gradient, torch.stack(tap_gradients, 1), None


class SparseConv(nn.Module):
    """A sparse convolution over (rows, inputs) features, with batch norm and an activation."""

    def __init__(
        self, inputs: int, outputs: int, taps: int, activation: Activation = nn.ReLU
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, taps, inputs) / (3 * taps * inputs) ** 0.5)
        self.after = nn.Sequential(nn.BatchNorm1d(outputs), activation())

    def convolve(self, x: Tensor, rules: ConvolutionRules) -> Tensor:
        device = x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        return rules.convolve(x.to(dtype), self.weight.to(dtype))

    def forward(self, x: Tensor, rules: ConvolutionRules) -> Tensor:
        return self.after(self.convolve(x, rules))


class SparseResidual(nn.Module):
    """ResNet's basic block over (rows, width) features."""

    def __init__(self, width: int, taps: int, activation: Activation = nn.ReLU) -> None:
        super().__init__()
        self.first = SparseConv(width, width, taps, activation)
        self.second, self.activation = SparseConv(width, width, taps, nn.Identity), activation()

    def forward(self, x: Tensor, rules: ConvolutionRules) -> Tensor:
        return self.activation(x + self.second(self.first(x, rules), rules))


class SparseChain(nn.ModuleList):
    """Sparse layers in sequence, on the same rules."""

    def forward(self, x: Tensor, rules: ConvolutionRules) -> Tensor:
        for layer in self:
            x = layer(x, rules)
        return x
