"""Sparse convolution as an implicit GEMM on a GPU, for 16-bit features.

Channel counts are powers of two from 32 to 128. Triton comes with torch's CUDA builds for Linux.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lidarseg_ros.networks.ops.voxel_pyramid import KernelMap

_FORWARD_ROWS, _GRADIENT_ROWS = 128, 64  # per block
_GRADIENT_PROGRAMS = 40  # per tap


@triton.jit(do_not_specialize=["row_count"])
def _convolve_rows(
    x: tl.tensor,
    weight: tl.tensor,
    indices: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    TAPS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    inputs, outputs = tl.arange(0, INPUTS), tl.arange(0, OUTPUTS)
    total = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for tap in range(TAPS):
        sources = tl.load(indices + tap * row_count + rows, rows < row_count, -1)[:, None]
        values = tl.load(x + sources * INPUTS + inputs[None, :], sources >= 0, 0.0)
        matrix = tl.load(weight + (tap * INPUTS + inputs[:, None]) * OUTPUTS + outputs[None, :])
        total = tl.dot(values, matrix, total)
    targets = out + rows[:, None] * OUTPUTS + outputs[None, :]
    tl.store(targets, total.to(out.dtype.element_ty), rows[:, None] < row_count)


@triton.jit(do_not_specialize=["row_count", "block_count"])
def _accumulate_weight_gradient(
    x: tl.tensor,
    gradient: tl.tensor,
    indices: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    block_count: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    tap, inputs, outputs = tl.program_id(0), tl.arange(0, INPUTS), tl.arange(0, OUTPUTS)
    total = tl.zeros((INPUTS, OUTPUTS), tl.float32)
    for block in range(block_count):
        rows = (tl.program_id(1) * block_count + block) * ROWS + tl.arange(0, ROWS)
        sources = tl.load(indices + tap * row_count + rows, rows < row_count, -1)[:, None]
        values = tl.load(x + sources * INPUTS + inputs[None, :], sources >= 0, 0.0)
        upstream = tl.load(gradient + rows[:, None] * OUTPUTS + outputs[None, :], sources >= 0, 0.0)
        total = tl.dot(tl.trans(values), upstream, total)
    targets = out + (tap * INPUTS + inputs[:, None]) * OUTPUTS + outputs[None, :]
    tl.atomic_add(targets, total, sem="relaxed")


def _launch_convolution(x: Tensor, weight: Tensor, indices: Tensor) -> Tensor:
    """`weight` is (taps, inputs, outputs)."""
    out = x.new_empty(indices.shape[1], weight.shape[2])
    _convolve_rows[triton.cdiv(len(out), _FORWARD_ROWS),](
        *(x, weight.contiguous(), indices, out, len(out), *weight.shape, _FORWARD_ROWS),
        num_warps=8 if weight.shape[2] > 64 else 4,
        num_stages=2,
    )
    return out


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, kernel_map: KernelMap) -> Tensor:
        x = x.contiguous()
        context.save_for_backward(x, weight, *kernel_map)
        return _launch_convolution(x, weight.permute(1, 2, 0), kernel_map.inputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, input_rows, output_rows = context.saved_tensors
        gradient, (outputs, taps, inputs) = gradients[0].contiguous(), weight.shape
        total = weight.new_zeros(taps, inputs, outputs, dtype=torch.float32)
        block_count = triton.cdiv(len(gradient), _GRADIENT_ROWS * _GRADIENT_PROGRAMS)
        _accumulate_weight_gradient[taps, triton.cdiv(len(gradient), _GRADIENT_ROWS * block_count)](
            *(x, gradient, input_rows, total, len(gradient), block_count),
            *(inputs, outputs, _GRADIENT_ROWS),
            num_warps=8 if inputs * outputs > 4096 else 4,
            num_stages=3,
        )
        x_gradient = _launch_convolution(gradient, weight.permute(1, 0, 2), output_rows)
        return x_gradient, total.permute(2, 0, 1).contiguous(), None


class TritonRules:
    """The same convolution as `sparse.Rules`, in one kernel launch instead of three per tap."""

    def __init__(self, kernel_map: KernelMap) -> None:
        self._kernel_map = kernel_map

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        """`x` is (rows, inputs), and `weight` (outputs, taps, inputs)."""
        return _Convolution.apply(x, weight, self._kernel_map)
