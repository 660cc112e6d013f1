"""The kernel that decides each point's class, obstacle flag and track."""

from typing import Any, NamedTuple

import numpy as np

from lidarseg_ros.geometry.projection import (
    OWN_PIXEL_DISTANCE,
    compute_squared_distance,
    search_window,
)
from lidarseg_ros.geometry.spherical import f32
from lidarseg_ros.ground.parameters import GROUND
from lidarseg_ros.ground.stage import IS_SOLID
from lidarseg_ros.ground.steps import IS_REFLECTION, IS_STEP
from lidarseg_ros.ground.surface import get_highest_level, measure_heights
from lidarseg_ros.inference.softmax import compute_power_of_two
from lidarseg_ros.model.class_table import NOISE, OTHER, PAVED, SOLID, VEGETATED
from lidarseg_ros.runtime.jit import inner_kernel, kernel
from lidarseg_ros.runtime.prefetch import prefetch_element

BLOCK_SIZE = 512  # points whose temporaries stay in the L1 cache


class DecisionParameters(NamedTuple):
    """The constants of the emit stage. Heights are in metres above the surface."""

    min_flush_height: float = -0.3  # of a point that lies on the surface
    max_flush_height: float = 0.05
    max_paved_clearance: float = 0.2  # above the highest adjacent cell
    max_vegetated_clearance: float = 0.35
    fallback_odds: float = 0.05  # relative to the network's choice, that beat `other-object`
    min_track_height: float = 0.2  # of a point that is no road user
    # Metres from a point to its pixel's, within which it is in that pixel's track.
    max_track_distance: float = 0.5
    max_road_user_distance: float = 1.5


DECISION = DecisionParameters()
# The outcome for each point of a pixel that is within a distance and an interval of heights.
SHORTCUT_DTYPE = np.dtype(
    [
        ("max_squared_distance", np.float32),
        ("min_height", np.float32),
        ("max_height", np.float32),
        ("probability", np.float32),
        ("class_index", np.uint16),
        ("track", np.uint16),
    ]
)


class PixelInputs(NamedTuple):
    """The fields of `ScanData` and `RangeImage` of these names."""

    search_points: np.ndarray
    beam_steps: np.ndarray
    width: int
    obstacle_levels: np.ndarray
    pixel_shapes: np.ndarray
    pixel_tracks: np.ndarray
    tracks: np.ndarray


class ClassInputs(NamedTuple):
    """The fields of `ScanData` of these names, and the classes."""

    logits: np.ndarray
    site_classes: np.ndarray
    site_probabilities: np.ndarray
    is_plausible: bool
    logit_scale: np.float32
    table: np.ndarray  # `ClassTable.rows`
    fallback: int  # the index of `other-object`, which may be beyond the model's classes
    has_ground: bool


class Decisions(NamedTuple):
    """The fields of `Result` of these names, each (N,)."""

    label: np.ndarray
    probability: np.ndarray
    height: np.ndarray
    obstacle: np.ndarray
    moving: np.ndarray
    track_id: np.ndarray


@kernel
def decide_points(
    values: np.ndarray,
    pixels: np.ndarray,
    point_sites: np.ndarray,
    first: int,
    end: int,
    level_from_rays: np.ndarray,
    surface: np.ndarray,
    shortcuts: np.ndarray,
    image: PixelInputs,
    classes: ClassInputs,
    labels: np.ndarray,
    scratch: np.ndarray,
    indices: np.ndarray,
    decisions: Decisions,
) -> None:
    """Fill `decisions` from `first` to `end`, with each class index replaced by its of `labels`.

    `shortcuts` has one for each pixel, and a last one for an invalid point.
    """
    label, probability, _, obstacle, moving, track_id = decisions
    table, tracks = classes.table, image.tracks
    for start in range(first, end, BLOCK_SIZE):
        stop, count = min(start + BLOCK_SIZE, end), 0
        heights, z, block = decisions.height[start:stop], scratch[0], values[4 * start :]
        measure_heights(block, level_from_rays, surface, scratch, indices[1], heights)
        for i in range(len(heights)):  # without branches, since most points take their shortcut
            point = np.uint64(start + i)
            prefetch_element(values, 4 * (stop + i))  # the next block
            shortcut, height = shortcuts[pixels[point]], heights[i]
            track = tracks[shortcut.track]
            label[point], probability[point] = labels[shortcut.class_index], shortcut.probability
            obstacle[point] = table[shortcut.class_index].category == SOLID
            moving[point], track_id[point], indices[0, np.uint64(count)] = track.moving, track.id, i
            x, y, own = block[4 * i], block[4 * i + 1], max(pixels[point], 0)
            is_near = shortcut.max_squared_distance > compute_squared_distance(
                image.search_points, own, x, y, block[4 * i + 2]
            )
            count += not is_near & (height > shortcut.min_height) & (height < shortcut.max_height)
        for i in indices[0, :count]:
            point = np.uint64(start + i)
            if pixels[point] < 0:
                heights[i] = 0
                continue
            pixel, squared_distance = _find_pixel(values, point, np.uint32(pixels[point]), image)
            site = np.uint32(point_sites[point] if len(point_sites) else pixel)
            is_protrusion = image.obstacle_levels[np.uint32(pixels[point])] < z[i]
            clearance = z[i] - get_highest_level(surface, scratch, indices[1], i)
            x, y, shape = block[4 * i], block[4 * i + 1], image.pixel_shapes[pixel]
            may_be_noise = not shape & IS_SOLID and x * x + y * y < f32(
                GROUND.max_noise_distance**2
            )
            chosen, chosen_probability = _reconcile_class(
                classes, site, heights[i], clearance, is_protrusion, may_be_noise
            )
            is_tracked = _is_in_track(table[chosen], heights[i], squared_distance)
            track = tracks[np.uint32(image.pixel_tracks[pixel] * is_tracked)]
            chosen, probability[point] = settle_class(table, chosen, chosen_probability, track)
            category = table[chosen].category
            is_step = category >= PAVED and shape & IS_STEP > 0
            is_solid = category == SOLID and not (shape & IS_REFLECTION and heights[i] < 0)
            label[point], obstacle[point] = labels[chosen], is_step or is_solid
            moving[point], track_id[point] = track.moving, track.id


