"""Projection of points into a range image, and the reverse lookup from points to pixels."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lidarseg_ros.geometry.spherical import MAX_RANGE, Spherical, f32, get_elevation_bin
from lidarseg_ros.runtime.jit import inner_kernel, kernel

_NO_POINT = np.iinfo(np.int64).max  # its low 32 bits read as -1
_EARLY_EXIT_DISTANCE = 0.15  # metres; within it, a point takes its own pixel without a search


class ImageGrid(NamedTuple):
    """The layout of a range image. Columns run clockwise from -x, rows from the top."""

    height: int
    width: int
    rows: np.ndarray  # (ELEVATION_BIN_COUNT,) the row of each elevation bin

    def find_pixels(self, spherical: Spherical) -> np.ndarray:
        """Return each point's flat pixel index; -1 for an invalid point."""
        pixels = np.empty(len(spherical.range), np.int32)
        _compute_pixels(*spherical, self.width, self.rows, pixels)
        return pixels


@dataclass(frozen=True)
class RangeImage:
    """The nearest point in each pixel, in the ray frame. Arrays are flat, in row-major order."""

    grid: ImageGrid
    source: np.ndarray  # (H*W,) index of that point in the scan; -1 where empty
    range: np.ndarray  # (H*W,) 0 where empty
    points: np.ndarray  # (H*W, 4) x y z intensity

    @cached_property
    def search_points(self) -> np.ndarray:
        """(H*W*4,) `points`, flattened, with an infinite x in empty pixels."""
        points = self.points.copy()
        points[:, 0][(self.range == 0).nonzero()[0]] = np.inf
        return points.reshape(-1)

    def find_nearest_pixels(
        self,
        points: np.ndarray,
        pixels: np.ndarray,
        max_distance: float = math.inf,
        slope: float = 0.0,
    ) -> np.ndarray:
        """Return, of the 3x3 pixels around each point's own, the one whose point is nearest in 3D.

        This keeps a wall from taking the label of a pole in front of it. The result is -1
        where none is within `max_distance` metres plus `slope` times the range.
        """
        values, pixel_values = points.reshape(-1), self.search_points
        nearest, is_distant = pixels.copy(), np.empty(len(pixels), np.bool_)
        _mask_distant_points(values, pixel_values, pixels, is_distant)
        indices, width = is_distant.nonzero()[0], self.grid.width
        _search_neighbourhoods(values, pixel_values, indices, width, max_distance, slope, nearest)
        return nearest


def build_range_image(
    points: np.ndarray,
    ranges: np.ndarray,
    pixels: np.ndarray,
    grid: ImageGrid,
    low_priority: np.ndarray | None = None,
) -> RangeImage:
    """Project `points`. Those at the indices `low_priority` only fill otherwise empty pixels."""
    sort_ranges = ranges
    if low_priority is not None and len(low_priority):
        sort_ranges = ranges.copy()
        sort_ranges[low_priority] += MAX_RANGE
    source = find_nearest_point_per_pixel(points, sort_ranges, pixels, grid.height * grid.width)
    image = RangeImage(
        grid, source, np.empty(len(source), np.float32), np.empty((len(source), 4), np.float32)
    )
    _gather_points(points.reshape(-1), ranges, source, image.range, image.points.reshape(-1))
    return image


def find_nearest_point_per_pixel(
    points: np.ndarray, ranges: np.ndarray, pixels: np.ndarray, size: int
) -> np.ndarray:
    """Return the index of each of `size` pixels' nearest point, or -1."""
    keys = np.full(size + 1, _NO_POINT)
    _minimise_keys(points, ranges.view(np.uint32), pixels, keys)
    return keys[1:].astype(np.int32)


@kernel
def _compute_pixels(
    ranges: np.ndarray,
    azimuths: np.ndarray,
    elevations: np.ndarray,
    width: int,
    rows: np.ndarray,
    pixels: np.ndarray,
) -> None:
    columns_per_radian = f32(width / (2 * math.pi))
    for i in range(len(ranges)):  # without the lookup in `rows`, this loop vectorises
        column = min(max((f32(math.pi) - azimuths[i]) * columns_per_radian, f32(0)), f32(width - 1))
        packed = np.int32(column) << 12 | np.int32(get_elevation_bin(elevations[i]))
        pixels[i] = packed if ranges[i] > 0 else -1 << 12
    for i in range(len(ranges)):
        pixel = rows[np.uint32(pixels[i] & 0xFFF)] * width + (pixels[i] >> 12)
        pixels[i] = pixel | pixels[i] >> 31


