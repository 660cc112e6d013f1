"""Detections: clusters whose fragments have been merged, each with its statistics."""

from typing import Any, NamedTuple

import numpy as np

from lidarseg_ros.model.class_table import CYCLE, PEDESTRIAN, VEHICLE, ClassTable
from lidarseg_ros.objects import clustering
from lidarseg_ros.objects.boxes import (
    complete_interval,
    fit_axes,
    get_box_distance,
    infer_transposition,
    measure_bounds,
    orient_size,
)
from lidarseg_ros.objects.clustering import Clusters
from lidarseg_ros.objects.parameters import TRACKING
from lidarseg_ros.runtime.jit import inner_kernel, kernel

_MAX_FIT_CELLS = 32

# A cluster or a detection, in the level frame; see `boxes` for the conventions.
GROUP_DTYPE = np.dtype(
    [
        ("start", np.int64),  # its cells are [start, stop)
        ("stop", np.int64),
        ("class_index", np.int64),
        ("point_count", np.float64),
        ("weight", np.float64),  # the sum over its cells
        ("centroid", np.complex128),  # by that weight
        ("axis", np.complex128),
        ("bottom", np.float64),  # metres above the ground
        ("top", np.float64),
        ("ground_z", np.float64),
        ("free_count", np.float64),  # of points in an earlier scan's free space
        ("purity", np.float64),  # the mean of `Candidates.purity`
        # Only for merging: its cells' bounds, and the box within which it absorbs fragments.
        ("lower", np.complex128),
        ("upper", np.complex128),
        ("centre", np.complex128),
        ("size", np.complex128),
        ("max_size", np.complex128),
        ("box_axis", np.complex128),
        ("track", np.int64),  # the index of the track that gave the box, or -1
        ("parent_index", np.int64),  # the index of the cluster that absorbed it, or its own
    ],
    align=True,
)


class Detections(NamedTuple):
    """D detections, by descending point count of their largest cluster."""

    groups: np.ndarray  # (D,) of GROUP_DTYPE
    cells: np.ndarray  # the cells of `Clusters`, sorted by detection
    votes: np.ndarray  # (D, classes) the sum of the points' probabilities
    point_detections: np.ndarray  # (K,) for each candidate point; D for none


def detect_objects(clusters: Clusters, table: ClassTable, tracks: np.ndarray) -> Detections:
    """Merge the clusters that share a box: that of a predicted track, or a larger cluster's."""
    fragments, cells = _group_cells(clusters.cells, clusters.cell_clusters, clusters.votes, table)
    sample = np.empty((_MAX_FIT_CELLS, clustering.COLUMN_COUNT), np.float32)
    fit_axes(cells, fragments, sample)
    _merge_fragments(fragments, cells, tracks, table.rows)

    parent_indices = fragments["parent_index"]
    is_root = parent_indices == np.arange(len(parent_indices))
    votes = clusters.votes[is_root]
    numbers = np.append(is_root.cumsum()[parent_indices] - 1, len(votes))
    np.add.at(votes, numbers[:-1][~is_root], clusters.votes[~is_root])
    cell_detections = numbers.take(clusters.cell_clusters)
    groups, cells = _group_cells(clusters.cells, cell_detections, votes, table)
    is_unchanged = fragments["weight"][is_root] > TRACKING.min_unchanged_fraction * groups["weight"]
    groups["axis"] = fragments["axis"][is_root] * is_unchanged
    fit_axes(cells, groups, sample)
    return Detections(groups, cells, votes, cell_detections.take(clusters.point_cells))


def _group_cells(
    cells: np.ndarray, cell_groups: np.ndarray, votes: np.ndarray, table: ClassTable
) -> tuple[np.ndarray, np.ndarray]:
    """Return a group for each row of `votes`, and `cells` sorted by group."""
    groups = np.zeros(len(votes), GROUP_DTYPE)
    groups["class_index"] = table.select_classes(votes)
    order = cell_groups.astype(np.uint16).argsort(kind="stable")  # a radix sort
    cells = cells.take(order, axis=0)
    _sum_cells(cells, cell_groups.take(order), groups)
    return groups, cells


