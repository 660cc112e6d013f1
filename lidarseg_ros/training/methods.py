"""The training methods of Camuffo (2021): what each adds to the loss."""

import numpy as np
import torch
from scipy.cluster.vq import kmeans2
from torch import Tensor, nn
from torch.nn import functional

_MARGIN, _MOMENTUM = 0.5, 0.1


def widen_members(members: Tensor, macro: Tensor) -> Tensor:
    """Each target widened to all the classes of its macro classes. `macro`: of each class."""
    return (members @ (macro[:, None] == macro).float() > 0).float()


def _compute_class_means(
    values: Tensor, classes: Tensor, class_count: int
) -> tuple[Tensor, Tensor]:
    counts = torch.bincount(classes, minlength=class_count)
    sums = values.new_zeros(class_count, values.shape[1]).index_add(0, classes, values)
    return sums / counts.clamp(min=1)[:, None], counts > 0


def compute_fairness_loss(logits: Tensor, classes: Tensor, macro: Tensor) -> Tensor:
    """1 less Jain's index of the mean probability of each true class, over the macro classes."""
    probabilities, present = _compute_class_means(
        logits.softmax(1).gather(1, classes[:, None]), classes, len(macro)
    )
    groups = [probabilities[present & (macro == group), 0] for group in macro[present].unique()]
    indices = [p.sum() ** 2 / (len(p) * p.square().sum() + 1e-12) for p in groups]
    return 1 - torch.stack(indices).mean()


class Prototypes(nn.Module):
    """A point must be nearer its class's running mean than any other's, by a margin."""

    means: Tensor
    seen: Tensor

    def __init__(self, class_count: int, width: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(class_count, width))
        self.register_buffer("seen", torch.zeros(class_count, dtype=torch.bool))

    def forward(self, features: Tensor, classes: Tensor) -> Tensor:
        features = functional.normalize(features.float(), dim=1)
        batch, present = _compute_class_means(features.detach(), classes, len(self.means))
        share = torch.where(self.seen, _MOMENTUM, 1.0) * present
        self.means, self.seen = self.means.lerp(batch, share[:, None]), self.seen | present
        distances = torch.cdist(features, self.means)
        others = self.seen & ~functional.one_hot(classes, len(self.means)).bool()
        rival = torch.where(others, distances, torch.inf).amin(1)
        losses = (distances.gather(1, classes[:, None])[:, 0] - rival + _MARGIN).relu()
        return _compute_class_means(losses[:, None], classes, len(self.means))[0][present].mean()


def cluster_classes(confusion: np.ndarray, count: int) -> np.ndarray:
    """Each class's cluster, by spectral clustering of how often they are taken for each other."""
    shares = confusion / np.maximum(confusion.sum(axis=1, keepdims=True), 1)
    affinity = (shares + shares.T) * (1 - np.eye(len(shares))) + 1e-4
    scale = affinity.sum(axis=1) ** -0.5
    vectors = np.linalg.eigh(affinity * np.outer(scale, scale))[1][:, -count:]
    embeddings = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    seeds = [0]
    while len(seeds) < count:  # farthest-point seeding, which is deterministic
        seeds.append(int((embeddings @ embeddings[seeds].T).max(axis=1).argmin()))
    return kmeans2(embeddings, embeddings[seeds], minit="matrix")[1]
