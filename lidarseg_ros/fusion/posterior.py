"""The Bayes filter's kernels: the posterior of each site, and the votes that it adds to the map."""

from typing import Any, NamedTuple

import numpy as np

from lidarseg_ros.fusion.voxel_map import (
    CANDIDATE_COUNT,
    add_vote,
    insert_voxel,
    is_present,
    look_up_row,
    prefetch_bucket,
)
from lidarseg_ros.geometry.spherical import f32, load_point
from lidarseg_ros.geometry.voxel_keys import AXIS_BITS, pack_voxel_key
from lidarseg_ros.inference.softmax import BLOCK_SIZE, compute_softmax_block
from lidarseg_ros.model.class_table import OTHER, PAVED
from lidarseg_ros.runtime.jit import inner_kernel, kernel
from lidarseg_ros.runtime.prefetch import prefetch_element


class FusionParameters(NamedTuple):
    """The constants of the fusion stage."""

    voxel_size: float = 0.25  # metres
    voxel_count: int = 1 << 19
    range_offset: float = 3.0  # metres; a vote's weight is 1 / (range + range_offset)
    max_vote_count: float = 20.0  # a voxel's weight is limited to this many of the newest vote
    min_second_probability: float = 0.05  # from which a site's second class gets a vote too
    # The transition prior: the odds that a static surface keeps its matched pixel's class.
    persistence: float = 2.5
    confident_probability: float = 0.8  # above which `_is_compatible` is stricter
    # The assumed drift of the poses, in metres. A voxel expires once that reaches its size.
    drift_per_metre: float = 0.005
    drift_per_second: float = 0.01
    keyframe_count: int = 16  # scans, spread over that time, whose rays clear trails from the map


FUSION = FusionParameters()
_PREFETCH_DISTANCE = 12  # voxels


class SiteVotes(NamedTuple):
    """What each of M sites adds to the map."""

    keys: np.ndarray  # (M,) int64, of its voxel
    rows: np.ndarray  # (M,) uint32, which may hold that voxel
    weights: np.ndarray  # (M,) float32; 0 for an empty site
    classes: np.ndarray  # (2, M) uint16, the two best before fusion
    probabilities: np.ndarray  # (2, M) float32, of those

    @classmethod
    def allocate(cls, count: int) -> "SiteVotes":
        keys, rows, weights = (np.empty(count, dtype) for dtype in (np.int64, np.uint32, f32))
        return cls(keys, rows, weights, np.empty((2, count), np.uint16), np.empty((2, count), f32))


class MapView(NamedTuple):
    """The map, as one scan sees it."""

    cells_from_rays: np.ndarray  # flattened, relative to the cell of `origin_key`
    origin_key: int
    voxel_index: np.ndarray  # of `VoxelHashMap`, like `voxels`
    voxels: np.ndarray
    min_time: int


@kernel
def fuse_sites(
    logits: np.ndarray,
    scale: np.float32,
    first: int,
    end: int,
    values: np.ndarray,
    view: MapView,
    site_pixels: np.ndarray,
    matches: np.ndarray,
    previous_classes: np.ndarray,
    table: np.ndarray,
    odds: np.ndarray,
    totals: np.ndarray,
    ranking: np.ndarray,
    votes: SiteVotes,
    classes: np.ndarray,
    probabilities: np.ndarray,
) -> None:
    """Fill the last three arguments for the sites from `first` to `end`, at the points `values`.

    `previous_classes` are those of the previous scan's pixels, and then -1.
    """
    voxels = view.voxels
    for start in range(first, end, BLOCK_SIZE):
        stop = min(start + BLOCK_SIZE, end)
        keys, rows, weights = (
            votes.keys[start:stop],
            votes.rows[start:stop],
            votes.weights[start:stop],
        )
        _locate_sites(values[4 * start :], view.cells_from_rays, view.origin_key, keys, weights)
        for key in keys:
            prefetch_bucket(view.voxel_index, key)
        compute_softmax_block(logits, start, len(keys), scale, odds, totals, ranking)
        for i in range(len(keys)):
            rows[i] = look_up_row(view.voxel_index, keys[i])
            prefetch_element(voxels, rows[i])
        units, own_classes = votes.probabilities[0][start:stop], votes.classes[0][start:stop]
        for i in range(len(keys)):  # a separate loop, so that it vectorises
            units[i], own_classes[i] = f32(1) / totals[i], ranking[0, i]
        for i in range(len(keys)):
            site, second = np.uint64(start + i), np.uint32(ranking[1, i])
            votes.classes[1, site], votes.probabilities[1, site] = (
                second,
                odds[second, i] * units[i],
            )
            rows[i] *= is_present(voxels[rows[i]], keys[i], view.min_time)
            previous = previous_classes[matches[np.uint32(site_pixels[site])]]
            own, weight = np.uint32(own_classes[i]), weights[i] + f32(1e-9)
            classes[site], probabilities[site] = _compute_posterior(
                odds, i, units[i], own, weight, voxels[rows[i]], previous, table
            )


@inner_kernel
def _find_cell(values: np.ndarray, index: Any, m: np.ndarray) -> tuple[Any, Any, Any, Any]:
    """Return a point's position in cells, and its range."""
    x, y, z = load_point(values, index)
    return (
        m[0] * x + m[1] * y + m[2] * z + m[3],
        m[4] * x + m[5] * y + m[6] * z + m[7],
        m[8] * x + m[9] * y + m[10] * z + m[11],
        np.sqrt(x * x + y * y + z * z),
    )


