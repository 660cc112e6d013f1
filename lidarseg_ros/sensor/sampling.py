"""Subsets of a cloud that do not depend on the order of its points."""

import numpy as np


def sample_by_hash(points: np.ndarray, sample_size: int) -> np.ndarray:
    """Return about `sample_size` of the float32 `points` (N, 4), chosen by a hash of x and y."""
    bits = points.view(np.uint32)
    hashed = (bits[:, 0] + bits[:, 1] * np.uint32(31)) * np.uint32(2654435761) >> 16
    return points.compress(hashed < 65536 * sample_size / max(len(points), 1), axis=0)


def sample_distinct_points(points: np.ndarray, sample_size: int) -> np.ndarray:
    """Like `sample_by_hash`, but sorted by coordinates and without duplicates."""
    sample = sample_by_hash(points, sample_size)
    sample = sample[np.lexsort(sample[:, :3].T)]
    return sample[np.diff(sample[:, :3], axis=0, prepend=np.inf).any(axis=1)]
