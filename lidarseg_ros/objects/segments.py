"""Class-agnostic segments of the range image, which select the pixels that are clustered."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lidarseg_ros.geometry.free_space import FreeSpace
from lidarseg_ros.geometry.projection import MAX_ROW_GAP
from lidarseg_ros.geometry.spherical import f32
from lidarseg_ros.geometry.union_find import join_nodes
from lidarseg_ros.model.class_table import OTHER, SOLID, VEHICLE, ClassTable
from lidarseg_ros.objects.parameters import TRACKING
from lidarseg_ros.runtime.jit import kernel
from lidarseg_ros.scan_data import ScanData

_PIXEL, _PARENT, _IS_ROAD_USER, _UPPER = range(4)  # rows of the union-find nodes


class Candidates(NamedTuple):
    """The K pixels that may belong to an object."""

    pixels: np.ndarray  # (K,)
    is_free: np.ndarray  # (P,) bool: the pixel's point is in earlier free space
    purity: np.ndarray  # (P,) float32: the fraction of road users in the pixel's segment
    spans: np.ndarray  # (P,) float32: the vertical extent of the pixel's segment in its column
    elevated_points: np.ndarray  # (E, 4) `gather_surfaces` of every second pixel above the ground


def gather_surfaces(points: np.ndarray, spans: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Return the `points` of `pixels` with their `spans`, for `FreeSpace.measure_clearances`."""
    surfaces = points.take(pixels, axis=0)
    surfaces[:, 3] = spans.take(pixels)
    return surfaces