@inner_kernel
def settle_class(
    table: np.ndarray, chosen: np.uint32, probability: np.float32, track: Any
) -> tuple[np.uint32, np.float32]:
    """A point takes its track's class if that is more probable, but a person stays a person."""
    if (
        track.probability > probability
        and (table[chosen].kind > OTHER or track.moving)
        and (table[track.class_index].is_person or not table[chosen].is_person)
    ):
        return np.uint32(track.class_index), track.probability
    return chosen, probability


@inner_kernel
def _find_pixel(
    values: np.ndarray, point: np.uint64, own: np.uint32, image: PixelInputs
) -> tuple[np.uint32, np.float32]:
    start = 4 * np.int64(np.uint32(point))
    x, y, z = values[start], values[start + 1], values[start + 2]
    squared_distance = f32(compute_squared_distance(image.search_points, own, x, y, z))
    if squared_distance < f32(OWN_PIXEL_DISTANCE**2):
        return own, squared_distance
    return search_window(image.search_points, image.beam_steps, image.width, own, x, y, z)


@inner_kernel
def _is_in_track(own: Any, height: np.float32, squared_distance: np.float32) -> Any:
    if own.kind > OTHER:
        return squared_distance < f32(DECISION.max_road_user_distance**2)
    is_near = squared_distance < f32(DECISION.max_track_distance**2)
    return is_near and own.category != NOISE and height > f32(DECISION.min_track_height)


@inner_kernel
def _reconcile_class(
    classes: ClassInputs,
    site: np.uint32,
    height: np.float32,
    clearance: np.float32,
    is_protrusion: bool,
    may_be_noise: bool,
) -> tuple[np.uint32, np.float32]:
    """Return the site's class and probability, unless the point's geometry contradicts it."""
    chosen, probability = np.uint32(classes.site_classes[site]), classes.site_probabilities[site]
    own, is_flush = classes.table[chosen], height < f32(DECISION.max_flush_height)
    is_mirrored = height < f32(DECISION.min_flush_height)
    lowest = highest = own.category
    if own.category >= PAVED:
        is_grass = own.category == VEGETATED
        limit = DECISION.max_vegetated_clearance if is_grass else DECISION.max_paved_clearance
        if not is_flush and (is_protrusion or clearance > f32(limit)):
            lowest = highest = np.uint8(SOLID)
    elif own.category == NOISE:
        if not may_be_noise:
            lowest, highest = np.uint8(SOLID), np.uint8(VEGETATED if is_flush else SOLID)
    elif is_flush and classes.has_ground and not (own.may_be_flat or is_protrusion or is_mirrored):
        lowest, highest = np.uint8(PAVED), np.uint8(VEGETATED)
    if not classes.is_plausible:
        lowest = highest = np.uint8(SOLID)
    if lowest == own.category:
        return chosen, probability
    return _select_class(classes, site, lowest, highest)


@inner_kernel
def _select_class(
    classes: ClassInputs, site: np.uint32, lowest: np.uint8, highest: np.uint8
) -> tuple[np.uint32, np.float32]:
    """Return the scan's best class in these categories, and its share among them."""
    logits, maximum = classes.logits, f32(-np.inf)
    for c in range(len(logits)):
        maximum = max(maximum, logits[c, site])
    best, best_odds, total = np.uint32(0), f32(0), f32(0)
    for c in range(len(classes.table) - 1):
        if lowest <= classes.table[c].category <= highest:
            odds = f32(DECISION.fallback_odds if c == classes.fallback else 0)
            if c < len(logits):
                odds = max(
                    odds, compute_power_of_two((logits[c, site] - maximum) * classes.logit_scale)
                )
            best, best_odds = np.uint32(c) if odds > best_odds else best, max(odds, best_odds)
            total += odds
    return best, best_odds / total