@inner_kernel
def _locate_sites(
    values: np.ndarray, m: np.ndarray, origin_key: int, keys: np.ndarray, weights: np.ndarray
) -> None:
    for i in range(len(keys)):
        u, v, w, distance = _find_cell(values, i, m)
        weights[i] = f32(distance > 0) / (distance + f32(FUSION.range_offset))
        a, b, c = np.int32(np.floor(u)), np.int32(np.floor(v)), np.int32(np.floor(w))
        keys[i] = origin_key + pack_voxel_key(np.int64(a), np.int64(b), np.int64(c), AXIS_BITS)


@inner_kernel
def _compute_posterior(
    odds: np.ndarray,
    column: int,
    unit: np.float32,
    own: np.uint32,
    weight: np.float32,
    voxel: Any,
    previous: int,
    table: np.ndarray,
) -> tuple[np.uint32, np.float32]:
    """Return the best class and its probability. The scan's own are `unit` times `odds`."""
    votes, labels, own_scale = voxel.votes, voxel.labels, weight * unit
    total, kept = voxel.weight, np.uint32(max(previous, 0))
    best, best_score, kept_score = own, own_scale + votes[0], f32(0)
    if (labels[0] != own) & (total > 0) | (previous >= 0) & (kept != own):
        is_usable = f32(_is_compatible(odds, column, unit, table[own], table[labels[0]], table))
        best_score, kept_score, total = own_scale, own_scale * odds[kept, column], is_usable * total
        for slot in range(CANDIDATE_COUNT):
            label, prior = np.uint32(labels[slot]), is_usable * votes[slot]
            score = own_scale * odds[label, column] + prior
            best, best_score = label if score > best_score else best, max(score, best_score)
            kept_score += prior * f32(label == kept)
    else:  # all agree, as they mostly do
        kept_score = best_score
    is_static = (previous >= 0) & (not table[kept].is_transient) & (not table[best].is_transient)
    bonus = kept_score * f32(FUSION.persistence - 1) * f32(is_static)
    is_kept = is_static & (kept_score + bonus > best_score)
    best_score = kept_score + bonus if is_kept else best_score
    return kept if is_kept else best, min(best_score / (weight + total + bonus), f32(1))


@inner_kernel
def _is_compatible(
    odds: np.ndarray, column: int, unit: np.float32, own: Any, remembered: Any, table: np.ndarray
) -> Any:
    """The map never turns a transient class into ground, nor the reverse.

    So a new object on remembered road is labelled at once, and a moving one leaves no trail. Nor
    does it turn a confident structure into ground or the reverse, except among low plants.
    """
    if remembered.group & own.excluded_groups:
        return False
    if not own.is_transient:
        is_across = (own.category >= PAVED) != (remembered.category >= PAVED)
        are_plants = own.is_plant & remembered.is_plant
        return are_plants | (not is_across) | (unit <= f32(FUSION.confident_probability))
    if own.kind == OTHER:  # only road users count as groups
        return (remembered.id == own.id) | (unit <= f32(FUSION.confident_probability))
    if remembered.group == own.group:
        return True
    group_odds = f32(0)
    for c in range(len(odds)):
        group_odds += odds[c, column] * f32(table[c].group == own.group)
    return group_odds * unit <= f32(FUSION.confident_probability)


@kernel
def add_site_votes(
    votes: SiteVotes,
    values: np.ndarray,
    view: MapView,
    time: int,
    is_reversed: bool,
    last_row: int,
    sites: np.ndarray,
) -> int:
    """Give each voxel the vote of its first site. Return `VoxelHashMap.last_row`."""
    voxels, site_count, last_key, count = view.voxels, len(votes.keys), np.int64(1 << 62), 0
    for step in range(site_count):  # without branches, list the first site of each run of one key
        site = np.uint64(site_count - 1 - step if is_reversed else step)
        sites[np.uint64(count)], is_used = site, votes.weights[site] > 0
        count += is_used & (votes.keys[site] != last_key)
        last_key = votes.keys[site] if is_used else last_key
    for step in range(count):
        site, later = sites[step], sites[min(step + _PREFETCH_DISTANCE, count - 1)]
        prefetch_element(voxels, votes.rows[later])
        prefetch_bucket(view.voxel_index, votes.keys[later] * (votes.rows[later] == 0))
        key, weight, row = votes.keys[site], votes.weights[site], votes.rows[site]
        if is_present(voxels[row], key, time):
            continue
        if not (row and voxels[row].key == key):  # a voxel that was absent, or has been evicted
            row = look_up_row(view.voxel_index, key)
            if is_present(voxels[row], key, view.min_time):
                continue  # an earlier site has created it
            row = insert_voxel(view.voxel_index, voxels, key, view.min_time, last_row)
            last_row = int(row)
        voxel = voxels[row]
        # Replace part of a saturated voxel's votes, so that it can still change.
        is_saturated = voxel.weight > f32(FUSION.max_vote_count) * weight
        retained = f32(1) - weight / voxel.weight if is_saturated else f32(1)
        voxel.weight, voxel.time = retained * voxel.weight + weight, time
        for slot in range(CANDIDATE_COUNT):
            voxel.votes[slot] *= retained
        add_vote(voxel, votes.classes[0, site], weight * votes.probabilities[0, site])
        if votes.probabilities[1, site] > f32(FUSION.min_second_probability):
            add_vote(voxel, votes.classes[1, site], weight * votes.probabilities[1, site])
        u, v, w, _ = _find_cell(values, np.int64(np.uint32(site)), view.cells_from_rays)
        voxel.offset[0], voxel.offset[1] = u - np.floor(u), v - np.floor(v)
        voxel.offset[2] = w - np.floor(w)
    return last_row


@kernel
def expire_voxels(keys: np.ndarray, view: MapView) -> None:
    """Make the voxels `keys` absent."""
    for key in keys:
        voxel = view.voxels[look_up_row(view.voxel_index, key)]
        voxel.time *= voxel.key != key
