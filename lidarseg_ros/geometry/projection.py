"""Projection of points into a range image, and the reverse lookup from points to pixels."""

import math
from typing import Any, NamedTuple

import numpy as np

from lidarseg_ros.geometry.spherical import compute_spherical, f32, get_elevation_bin, load_point
from lidarseg_ros.geometry.transforms import apply_matrix, flatten_matrix
from lidarseg_ros.runtime.jit import inner_kernel, kernel
from lidarseg_ros.runtime.prefetch import prefetch_element

EMPTY_KEY = np.iinfo(np.int64).max  # of a z-buffer; its low 32 bits read as -1
BIN_BITS = 12  # a packed direction is a column, then an elevation bin in these bits
OWN_PIXEL_DISTANCE = 0.15  # metres; within it, a point takes its own pixel without a search
MAX_ROW_GAP = 8  # from a row to that of the next beam
_PREFETCH_DISTANCE = 32  # pixels


class ImageGrid(NamedTuple):
    """The layout of a range image. Columns run clockwise from -x, rows from the top."""

    height: int
    width: int
    rows: np.ndarray  # (ELEVATION_BIN_COUNT,) int32, the row of each elevation bin

    def project_points(
        self, points: np.ndarray, matrix: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return `points` (N, 4) after the 4x4 `matrix`, their ranges, and their flat pixels.

        An invalid point has the range 0 and the pixel -1.
        """
        moved, ranges = np.empty((len(points), 4), f32), np.empty(len(points), f32)
        pixels, entries = np.empty(len(points), np.int32), flatten_matrix(matrix)
        _project_points(
            points.ravel(), entries, self.width, self.rows, moved.ravel(), ranges, pixels
        )
        return moved, ranges, pixels


class RangeImage(NamedTuple):
    """The nearest point in each of P pixels, in the ray frame. Arrays are in row-major order."""

    grid: ImageGrid
    source: np.ndarray  # (P,) int32 index of that point in the scan; -1 where empty
    range: np.ndarray  # (P,) 0 where empty
    points: np.ndarray  # (P, 4) x y z intensity; zeros where empty
    search_points: np.ndarray  # (4 * P,) `points`, with an infinite x where empty
    beam_steps: np.ndarray  # (H, 2) int32 pixels to the used row above and below; 0 for none

    def find_nearest_pixels(
        self, points: np.ndarray, pixels: np.ndarray, tolerance: tuple[float, float] | None = None
    ) -> np.ndarray:
        """Return `search_window` of each of `points` (N, 4), around its own of `pixels`.

        `tolerance` is metres, and metres for each metre of range. Within it a point keeps its own
        pixel, and beyond it the result is -1.
        """
        nearest, indices = pixels.copy(), np.empty(len(pixels) + 1, np.uint32)
        limits = (*tolerance, True) if tolerance else (OWN_PIXEL_DISTANCE, 0.0, False)
        window = self.search_points, self.beam_steps, self.grid.width
        _find_nearest_pixels(points.ravel(), *window, *limits, indices, nearest)
        return nearest


def build_range_image(
    points: np.ndarray, ranges: np.ndarray, pixels: np.ndarray, grid: ImageGrid
) -> RangeImage:
    """Z-buffer `points` (N, 4), whose `pixels` are -1 if they are invalid."""
    keys, indices = create_z_buffers(grid), np.arange(len(pixels), dtype=np.uint32)
    insert_points(points.ravel(), indices, ranges, pixels, keys[0])
    return read_z_buffers(points, keys, grid)


def create_z_buffers(grid: ImageGrid) -> np.ndarray:
    """Return one z-buffer for each of two threads. Slot 0 takes the invalid points."""
    return np.full((2, grid.height * grid.width + 1), EMPTY_KEY)


def read_z_buffers(points: np.ndarray, keys: np.ndarray, grid: ImageGrid) -> RangeImage:
    """Merge the z-buffers `keys` of `points` (N, 4)."""
    size = grid.height * grid.width
    source, ranges = np.empty(size, np.int32), np.empty(size, f32)
    values, steps = np.empty((2, 4 * size), f32), np.zeros((grid.height, 2), np.int32)
    _gather_points(points.ravel(), keys[0], keys[1], source, ranges, values[0], values[1], steps)
    return RangeImage(grid, source, ranges, values[0].reshape(-1, 4), values[1], steps)


@inner_kernel
def pack_directions(values: np.ndarray, width: int, ranges: np.ndarray, packed: np.ndarray) -> None:
    """Fill `ranges` and `packed` for the flattened points `values`; 0 and -1 if invalid."""
    columns_per_radian = f32(width / (2 * math.pi))
    for i in range(len(ranges)):  # without a table lookup, this loop vectorises
        distance, azimuth, elevation = compute_spherical(*load_point(values, i))
        column = min(max((f32(math.pi) - azimuth) * columns_per_radian, f32(0)), f32(width - 1))
        direction = np.int32(column) << BIN_BITS | np.int32(get_elevation_bin(elevation))
        ranges[i], packed[i] = distance, direction if distance > 0 else -1 << BIN_BITS


@inner_kernel
def unpack_pixel(direction: np.int32, width: int, rows: np.ndarray) -> np.int32:
    pixel = rows[np.uint32(direction & (1 << BIN_BITS) - 1)] * width + (direction >> BIN_BITS)
    return np.int32(pixel | direction >> 31)


@inner_kernel
def merge_key(values: np.ndarray, keys: np.ndarray, slot: np.uint32, key: np.int64) -> None:
    """Keep the nearer point. Ties go by x, then by index, so the call order has no effect."""
    stored = keys[slot]
    keys[slot] = min(key, stored)
    if stored >> 32 == key >> 32 and slot and key != EMPTY_KEY:
        x, stored_x = values[4 * np.uint32(key)], values[4 * np.uint32(stored)]
        is_first = x < stored_x or (x == stored_x and key < stored)
        keys[slot] = key if is_first else stored


@inner_kernel
def pack_key(distance: np.float32, index: Any) -> np.int64:
    """Positive floats sort as their bits do, so one minimum finds both range and point index."""
    return np.int64(f32(distance).view(np.uint32)) << 32 | np.int64(index)


@inner_kernel
def compute_squared_distance(values: np.ndarray, row: Any, x: Any, y: Any, z: Any) -> Any:
    """`values` is points (N, 4), flattened."""
    start = 4 * np.int64(np.uint32(row))  # never negative, which removes numba's index wraparound
    dx, dy, dz = values[start] - x, values[start + 1] - y, values[start + 2] - z
    return dx * dx + dy * dy + dz * dz


@inner_kernel
def search_window(
    search_points: np.ndarray, beam_steps: np.ndarray, width: int, own: Any, x: Any, y: Any, z: Any
) -> tuple[np.uint32, np.float32]:
    """Return the nearest in 3D of 3 columns by 3 beams around `own`, and its squared distance.

    This keeps a wall from taking the label of a pole in front of it.
    """
    row = np.uint32(own) // np.uint32(width)
    column = np.int64(own) - np.int64(row) * width
    left, right = -1 if column > 0 else width - 1, 1 if column < width - 1 else 1 - width
    best = np.int64(EMPTY_KEY)
    for step in range(3):
        centre = np.int64(own) + (beam_steps[row, step & 1] if step else 0)
        for side in range(3):
            pixel = centre + (side == 0) * left + (side == 2) * right
            squared = compute_squared_distance(search_points, pixel, x, y, z)
            best = min(best, pack_key(f32(squared), pixel))
    return np.uint32(best), np.uint32(best >> 32).view(np.float32)


@kernel
def insert_points(
    values: np.ndarray,
    indices: np.ndarray,
    ranges: np.ndarray,
    pixels: np.ndarray,
    keys: np.ndarray,
) -> None:
    """Add the points at `indices`, which `ranges` and `pixels` describe, to the z-buffer `keys`."""
    for i in range(len(indices)):
        merge_key(values, keys, np.uint32(pixels[i] + 1), pack_key(ranges[i], indices[i]))


@kernel
def _project_points(
    values: np.ndarray,
    entries: np.ndarray,
    width: int,
    rows: np.ndarray,
    moved: np.ndarray,
    ranges: np.ndarray,
    pixels: np.ndarray,
) -> None:
    apply_matrix(values, entries, True, moved)
    pack_directions(moved, width, ranges, pixels)
    for i in range(len(pixels)):
        pixels[i] = unpack_pixel(pixels[i], width, rows)


@kernel
def _gather_points(
    values: np.ndarray,
    keys: np.ndarray,
    other_keys: np.ndarray,
    source: np.ndarray,
    ranges: np.ndarray,
    pixel_values: np.ndarray,
    search_values: np.ndarray,
    beam_steps: np.ndarray,
) -> None:
    width, last_row = len(source) // len(beam_steps), -MAX_ROW_GAP - 1
    for row in range(len(beam_steps)):
        is_used = False
        for pixel in range(row * width, (row + 1) * width):
            slot, start = np.uint32(pixel + 1), 4 * np.int64(np.uint32(pixel))
            prefetch_slot = np.uint32(min(pixel + _PREFETCH_DISTANCE, len(source)))
            prefetch_element(
                values, 4 * np.int64(np.uint32(min(keys[prefetch_slot], other_keys[prefetch_slot])))
            )
            merge_key(values, keys, slot, other_keys[slot])
            x = y = z = intensity = distance = f32(0)
            if keys[slot] != EMPTY_KEY:
                i, is_used = 4 * np.int64(np.uint32(keys[slot])), True
                x, y, z, intensity = values[i], values[i + 1], values[i + 2], values[i + 3]
                distance = np.uint32(keys[slot] >> 32).view(np.float32)
            source[np.uint32(pixel)], ranges[np.uint32(pixel)] = np.int32(keys[slot]), distance
            pixel_values[start], search_values[start] = x, x if distance else f32(np.inf)
            pixel_values[start + 1] = search_values[start + 1] = y
            pixel_values[start + 2] = search_values[start + 2] = z
            pixel_values[start + 3] = intensity if abs(intensity) < f32(np.inf) else f32(0)
        if row - last_row <= MAX_ROW_GAP:
            beam_steps[row, 0] = (last_row - row) * width
        if is_used:
            for above in range(max(last_row, row - MAX_ROW_GAP, 0), row):
                beam_steps[above, 1] = (row - above) * width
            last_row = row


@kernel
def _find_nearest_pixels(
    values: np.ndarray,
    search_points: np.ndarray,
    beam_steps: np.ndarray,
    width: int,
    max_distance: float,
    slope: float,
    is_limited: bool,
    indices: np.ndarray,
    pixels: np.ndarray,
) -> None:
    count = 0
    for i in range(len(pixels)):  # a separate pass, since a branch on this is unpredictable
        x, y, z = values[4 * i], values[4 * i + 1], values[4 * i + 2]
        squared = compute_squared_distance(search_points, max(pixels[i], 0), x, y, z)
        indices[np.uint64(count)] = i
        limit = f32(max_distance) + f32(slope) * np.sqrt(x * x + y * y + z * z)
        count += (pixels[i] >= 0) & (squared >= limit * limit)
    for index in indices[:count]:
        start = 4 * np.int64(index)
        x, y, z = values[start], values[start + 1], values[start + 2]
        pixel, squared = search_window(search_points, beam_steps, width, pixels[index], x, y, z)
        limit = f32(max_distance) + f32(slope) * np.sqrt(x * x + y * y + z * z)
        pixels[index] = (
            np.int32(pixel) if squared < limit * limit or not is_limited else np.int32(-1)
        )
