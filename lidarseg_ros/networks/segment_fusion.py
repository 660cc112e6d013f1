"""Segment-Fusion (Thyagharajan et al., 2022): segments of one object get similar embeddings."""

import torch
from torch import Tensor, nn

from lidarseg_ros.networks.blocks import Network
from lidarseg_ros.networks.sparse import gather
from lidarseg_ros.preprocessing.oversegmentation import SEGMENT_FEATURE_COUNT

_WIDTH, _GROUP_WIDTH, _EMBEDDING_WIDTH = 256, 8, 32


class _Block(nn.Module):
    """Attention restricted to adjacent segments."""

    def __init__(self) -> None:
        super().__init__()
        self.project, self.mix = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.norm = nn.GroupNorm(_WIDTH // _GROUP_WIDTH, _WIDTH)

    def forward(self, x: Tensor, adjacent: Tensor) -> Tensor:
        query, key, value = self.project(x).chunk(3, dim=1)
        neighbours = adjacent.clamp(min=0)
        scores = (gather(key, neighbours) * query[:, None]).sum(2) / _WIDTH**0.5
        weights = torch.where(adjacent >= 0, scores, -1e4).softmax(1)
        attended = (gather(value, neighbours) * weights[..., None]).sum(1)
        return x + self.norm(self.mix(attended)).relu()


class SegmentFusion(Network):
    """Maps segment features (S, F) and adjacent indices (S, K), -1 for none, to (S, 32).

    The output is an embedding, so `classes` is unused.
    """

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(SEGMENT_FEATURE_COUNT, _WIDTH), nn.ReLU())
        self.blocks = nn.ModuleList(_Block() for _ in range(2))
        self.head = nn.Linear(_WIDTH, _EMBEDDING_WIDTH)

    def forward(self, features: Tensor, adjacent: Tensor) -> Tensor:
        x = self.stem(features)
        for block in self.blocks:
            x = block(x, adjacent)
        return self.head(x)
