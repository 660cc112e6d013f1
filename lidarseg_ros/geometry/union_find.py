"""The disjoint-set forest of the connected-component kernels."""

from typing import Any

import numpy as np

from lidarseg_ros.runtime.jit import inline_kernel


@inline_kernel
def find_root(parents: np.ndarray, node: Any) -> int:
    """Return the root of `node`, halving its path in `parents`."""
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node