@kernel
def _sum_cells(cells: np.ndarray, cell_groups: np.ndarray, groups: np.ndarray) -> None:
    i = 0
    for index in range(len(groups)):
        group = groups[index]
        group.start, group.bottom, x, y = i, np.inf, 0.0, 0.0
        while i < len(cells) and cell_groups[i] == index:
            x += cells[i, clustering.X] * cells[i, clustering.WEIGHT]
            y += cells[i, clustering.Y] * cells[i, clustering.WEIGHT]
            group.weight += cells[i, clustering.WEIGHT]
            group.bottom = min(group.bottom, cells[i, clustering.BOTTOM])
            group.top = max(group.top, cells[i, clustering.TOP])
            group.point_count += cells[i, clustering.POINT_COUNT]
            group.free_count += cells[i, clustering.FREE_COUNT]
            group.purity += cells[i, clustering.PURITY]
            group.ground_z += cells[i, clustering.GROUND_Z]
            i += 1
        group.stop, group.centroid = i, complex(x / group.weight, y / group.weight)
        group.purity /= group.point_count
        group.ground_z /= group.point_count


@inner_kernel
def _is_in_box(
    group: Any,
    parent: Any,
    tracks: np.ndarray,
    classes: np.ndarray,
    is_upright: bool,
    margin: float,
) -> bool:
    kind = classes[parent.class_index].kind
    distance = get_box_distance(group.centroid, parent.centre, parent.box_axis, parent.size)
    if distance > margin:
        return False
    if distance > -TRACKING.fragment_margin and group.track >= 0 and group.track != parent.track:
        centre = tracks[group.track].centre  # two objects cannot overlap this far
        if get_box_distance(centre, parent.centre, parent.box_axis, parent.size) > 0:
            return False
    return not (is_upright and (kind == PEDESTRIAN or (kind == VEHICLE and distance > -0.2)))


@kernel
def _merge_fragments(
    groups: np.ndarray, cells: np.ndarray, tracks: np.ndarray, classes: np.ndarray
) -> None:
    """Set `parent_index` to the first group whose box and class size a group fits in."""
    for i in range(len(groups)):
        group, prior = groups[i], classes[groups[i].class_index]
        own_cells = cells[group.start : group.stop]
        is_upright = prior.is_person and group.top > TRACKING.min_upright_top
        margin = 0.0 if is_upright else TRACKING.fragment_margin
        group.parent_index, group.track, nearest = i, -1, margin
        for t in range(len(tracks)):
            track = tracks[t]
            distance = get_box_distance(group.centroid, track.centre, track.axis, track.size)
            if distance < nearest and track.hit_count >= TRACKING.min_container_hits:
                group.track, nearest = t, distance

        for j in range(i):
            parent = groups[j]
            if parent.parent_index != j:
                continue
            is_long = (
                min(prior.max_size[0], classes[parent.class_index].max_size[0]) > TRACKING.long_size
            )
            is_inside = _is_in_box(group, parent, tracks, classes, is_upright, margin)
            if not (is_inside or is_long):
                continue
            lower, upper = measure_bounds(own_cells, parent.box_axis)
            before, after = parent.lower - upper, lower - parent.upper
            gap = max(before.real, before.imag, after.real, after.imag)
            if not is_inside and gap > TRACKING.max_gap + TRACKING.gap_slope * abs(group.centroid):
                continue
            lower = complex(min(lower.real, parent.lower.real), min(lower.imag, parent.lower.imag))
            upper = complex(max(upper.real, parent.upper.real), max(upper.imag, parent.upper.imag))
            excess = upper - lower - parent.max_size
            if excess.real < 0 and excess.imag < 0:
                group.parent_index, parent.lower, parent.upper = j, lower, upper
                break

        group.box_axis = tracks[group.track].axis if group.track >= 0 else group.axis
        lower, upper = group.lower, group.upper = measure_bounds(own_cells, group.box_axis)
        extent = upper - lower
        if group.track >= 0:
            track = tracks[group.track]
            prior, is_transposed = classes[track.class_index], track.is_transposed
            group.centre, group.size = track.centre, track.size
        else:
            is_transposed = infer_transposition(extent, lower + upper, prior.min_size[1])
            size = orient_size(prior.min_size, is_transposed)
            group.size = size = complex(max(size.real, extent.real), max(size.imag, extent.imag))
            group.centre = group.box_axis * complex(
                complete_interval(lower.real, upper.real, size.real),
                complete_interval(lower.imag, upper.imag, size.imag),
            )
        size = orient_size(prior.max_size, is_transposed)
        group.max_size = complex(
            max(size.real, extent.real + 0.1), max(size.imag, extent.imag + 0.1)
        )
        if prior.kind == CYCLE and group.track < 0:  # a rider's torso does not show the heading
            group.centre, group.size = group.centroid, prior.min_size[0] * (1 + 1j)
            group.max_size = prior.max_size[0] * (1 + 1j)
