"""Nearest-neighbour search and farthest-point sampling."""

import numpy as np
from scipy.spatial import cKDTree

from lidarseg_ros.runtime.jit import allocating_kernel


def find_nearest_neighbours(
    support: np.ndarray, queries: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return distances and indices (queries, count). With too few points, the nearest repeats."""
    tree = cKDTree(support, balanced_tree=False)
    distance, index = tree.query(queries, [*range(1, count + 1)])
    missing = index == len(support)
    return np.where(missing, distance[:, :1], distance), np.where(missing, index[:, :1], index)


def sample_farthest_in_groups(xyz: np.ndarray, groups: np.ndarray, factor: int) -> np.ndarray:
    """Return the indices of ceil(n / factor) points of each group, starting from its first."""
    order = np.argsort(groups, kind="stable")
    bounds = np.r_[0, np.flatnonzero(np.diff(groups[order])) + 1, len(order)]
    x, y, z = np.ascontiguousarray(xyz[order].T, np.float32)
    return order[_sample_farthest(x, y, z, bounds, factor)]


@allocating_kernel
def _sample_farthest(
    xs: np.ndarray, ys: np.ndarray, zs: np.ndarray, bounds: np.ndarray, factor: int
) -> np.ndarray:
    selected, squared_distances = np.zeros(len(xs), np.bool_), np.full(len(xs), np.inf, np.float32)
    for group in range(len(bounds) - 1):
        part, last = slice(bounds[group], bounds[group + 1]), 0
        x, y, z, squared = xs[part], ys[part], zs[part], squared_distances[part]
        for _ in range(-(-len(squared) // factor)):
            selected[bounds[group] + last], squared[last] = True, -1
            a, b, c = x[last], y[last], z[last]
            for i in range(len(squared)):
                squared[i] = min(squared[i], (x[i] - a) ** 2 + (y[i] - b) ** 2 + (z[i] - c) ** 2)
            last = int(squared.argmax())
    return np.flatnonzero(selected)
