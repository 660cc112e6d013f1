"""Recurrent units, by their name in a recipe."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

_NORM_MOMENTUM = 0.02


class RecurrentUnit(nn.Module):
    """Maps features (B, width, H, W), the warped state and a confidence to features and a state.

    The state is (B, state_width, H, W), and the confidence (B, 1, H, W) in 0 to 1. Where it is 0
    the features are unchanged, so a scan without history gets the base network's labels.
    """

    state_width: int


def _zero_parameters(layer: nn.Conv2d) -> nn.Conv2d:
    """Initialise `layer` to zero, so that training starts from the base network's output."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class ConvLstm(RecurrentUnit):
    """Shi et al. (2015) without peepholes. Its output is added to the features."""

    def __init__(self, width: int, hidden: int, kernel: int = 3) -> None:
        super().__init__()
        self.state_width = 2 * hidden
        self.gates = nn.Conv2d(width + hidden, 4 * hidden, kernel, padding=kernel // 2)
        self.out = _zero_parameters(nn.Conv2d(hidden, width, 1))

    def forward(self, x: Tensor, state: Tensor, confidence: Tensor) -> tuple[Tensor, Tensor]:
        hidden, cell = (state * confidence).chunk(2, dim=1)
        gates = self.gates(torch.cat([x, hidden], dim=1))
        input_gate, forget_gate, output_gate, candidate = gates.chunk(4, dim=1)
        cell = (forget_gate + 1).sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
        hidden = output_gate.sigmoid() * cell.tanh()
        return x + confidence * self.out(hidden), torch.cat([hidden, cell], dim=1)


class CoupledLstm(RecurrentUnit):
    """A Conv-LSTM whose cell state holds the features themselves.

    Its input gate is one minus its forget gate, and the gates read the cell state. So it starts as
    a running mean, which few labelled sequences could not teach, and is bounded by its inputs.
    """

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.state_width = width
        self.look = nn.Sequential(
            nn.Conv2d(2 * width, hidden, 1),
            nn.ReLU(),
            nn.Conv2d(hidden, hidden, 3, padding=1),
            nn.ReLU(),
        )
        self.forget, self.leave = (_zero_parameters(nn.Conv2d(hidden, width, 1)) for _ in range(2))
        for gate, bias in ((self.forget, 0.7), (self.leave, 2.0)):
            assert gate.bias is not None
            nn.init.constant_(gate.bias, bias)

    def forward(self, x: Tensor, state: Tensor, confidence: Tensor) -> tuple[Tensor, Tensor]:
        difference = (state - x) * confidence
        gate_features = self.look(torch.cat([x, difference], dim=1))
        excess = self.forget(gate_features).sigmoid() * difference  # the new cell state minus x
        return x + self.leave(gate_features).sigmoid() * excess, x + excess


class StackNorm(nn.BatchNorm2d):
    """Scales stacked scans (B, scan_count * C, H, W) by the newest scan's running mean square.

    Training and evaluation apply the same statistics. A slot that no training window was long
    enough to fill has a variance of 0 and untrained weights: its input is ignored.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, width: int, scan_count: int) -> None:
        super().__init__(scan_count * width)
        self._scan_count = scan_count
        self.running_var.zero_()

    def forward(self, stacked: Tensor) -> Tensor:
        if self.training:
            self._update_statistics(stacked.detach().float())
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        gain, offset = scale * (self.running_var > self.eps), self.bias - scale * self.running_mean
        return stacked * gain[:, None, None] + offset[:, None, None]

    def _update_statistics(self, stacked: Tensor) -> None:
        slots = stacked.square().mean(dim=(0, 2, 3)).view(self._scan_count, -1)
        variances = self.running_var.view_as(slots)
        updated = torch.where(variances > 0, variances.lerp(slots[:1], _NORM_MOMENTUM), slots[:1])
        variances.copy_(torch.where(slots > 0, updated, variances))


class Stack(RecurrentUnit):
    """Not recurrent: convolves the last four inputs and the current one into a residual."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.state_width = 4 * width
        self.mix = nn.Sequential(
            StackNorm(width, 5),
            nn.Conv2d(5 * width, hidden, 3, padding=1),
            nn.ReLU(),
            _zero_parameters(nn.Conv2d(hidden, width, 1)),
        )

    def forward(self, x: Tensor, state: Tensor, confidence: Tensor) -> tuple[Tensor, Tensor]:
        stacked = torch.cat([x, state * confidence], dim=1)
        return x + confidence * self.mix(stacked), stacked[:, : self.state_width]


UNITS: dict[str, Callable[[int, int], RecurrentUnit]] = {
    "coupled": CoupledLstm,
    "convlstm": ConvLstm,
    "lstm": partial(ConvLstm, kernel=1),
    "stack": Stack,
}
