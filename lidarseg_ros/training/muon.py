"""Muon (Jordan et al., 2024) for convolutions. torch's own takes only two-dimensional weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def orthogonalise_matrix(matrix: Tensor) -> Tensor:
    """Bring all singular values near 1, by the paper's Newton-Schulz iteration."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix) / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.T if tall else x


class Muon(torch.optim.AdamW):
    """Groups marked `orthogonal` take orthogonalised momentum steps, the others AdamW's."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"] if group.get("orthogonal") else ():
                    self._apply_orthogonal_step(weight, group["lr"], group["weight_decay"])
        super().step()
        return loss

    def _apply_orthogonal_step(self, weight: Tensor, rate: float, decay: float) -> None:
        if weight.grad is None:
            return
        state = self.state[weight]
        if not state:
            state.update(momentum=torch.zeros_like(weight), step=torch.zeros(()))
        state["momentum"].lerp_(weight.grad, 0.05)
        update = orthogonalise_matrix(weight.grad.lerp(state["momentum"], 0.95).flatten(1))
        size = 0.2 * max(update.shape) ** 0.5  # that of an AdamW step, so that one rate serves both
        weight.mul_(1 - rate * decay).sub_(update.reshape(weight.shape), alpha=rate * size)
        weight.grad = None  # AdamW then passes it over