@kernel
def _minimise_keys(
    points: np.ndarray, range_bits: np.ndarray, pixels: np.ndarray, keys: np.ndarray
) -> None:
    """Positive floats sort as their bits do, so one minimum finds both range and point index."""
    for i in range(len(pixels)):
        slot = np.uint32(pixels[i] + 1)
        key, stored = np.int64(range_bits[i]) << 32 | i, keys[slot]
        keys[slot] = min(key, stored)
        is_tie = np.uint32(stored >> 32) == range_bits[i]
        if is_tie and slot and points[i, 0] < points[np.uint32(stored), 0]:
            keys[slot] = key  # break ties by x, so that the point order does not matter


@kernel
def _gather_points(
    values: np.ndarray,
    ranges: np.ndarray,
    source: np.ndarray,
    pixel_ranges: np.ndarray,
    pixel_values: np.ndarray,
) -> None:
    for pixel in range(len(source)):
        x = y = z = intensity = distance = f32(0)
        if source[pixel] >= 0:
            i = np.int64(np.uint32(source[pixel]))
            x, y, z = values[4 * i], values[4 * i + 1], values[4 * i + 2]
            intensity, distance = values[4 * i + 3], ranges[i]
        pixel_values[4 * pixel], pixel_values[4 * pixel + 1] = x, y
        pixel_values[4 * pixel + 2], pixel_ranges[pixel] = z, distance
        pixel_values[4 * pixel + 3] = intensity if abs(intensity) < f32(np.inf) else f32(0)


@inner_kernel
def compute_squared_distance(values: np.ndarray, row: Any, x: float, y: float, z: float) -> float:
    """`values` is points (N, 4), flattened."""
    start = 4 * np.int64(np.uint32(row))  # never negative, which removes numba's index wraparound
    dx, dy, dz = values[start] - x, values[start + 1] - y, values[start + 2] - z
    return dx * dx + dy * dy + dz * dz


@kernel
def _mask_distant_points(
    values: np.ndarray, pixel_values: np.ndarray, pixels: np.ndarray, is_distant: np.ndarray
) -> None:
    """A separate pass, since a branch on whether a point needs the search is unpredictable."""
    for i in range(len(pixels)):
        x, y, z = values[4 * i], values[4 * i + 1], values[4 * i + 2]
        squared = compute_squared_distance(pixel_values, max(pixels[i], 0), x, y, z)
        is_distant[i] = (pixels[i] >= 0) & (squared >= f32(_EARLY_EXIT_DISTANCE**2))


@kernel
def _search_neighbourhoods(
    values: np.ndarray,
    pixel_values: np.ndarray,
    indices: np.ndarray,
    width: int,
    max_distance: float,
    slope: float,
    pixels: np.ndarray,
) -> None:
    """Replace `pixels` at `indices` by their nearest neighbours."""
    size = len(pixel_values) // 4
    for index in range(len(indices)):
        i = np.int64(np.uint32(indices[index]))
        x, y, z, own = values[4 * i], values[4 * i + 1], values[4 * i + 2], np.int64(pixels[i])
        column = np.uint32(own) % np.uint32(width)
        left, right = -1 if column > 0 else width - 1, 1 if column < width - 1 else 1 - width
        best = np.int64(_NO_POINT)
        for step in range(-1, 2):
            centre = own + step * width
            centre = centre if np.uint64(centre) < np.uint64(size) else own
            for side in range(3):
                neighbour = centre + (side == 0) * left + (side == 2) * right
                squared = compute_squared_distance(pixel_values, neighbour, x, y, z)
                best = min(best, np.int64(f32(squared).view(np.uint32)) << 32 | neighbour)
        limit = f32(max_distance) + f32(slope) * math.sqrt(x * x + y * y + z * z)
        is_near = np.uint32(best >> 32).view(np.float32) < limit * limit
        pixels[i] = best & 0xFFFFFFFF if is_near else -1