def select_candidates(
    scan: ScanData,
    table: ClassTable,
    past: Sequence[FreeSpace],
    receded_counts: np.ndarray,
    moving_boxes: np.ndarray,
) -> Candidates:
    """Select road users' pixels, and all pixels of segments that move or are mostly road users.

    A segment moves if enough of it is in the `past` free space, in `receded_counts` (P,), or in
    one of `moving_boxes` (B, 3, 4), which map the ray frame to a cube from -1 to 1.
    """
    image, size = scan.image, len(scan.image.range)
    per_pixel = image.range, scan.pixel_classes, scan.pixel_heights, table.rows
    nodes, above = np.empty((4, size), np.int32), np.full(image.grid.width, -1, np.int32)
    max_heights, spans = np.empty(size, f32), np.zeros(size, f32)
    count = _segment_image(
        *per_pixel, not table.is_road_user.any(), above, nodes, max_heights, spans
    )

    points = gather_surfaces(image.points, spans, nodes[_PIXEL, :count:2])  # each stands for two
    is_free = np.zeros(len(points), bool)
    for free_space in past:
        is_free |= free_space.measure_clearances(points, scan.motion.local_from_rays)[1] > 0
    motion_counts, hits = receded_counts.copy(), np.flatnonzero(receded_counts > 0)
    hits = hits[image.range.take(hits) == 0]  # between two beams; they count for the lower one
    motion_counts[hits + image.beam_steps[hits // image.grid.width, 1]] = receded_counts[hits]
    _mark_boxes(points, nodes[_PIXEL], moving_boxes, motion_counts)
    is_pixel_free, purity, pixels = (
        np.zeros(size, bool),
        np.zeros(size, f32),
        np.empty(size + 1, np.int64),
    )
    count = _select_pixels(
        nodes, is_free, motion_counts, *per_pixel, np.zeros((count, 3), np.int32), is_pixel_free,
        purity, pixels,
    )  # fmt: skip
    return Candidates(pixels[:count], is_pixel_free, purity, spans, points)


@kernel
def _mark_boxes(
    points: np.ndarray, pixels: np.ndarray, boxes: np.ndarray, counts: np.ndarray
) -> None:
    """Set `counts` at `pixels[2 * i]` to 2 if `points[i]` is in one of `boxes`."""
    for box in boxes:
        for i in range(len(points)):
            x, y, z, row = points[i, 0], points[i, 1], points[i, 2], 0
            while (
                row < 3
                and abs(box[row, 0] * x + box[row, 1] * y + box[row, 2] * z + box[row, 3]) < 1
            ):
                row += 1
            if row == 3:
                counts[pixels[2 * i]] = 2


@kernel
def _segment_image(
    ranges: np.ndarray,
    classes: np.ndarray,
    heights: np.ndarray,
    table: np.ndarray,
    is_geometric: bool,
    above: np.ndarray,
    nodes: np.ndarray,
    max_heights: np.ndarray,
    spans: np.ndarray,
) -> int:
    """Fill a column of `nodes` for each pixel above the ground, and return their count.

    If `is_geometric`, whatever is lower than `max_height` counts as a road user. `spans` must be 0.
    `above` (W,), filled with -1, and `max_heights` are scratch space.
    """
    width, count, parents = len(above), 0, nodes[_PARENT]
    for row_start in range(0, len(ranges), width):
        root, left_range, left_column = -1, f32(0), -3
        for column in range(width):
            pixel = np.uint32(row_start + column)
            distance, own = ranges[pixel], table[classes[pixel]]
            if distance == 0:
                continue
            if (
                own.category != SOLID
                or distance > TRACKING.max_distance
                or not heights[pixel] > TRACKING.min_height
            ):
                above[column] = -1
                continue
            max_step = f32(TRACKING.max_range_step) + f32(TRACKING.range_step_slope) * distance
            if column - left_column > 2 or abs(distance - left_range) > max_step:
                root = count
            parents[count], upper = root, np.int64(above[column])
            top, nodes[_UPPER, count] = heights[pixel], -1
            if upper >= 0:
                upper_pixel = np.uint32(nodes[_PIXEL, upper])
                is_near = abs(ranges[upper_pixel] - distance) < max_step
                if is_near and pixel - upper_pixel <= MAX_ROW_GAP * width:
                    top, nodes[_UPPER, count] = max(top, max_heights[upper]), upper_pixel
                    if parents[upper] != root:
                        root = join_nodes(parents, root, upper)
            nodes[_PIXEL, count], max_heights[count] = pixel, top
            spans[pixel] = top - min(
                heights[pixel], TRACKING.max_clearance if own.kind > OTHER else top
            )
            nodes[_IS_ROAD_USER, count] = (
                own.kind == VEHICLE
                or (own.kind > OTHER and top < TRACKING.max_person_height)
                or (is_geometric and top < TRACKING.max_height)
            )
            above[column], left_range, left_column = count, distance, column
            count += 1
    for i in range(count - 1, -1, -1):  # the lowest pixel of a column has the whole span
        if nodes[_UPPER, i] >= 0:
            spans[np.uint32(nodes[_UPPER, i])] = spans[np.uint32(nodes[_PIXEL, i])]
    return count


@kernel
def _select_pixels(
    nodes: np.ndarray,
    is_free: np.ndarray,
    motion_counts: np.ndarray,
    ranges: np.ndarray,
    classes: np.ndarray,
    heights: np.ndarray,
    table: np.ndarray,
    counts: np.ndarray,
    is_pixel_free: np.ndarray,
    purity: np.ndarray,
    pixels: np.ndarray,
) -> int:
    """Fill the last three arrays, and return the count of `pixels`. `motion_counts` is overwritten.

    `counts` (nodes, 3) is scratch space, filled with 0.
    """
    for i in range(len(counts)):  # a parent precedes its child, so one pass finds all roots
        root = nodes[_PARENT, i] = np.uint32(nodes[_PARENT, np.uint32(nodes[_PARENT, i])])
        counts[root, 0] += 1
        counts[root, 1] += nodes[_IS_ROAD_USER, i]
        counts[root, 2] += 1 if is_free[i >> 1] else motion_counts[np.uint32(nodes[_PIXEL, i])]
    is_selected, count = motion_counts, 0
    for i in range(len(counts)):
        pixel, root = np.uint32(nodes[_PIXEL, i]), np.uint32(nodes[_PARENT, i])
        total, road_user_count, free_count = f32(counts[root, 0]), counts[root, 1], counts[root, 2]
        has_moved = (
            free_count >= TRACKING.min_free_pixels
            and free_count >= TRACKING.min_free_fraction * total
        )
        purity[pixel], is_pixel_free[pixel] = f32(road_user_count) / total, is_free[i >> 1]
        is_selected[pixel] = has_moved or purity[pixel] > TRACKING.min_road_user_fraction
    for i in range(len(ranges)):
        own, height = table[classes[i]], heights[i]
        is_segment = (is_selected[i] > 0) & (own.category == SOLID) & (height > TRACKING.min_height)
        is_road_user = (own.kind > OTHER) & (height > TRACKING.min_road_user_height)
        pixels[np.uint64(count)] = i
        count += (
            (is_segment | is_road_user)
            & (ranges[i] < TRACKING.max_distance)
            & (height < TRACKING.max_height)
        )
    return count
