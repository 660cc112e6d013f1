"""Class-agnostic segments of the range image, which select the points that are clustered."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lidarseg_ros.geometry.spherical import f32
from lidarseg_ros.geometry.union_find import find_root
from lidarseg_ros.inference.decoding import PointLabels
from lidarseg_ros.objects.class_table import GROUND, IGNORED, OTHER, VEHICLE, ClassTable
from lidarseg_ros.objects.free_space import FreeSpace
from lidarseg_ros.preprocessing.preprocessor import PreprocessedScan
from lidarseg_ros.runtime.jit import kernel

MAX_DISTANCE, MAX_HEIGHT = 75.0, 4.5  # metres from the sensor, and above the ground
_MIN_HEIGHT = 0.2  # metres; lower points need a road user's label
_MAX_RANGE_STEP, _RANGE_STEP_SLOPE = 0.25, 0.015  # within a segment; metres, metres per metre
_MAX_ROW_GAP = 8  # sensors with few beams leave rows empty
_MIN_FREE_PIXELS, _MIN_FREE_FRACTION = 6, 0.3  # of a segment that is selected for its motion
_MIN_ROAD_USER_FRACTION = 0.5  # of a segment that is selected for its labels
_MAX_PERSON_HEIGHT = 2.5  # metres; a "person" below a higher part of its surface is a pole
_PIXEL, _PARENT, _IS_ROAD_USER, _IS_TALL = range(4)  # rows of the union-find nodes


class Candidates(NamedTuple):
    """The points that may belong to an object, and what is known of their pixels."""

    indices: np.ndarray  # (K,) in the scan
    moved_range: np.ndarray  # (H*W,) float32: points nearer than it are in earlier free space
    purity: np.ndarray  # (H*W,) float32: the fraction of road users in the pixel's segment
    elevated_points: np.ndarray  # (E, 4) the points of every second pixel above the ground


def select_candidates(
    scan: PreprocessedScan,
    labels: PointLabels,
    table: ClassTable,
    past: Sequence[FreeSpace],
    receded_pixels: np.ndarray,
    moving_boxes: np.ndarray,
) -> Candidates:
    """Select road users' points, and all points of segments that move or are mostly road users.

    A segment moves if enough of it is in the `past` free space, among `receded_pixels`, or in one
    of `moving_boxes` (B, 3, 4), which map the ray frame to a cube from -1 to 1.
    """
    projected, image, size = scan.projected, scan.projected.image, len(scan.projected.image.range)
    per_point = labels.label, labels.height, table.category_by_id
    nodes, above = np.empty((4, size), np.int32), np.full(image.grid.width, -1, np.int32)
    count = _segment_image(image.range, image.source, *per_point, above, nodes)

    points = image.points.take(nodes[_PIXEL, :count:2], axis=0)  # each stands for the next one too
    is_free = np.zeros(len(points), bool)
    for free_space in past:
        is_free |= free_space.contains_points(points, scan.motion.local_from_rays)
    is_suspect = np.zeros(size, bool)
    is_suspect[receded_pixels] = True
    _mark_boxes(points, nodes[_PIXEL], moving_boxes, is_suspect)
    selected_range, moved_range, purity = np.zeros((3, size), f32)
    _score_segments(
        nodes, is_free, is_suspect, image.range, np.zeros((count, 3), np.int32), selected_range,
        moved_range, purity,
    )  # fmt: skip

    indices = np.empty(len(labels.label), np.int64)
    ranges = projected.spherical.range
    count = _select_points(projected.pixels, ranges, selected_range, *per_point, indices)
    return Candidates(indices[:count], moved_range, purity, points)


@kernel
def _mark_boxes(
    points: np.ndarray, pixels: np.ndarray, boxes: np.ndarray, is_inside: np.ndarray
) -> None:
    """Set `is_inside` at `pixels[2 * i]` if `points[i]` is in one of `boxes`."""
    for box in boxes:
        for i in range(len(points)):
            x, y, z, row = points[i, 0], points[i, 1], points[i, 2], 0
            while (
                row < 3
                and abs(box[row, 0] * x + box[row, 1] * y + box[row, 2] * z + box[row, 3]) < 1
            ):
                row += 1
            if row == 3:
                is_inside[pixels[2 * i]] = True


@kernel
def _segment_image(
    ranges: np.ndarray,
    source: np.ndarray,
    label: np.ndarray,
    height: np.ndarray,
    category_by_id: np.ndarray,
    above: np.ndarray,
    nodes: np.ndarray,
) -> int:
    """Fill a column of `nodes` for each pixel above the ground, and return their count.

    `above` (W,) is scratch space, filled with -1.
    """
    width, count, parents = len(above), 0, nodes[_PARENT]
    for row_start in range(0, len(ranges), width):
        root, left_range, left_column = -1, f32(0), -3
        for column in range(width):
            pixel = np.uint32(row_start + column)
            if source[pixel] < 0:
                continue
            point, distance = np.uint32(source[pixel]), ranges[pixel]
            category = category_by_id[label[point]]
            if category <= GROUND or distance > MAX_DISTANCE or not height[point] > _MIN_HEIGHT:
                above[column] = -1
                continue
            max_step = f32(_MAX_RANGE_STEP) + f32(_RANGE_STEP_SLOPE) * distance
            if column - left_column > 2 or abs(distance - left_range) > max_step:
                root = count
            parents[count], upper = root, np.int64(above[column])
            is_tall = height[point] > _MAX_PERSON_HEIGHT
            if upper >= 0:
                upper_pixel = np.uint32(nodes[_PIXEL, upper])
                is_near = abs(ranges[upper_pixel] - distance) < max_step
                if is_near and pixel - upper_pixel <= _MAX_ROW_GAP * width:
                    is_tall |= nodes[_IS_TALL, upper] != 0
                    if parents[upper] != root:
                        other = find_root(parents, upper)
                        parents[max(root, other)] = min(root, other)
                        root = min(root, other)
            nodes[_PIXEL, count], nodes[_IS_TALL, count] = pixel, is_tall
            nodes[_IS_ROAD_USER, count] = category == VEHICLE or (category > OTHER and not is_tall)
            above[column], left_range, left_column = count, distance, column
            count += 1
    return count


@kernel
def _score_segments(
    nodes: np.ndarray,
    is_free: np.ndarray,
    is_suspect: np.ndarray,
    ranges: np.ndarray,
    counts: np.ndarray,
    selected_range: np.ndarray,
    moved_range: np.ndarray,
    purity: np.ndarray,
) -> None:
    """Fill the last three images. `counts` (nodes, 3) is scratch space, filled with 0."""
    for i in range(len(counts)):  # a parent precedes its child, so one pass finds all roots
        root = nodes[_PARENT, i] = np.uint32(nodes[_PARENT, np.uint32(nodes[_PARENT, i])])
        counts[root, 0] += 1
        counts[root, 1] += nodes[_IS_ROAD_USER, i]
        # Only every second pixel was tested, so each hit stands for two.
        counts[root, 2] += 1 if is_free[i >> 1] else 2 * is_suspect[np.uint32(nodes[_PIXEL, i])]
    for i in range(len(counts)):
        pixel, root = np.uint32(nodes[_PIXEL, i]), np.uint32(nodes[_PARENT, i])
        total, road_user_count, free_count = f32(counts[root, 0]), counts[root, 1], counts[root, 2]
        has_moved = free_count >= _MIN_FREE_PIXELS and free_count >= _MIN_FREE_FRACTION * total
        if has_moved or road_user_count:
            purity[pixel] = f32(road_user_count) / total
            moved_range[pixel] = (ranges[pixel] + f32(_MAX_RANGE_STEP)) * f32(is_free[i >> 1])
            if has_moved or purity[pixel] > _MIN_ROAD_USER_FRACTION:
                selected_range[pixel] = ranges[pixel]


@kernel
def _select_points(
    pixels: np.ndarray,
    ranges: np.ndarray,
    selected_range: np.ndarray,
    label: np.ndarray,
    height: np.ndarray,
    category_by_id: np.ndarray,
    indices: np.ndarray,
) -> int:
    """Fill `indices`, and return their count."""
    count = 0
    for i in range(len(pixels)):
        category, surface = category_by_id[label[i]], selected_range[np.uint32(max(pixels[i], 0))]
        if category > OTHER or (surface > 0 and ranges[i] < surface + f32(_MAX_RANGE_STEP)):
            indices[count] = i
            count += (
                (pixels[i] >= 0)
                & (category != IGNORED)
                & (ranges[i] < MAX_DISTANCE)
                & (height[i] < MAX_HEIGHT)
                & (height[i] > (-1.0 if category > OTHER else _MIN_HEIGHT))
            )
    return count
