"""Detection of low obstacles along the rows of the range image.

A row crosses an obstacle in a short raised run, with a height discontinuity at one end or both.
Slopes have no discontinuity; kerbs, speed bumps and traffic islands are too long. Comparing
within a row cancels the calibration errors between beams, and needs only one beam on an obstacle.
Lengths are in metres.
"""

from typing import Any

import numpy as np

from lidarseg_ros.geometry.spherical import f32
from lidarseg_ros.ground.layout import ImageLayout
from lidarseg_ros.ground.parameters import GROUND
from lidarseg_ros.model.class_table import INVALID, PAVED, VEGETATED
from lidarseg_ros.runtime.jit import inner_kernel, kernel

_FLANK_SIZE = 3  # pixels on each side of a run that describe the ground


def find_protrusions(
    levelled: np.ndarray, categories: np.ndarray, layout: ImageLayout
) -> np.ndarray:
    """Return, for each pixel, the z above which its points are an obstacle; mostly infinity.

    `levelled` is as in `stage`.
    """
    size, width = len(categories), layout.width
    limits, visited = np.full(size, np.inf, f32), np.zeros(size + 1, np.int32)
    rows, lengths = np.empty((size // width, width), np.uint32), np.empty(size // width, np.int64)
    edges, rises = np.zeros(rows.shape, np.int32), np.empty((size + 1, 3), np.int64)
    _collect_rows(categories, rows, lengths)
    rises = rises[: _find_rises(levelled[2], categories, rows, lengths, edges, rises)]
    _limit_runs(
        levelled, categories, layout, rows, lengths, edges, rises, visited,
        np.empty(size, np.int32), limits,
    )  # fmt: skip
    return limits


@kernel
def _limit_runs(
    levelled: np.ndarray,
    categories: np.ndarray,
    layout: ImageLayout,
    rows: np.ndarray,
    lengths: np.ndarray,
    edges: np.ndarray,
    rises: np.ndarray,
    visited: np.ndarray,
    stack: np.ndarray,
    limits: np.ndarray,
) -> None:
    """Set `limits` on the runs that start at `rises` and are obstacles."""
    z = levelled[2]
    for n in range(len(rises)):
        row_index, start, step = rises[n, 0], rises[n, 1], rises[n, 2]
        row = rows[row_index][: lengths[row_index]]
        length, top = _trace_run(levelled, row, start, step)
        if not length or limits[row[start]] < np.inf:
            continue
        base, clearance = _measure_flanks(z, categories, row, start, step, length)
        if z[top] - base < clearance:
            continue
        if z[top] - base < GROUND.max_kerb_height and (
            _is_long_edge(levelled, edges, layout, row_index, row[start], step)
            or _is_extended(levelled, categories, layout, top, base, visited, stack)
        ):
            continue
        for offset in range(length):
            limits[_get_pixel(row, start + step * offset)] = base + GROUND.foot_fraction * clearance


@inner_kernel
def _compute_squared_distance(levelled: np.ndarray, first: Any, second: Any) -> float:
    """Return the squared horizontal distance between two pixels' points."""
    dx, dy = levelled[0, first] - levelled[0, second], levelled[1, first] - levelled[1, second]
    return dx * dx + dy * dy


@inner_kernel
def _get_pixel(row: np.ndarray, index: int) -> np.int64:
    """Return `row[index % len(row)]` without a division; `index` is at most one turn outside."""
    return np.int64(row[index - len(row) * (index >= len(row))])


@kernel
def _collect_rows(categories: np.ndarray, rows: np.ndarray, lengths: np.ndarray) -> None:
    """Fill `rows` (H, W) with `lengths` (H,) valid pixels each; adjacent rows fill a row's gaps."""
    height, width = rows.shape
    for index in range(height):
        first, count, own_count = index * width, 0, 0
        own, row = categories[first:], rows[index]
        below = categories[first + width * (index + 1 < height) :]
        above = categories[first - width * (index > 0) :]
        for column in range(width):
            offset = 0 if own[column] != INVALID else width if below[column] != INVALID else -width
            row[np.uint64(count)] = first + column + offset
            count += (own[column] | below[column] | above[column]) != INVALID
            own_count += own[column] != INVALID
        lengths[index] = count if own_count and count > 2 * _FLANK_SIZE + 2 else 0


@kernel
def _find_rises(
    z: np.ndarray,
    categories: np.ndarray,
    rows: np.ndarray,
    lengths: np.ndarray,
    edges: np.ndarray,
    rises: np.ndarray,
) -> int:
    """Fill `rises` with the row, the index in it and the direction of each rise from the ground.

    Return their count. Each rise between two ground pixels, smaller ones too, is also stored in its
    column of `edges` (H, W), as the direction, 1 or -1, times one more than the upper pixel.
    """
    count, width = 0, np.uint32(rows.shape[1])
    for r in range(len(rows)):
        row = rows[r][: lengths[r]]
        for index in range(len(row)):
            pixel, previous = row[index], row[index - 1]
            rise = z[pixel] - z[previous]
            is_near_ground = max(categories[pixel], categories[previous]) >= PAVED
            if is_near_ground & (abs(rise) > f32(GROUND.min_rise / 2)):
                start, step = (index, 1) if rise > 0 else (index - 1, -1)
                if categories[row[start - step]] >= PAVED and abs(rise) < f32(GROUND.max_rise):
                    if categories[row[start]] >= PAVED:
                        edges[r, np.uint32(row[start] % width)] = step * (row[start] + 1)
                    rises[count, 0], rises[count, 1], rises[count, 2] = r, start, step
                    count += abs(rise) > f32(GROUND.min_rise)
    return count


@inner_kernel
def _trace_run(levelled: np.ndarray, row: np.ndarray, start: int, step: int) -> tuple[int, Any]:
    """Return the pixel count and the highest pixel of a raised run; a count of 0 if too long."""
    z, edge = levelled[2], np.int64(row[start])
    low, top = z[row[start - step]], edge
    end_level = low + 0.5 * min(z[edge] - low, 0.15)
    if levelled[3, edge] < GROUND.max_run_distance:
        for length in range(1, len(row) // 2):
            pixel = _get_pixel(row, start + step * length)
            if z[pixel] < end_level:
                return length, top
            if _compute_squared_distance(levelled, pixel, edge) > GROUND.max_run_length**2:
                break
            top = pixel if z[pixel] > z[top] else top
    return 0, top


@inner_kernel
def _measure_flanks(
    z: np.ndarray, categories: np.ndarray, row: np.ndarray, start: int, step: int, length: int
) -> tuple[float, float]:
    """Return the level of the ground beside a run, and the clearance that an obstacle needs."""
    end, excess = start + step * length, 0.0
    for origin, direction in ((start - step, -step), (end, step)):
        for offset in range(_FLANK_SIZE):
            pixel = _get_pixel(row, origin + direction * offset)
            outer = _get_pixel(row, origin + direction * (offset + 1))
            excess += GROUND.roughness_gain * min(abs(z[pixel] - z[outer]), 0.1)
            excess += GROUND.vegetated_clearance * (categories[pixel] == VEGETATED)
    # The first pixel after the run may be on the obstacle's side.
    end_level = min(z[_get_pixel(row, end)], z[_get_pixel(row, end + step)])
    return max(z[row[start - step]], end_level), GROUND.min_clearance + excess / (2 * _FLANK_SIZE)


@inner_kernel
def _is_long_edge(
    levelled: np.ndarray,
    edges: np.ndarray,
    layout: ImageLayout,
    row_index: int,
    pixel: int,
    step: int,
) -> bool:
    """Return whether the rise at `pixel` continues through the adjacent rows for a long distance.

    A kerb does, and so does the seam between the start and the end of a sweep.
    """
    height, width = edges.shape
    drift = min(min(2 * layout.rows_per_beam, 8), width)  # columns from one beam to the next
    end = other_end = np.int64(pixel)
    count = 1
    for direction in (1, -1):
        end, other_end = other_end, end
        row, last_row = row_index + direction, row_index
        while 0 <= row < height and abs(row - last_row) <= layout.search_rows:
            column = np.int64(np.uint32(end) % np.uint32(width))
            for index in range(2 * drift + 1):
                offset = column + (index + 1) // 2 * (1 if index % 2 else -1)  # 0, 1, -1, 2, ...
                other = step * edges[row, offset - width * (offset >= width)] - 1
                if other < 0 or other == end:
                    continue
                run = np.sqrt(_compute_squared_distance(levelled, other, end))
                if (
                    abs(levelled[2, other] - levelled[2, end])
                    < GROUND.max_link_rise + GROUND.max_kerb_slope * run
                ):
                    end, last_row, count = other, row, count + 1
                    break
            row += direction
    length = np.sqrt(_compute_squared_distance(levelled, end, other_end))
    return count >= (3 if layout.rows_per_beam >= 4 else 5) and length > GROUND.min_kerb_length


@inner_kernel
def _is_extended(
    levelled: np.ndarray,
    categories: np.ndarray,
    layout: ImageLayout,
    top: int,
    base: float,
    visited: np.ndarray,
    stack: np.ndarray,
) -> bool:
    """Flood-fill the ground pixels at the level of `top`; return whether they reach far.

    `visited` holds the number of the last call that reached each pixel, then the call count.
    """
    z, width, mark = levelled[2], layout.width, visited[-1] + 1
    min_level = base + 0.75 * (z[top] - base)
    stack[0], visited[top], visited[-1], size = top, mark, mark, 1
    while size:
        size -= 1
        pixel: Any = np.int64(stack[size])
        if _compute_squared_distance(levelled, pixel, top) > GROUND.min_kerb_length**2:
            return True
        row, column = pixel // width, pixel % width
        for offset in range(-2, 3):
            first = max(row - layout.search_rows, 0) * width + (column + offset) % width
            for other in range(first, min((row + layout.search_rows + 1) * width, len(z)), width):
                if (
                    z[other] > min_level
                    and visited[other] != mark
                    and categories[other] >= PAVED
                    and abs(z[other] - z[pixel]) < GROUND.max_link_rise
                    and _compute_squared_distance(levelled, pixel, other)
                    < GROUND.max_link_distance**2
                ):
                    visited[other], stack[size] = mark, other
                    size += 1
    return False
