"""Losses over labelled pixels or points: logits (N, classes) against targets (N,)."""

import torch
from torch import Tensor

from lidarseg_ros.training import targets as encoding

_NOISY_EXPONENT = 0.4  # q of the generalised cross-entropy
_LOVASZ_SAMPLE_SIZE = 12_000  # sorting every pixel would take a quarter of a CPU step
_LOVASZ_GPU_SAMPLE_SIZE = 100_000
_LOVASZ_MAX_SHARE = 0.3  # of a soft label's second class


def get_rows(targets: Tensor) -> Tensor:
    """As `get_target_rows`, in int64."""
    return targets.to(torch.int16).long()


def compute_lovasz_loss(logits: Tensor, classes: Tensor) -> Tensor:
    """A surrogate of 1 - IoU, averaged over the `classes` present (Berman et al., 2018)."""
    present = classes.unique()
    member = (classes == present[:, None]).float()
    errors, order = (member - logits.softmax(1).T[present]).abs().sort(1, descending=True)
    member = member.gather(1, order)
    size = member.sum(1, keepdim=True)
    jaccard = 1 - (size - member.cumsum(1)) / (size + (1 - member).cumsum(1))
    gains = torch.diff(jaccard, dim=1, prepend=torch.zeros_like(size))
    return (errors * gains).sum(1).mean()


def compute_cross_entropy(
    logits: Tensor, targets: Tensor, members: Tensor, weights: Tensor
) -> Tensor:
    """`members` (rows, classes) marks the classes that satisfy each row; `weights` is by row.

    Noisy labels get the generalised cross-entropy (Zhang and Sabuncu, 2018), which bounds what a
    wrong label can cost.
    """
    probabilities, share = logits.softmax(1), _get_second_share(targets)
    second_rows = (targets >> encoding.SECOND_CLASS_SHIFT & encoding.SECOND_CLASS_MASK).long()
    is_noisy = (targets & encoding.NOISY_FLAG) > 0
    loss, total_weight = logits.new_zeros(()), logits.new_zeros(())
    for rows, fraction in ((get_rows(targets), 1 - share), (second_rows, share)):
        matched = (probabilities * members[rows]).sum(1) + 1e-8
        bounded = (1 - matched**_NOISY_EXPONENT) / _NOISY_EXPONENT
        weight = weights[rows] * fraction
        loss = loss + (weight * torch.where(is_noisy, bounded, -matched.log())).sum()
        total_weight = total_weight + weight.sum()
    return loss / total_weight.clamp(min=1e-8)


def compute_segmentation_loss(
    logits: Tensor, targets: Tensor, members: Tensor, weights: Tensor
) -> Tensor:
    """Cross-entropy, plus the Lovász loss on a sample of the exact, confident targets."""
    loss, rows = compute_cross_entropy(logits, targets, members, weights), get_rows(targets)
    is_exact = (rows < logits.shape[1]) & (_get_second_share(targets) < _LOVASZ_MAX_SHARE)
    sample_size = _LOVASZ_GPU_SAMPLE_SIZE if logits.is_cuda else _LOVASZ_SAMPLE_SIZE
    indices = sample_indices(is_exact, sample_size)
    if not len(indices):
        return loss
    return loss + compute_lovasz_loss(logits.index_select(0, indices), rows[indices])


def sample_indices(mask: Tensor, max_count: int) -> Tensor:
    """Return at most `max_count` evenly spaced indices at which `mask` (N,) is True."""
    indices = mask.nonzero()[:, 0]
    return indices[:: len(indices) // max_count + 1]


def _get_second_share(targets: Tensor) -> Tensor:
    return (targets >> encoding.SHARE_SHIFT & encoding.SHARE_MASK) / encoding.SHARE_SCALE
