"""ViT-S (Dosovitskiy et al., 2021) over a grid of tokens. Its weights have timm's names."""

import math
from collections import OrderedDict
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

TOKEN_WIDTH, _HEADS, _DEPTH = 384, 6, 12


class _Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(TOKEN_WIDTH, 3 * TOKEN_WIDTH)
        self.proj = nn.Linear(TOKEN_WIDTH, TOKEN_WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value)
        return self.proj(attended.transpose(1, 2).flatten(2))


class _Block(nn.Module):
    def __init__(self, frozen_attention: bool) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(TOKEN_WIDTH)
        self.attn = _Attention().requires_grad_(not frozen_attention)
        self.norm2 = nn.LayerNorm(TOKEN_WIDTH)
        hidden_width = 4 * TOKEN_WIDTH
        self.mlp = nn.Sequential(
            OrderedDict(
                fc1=nn.Linear(TOKEN_WIDTH, hidden_width),
                act=nn.GELU(),
                fc2=nn.Linear(hidden_width, TOKEN_WIDTH),
            )
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class VisionTransformer(nn.Module):
    """Maps a token grid (B, 384, rows, columns) to one of the same shape."""

    def __init__(self, rows: int, columns: int, frozen_attention: bool) -> None:
        super().__init__()
        self._grid = rows, columns
        self.cls_token = nn.Parameter(torch.zeros(1, 1, TOKEN_WIDTH))
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, 1 + rows * columns, TOKEN_WIDTH))
        self.blocks = nn.Sequential(*(_Block(frozen_attention) for _ in range(_DEPTH)))
        self.norm = nn.LayerNorm(TOKEN_WIDTH)

    def forward(self, grid: Tensor) -> Tensor:
        tokens = torch.cat([self.cls_token.expand(len(grid), 1, -1), grid.flatten(2).mT], dim=1)
        return self.norm(self.blocks(tokens + self.pos_embed))[:, 1:].mT.reshape(grid.shape)

    def load_timm_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Load timm's tensors, resizing the square grid of position embeddings to this grid."""
        state = {name: weights[name] for name in self.state_dict()}
        class_position, positions = state["pos_embed"][:, :1], state["pos_embed"][:, 1:]
        square = positions.mT.unflatten(2, (math.isqrt(positions.shape[1]), -1))
        positions = functional.interpolate(square, self._grid, mode="bilinear").flatten(2).mT
        self.load_state_dict(state | {"pos_embed": torch.cat([class_position, positions], dim=1)})
