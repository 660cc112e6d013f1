"""The disjoint-set forest of the connected-component kernels."""

from typing import Any

import numpy as np

from lidarseg_ros.runtime.jit import inner_kernel


@inner_kernel
def find_root(parents: np.ndarray, node: Any) -> int:
    """Return the root of `node`, halving its path in `parents`."""
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@inner_kernel
def join_nodes(parents: np.ndarray, root: Any, other: Any) -> int:
    """Join the sets of `root` and of the node `other`. Return their root, the lower index."""
    other_root = find_root(parents, other)
    parents[max(root, other_root)] = min(root, other_root)
    return min(root, other_root)
