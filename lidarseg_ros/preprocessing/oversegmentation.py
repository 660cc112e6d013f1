"""Oversegmentation of a range image into surface patches, and their adjacency graph."""

from typing import NamedTuple

import numpy as np

from lidarseg_ros.geometry.union_find import find_root
from lidarseg_ros.runtime.jit import allocating_kernel
from lidarseg_ros.scan_data import ScanData

GROUP_COUNT = 6  # of classes, whose shares in a segment are among its features
SEGMENT_FEATURE_COUNT = 15 + GROUP_COUNT
ADJACENT_COUNT = 16  # neighbours that a segment attends to, itself first
_STEPS = ((0, 1), (0, 2), (1, 0), (2, 0), (4, 0))  # rows and columns: 16 beams leave gaps
_MAX_GAP, _MAX_GAP_SLOPE = 0.3, 0.04  # metres, and metres per metre
_TOLERANCE = 8.0  # Felzenszwalb's k
_MAX_SIZE = 400  # pixels


class Segments(NamedTuple):
    """S surface patches: the input of Segment-Fusion's network."""

    pixel_segments: np.ndarray  # (H*W,) -1 where empty
    features: np.ndarray  # (S, SEGMENT_FEATURES)
    edges: np.ndarray  # (2, E), each pair once
    adjacent: np.ndarray  # (S, ADJACENT) those with the longest borders, then -1


def oversegment_scan(scan: ScanData, classes: np.ndarray, groups: np.ndarray) -> Segments:
    """`classes` is each pixel's class; `groups` each class's group below `GROUP_COUNT`, or -1."""
    hits = np.flatnonzero(scan.image.range)
    ranges, xyz = scan.image.range[hits], scan.image.points[hits, :3].astype(np.float64)
    xyz[:, 2] = (xyz * scan.ground.up).sum(axis=1) + scan.ground.height
    first, second = _link_pixels(scan, hits)
    step = xyz[first] - xyz[second]
    gap = np.linalg.norm(step, axis=1) + 1e-6
    relative_gap = gap / (_MAX_GAP + _MAX_GAP_SLOPE * ranges[first])
    first, second, step, gap, relative_gap = (
        a[relative_gap < 1] for a in (first, second, step, gap, relative_gap)
    )
    slope = np.zeros(len(hits))  # 0 on the ground, 1 on a wall
    np.maximum.at(slope, first, np.abs(step[:, 2]) / gap)
    hit_classes = classes[hits]
    weights = (
        np.abs(slope[first] - slope[second])
        + 0.5 * relative_gap
        + (hit_classes[first] != hit_classes[second])
    )
    order = np.argsort(weights)
    roots = _merge_felzenszwalb(first[order], second[order], weights[order], len(hits))
    _, segment, sizes = np.unique(roots, return_inverse=True, return_counts=True)

    def average_by_segment(*columns: np.ndarray) -> np.ndarray:
        return np.column_stack([np.bincount(segment, c, len(sizes)) / sizes for c in columns])

    centre = average_by_segment(*xyz.T)
    spread = np.sqrt(average_by_segment(*((xyz - centre[segment]) ** 2).T))
    features = [
        centre / [20, 20, 2],
        np.sin(centre[:, :2] / 2),  # so that touching segments can tell their offset
        np.cos(centre[:, :2] / 2),
        np.tanh(spread),
        np.tanh(centre[:, 2:] * 4),
        np.log(sizes[:, None]) / 4,
        average_by_segment(
            slope,
            slope**2,
            np.log1p(ranges) / 2,
            *(groups[hit_classes] == g for g in range(GROUP_COUNT)),
        ),
    ]
    pixel_segments = np.full(len(classes), -1)
    pixel_segments[hits] = segment
    graph = _build_graph(segment[first], segment[second], len(sizes))
    return Segments(pixel_segments, np.hstack(features).astype(np.float32), *graph)


def _link_pixels(scan: ScanData, hits: np.ndarray) -> np.ndarray:
    """Pair each hit with the first hit to its right and the first below, as indices in `hits`."""
    height, width, _ = scan.image.grid
    hit_indices = np.full((height + 4, width), -1)
    hit_indices.ravel()[hits] = np.arange(len(hits))
    row, column = np.divmod(hits, width)
    targets = np.full((2, len(hits)), -1)
    for down, right in _STEPS:
        neighbours = targets[int(down > 0)]
        neighbours[:] = np.where(
            neighbours < 0, hit_indices[row + down, (column + right) % width], neighbours
        )
    links = np.stack([np.tile(np.arange(len(hits)), 2), targets.ravel()])
    return links[:, links[1] >= 0]


def _build_graph(
    first: np.ndarray, second: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    keys = np.r_[first * count + second, second * count + first][np.tile(first != second, 2)]
    keys, borders = np.unique(keys, return_counts=True)
    own, other = np.divmod(keys[np.lexsort((-borders, keys // max(count, 1)))], max(count, 1))
    rank = 1 + np.arange(len(own)) - np.searchsorted(own, own)
    adjacent, fits = np.full((count, ADJACENT_COUNT), -1), rank < ADJACENT_COUNT
    adjacent[:, 0], adjacent[own[fits], rank[fits]] = np.arange(count), other[fits]
    return np.stack([own, other])[:, own < other], adjacent


@allocating_kernel
def _merge_felzenszwalb(
    first: np.ndarray, second: np.ndarray, sorted_weights: np.ndarray, count: int
) -> np.ndarray:
    """Merge two segments if the edge between them is little heavier than the edges within."""
    parent, size, limit = np.arange(count), np.ones(count), np.full(count, _TOLERANCE)
    for edge, weight in enumerate(sorted_weights):
        a, b = find_root(parent, first[edge]), find_root(parent, second[edge])
        if a != b and weight < min(limit[a], limit[b]) and size[a] + size[b] <= _MAX_SIZE:
            parent[b], size[a] = a, size[a] + size[b]
            limit[a] = min(weight + _TOLERANCE / size[a], 1.0)
    for node in range(count):
        parent[node] = find_root(parent, node)
    return parent
