"""A sparse, evenly spread sample of a range image's planar surfaces, with their normals."""

from typing import Any, NamedTuple

import numpy as np

from lidarseg_ros.geometry.spherical import f32
from lidarseg_ros.odometry.observability import find_unconstrained_directions
from lidarseg_ros.runtime.jit import inner_kernel, kernel
from lidarseg_ros.scan_data import ScanData

MIN_ELEVATED_HEIGHT = 0.5  # metres above the ground plane
_MAX_SAMPLE_COUNT = 1000
_VOXEL_FRACTION, _VOXEL_LIMITS = 0.05, (0.1, 0.6)  # of the median range: rooms need finer voxels
_GROUND_VOXEL_FACTOR = 3.0
_HASH_SIZE = 1 << 16
_MAX_ATTEMPTS = 3  # pixels of one voxel that are tested for planarity
_MAX_PIXEL_GAP = 7  # empty pixels between two beams of a sparse sensor
_MAX_GROUND_SLOPE = 0.03  # relative to the ground plane
_MAX_CHORD_DISTANCE = 0.05  # metres from a point to the line through its two neighbours
_Vector = tuple[Any, Any, Any]  # float32


class SurfaceSamples(NamedTuple):
    """M points on locally planar surfaces, in the ray frame."""

    points: np.ndarray  # (M, 4) float32
    normals: np.ndarray  # (M, 3) float32 unit vectors
    voxel_size: float  # metres between samples; it follows the size of the scene
    unconstrained: np.ndarray  # (K, 3) directions along which they do not fix the position

    def select_subset(self, max_count: int) -> "SurfaceSamples":
        rows = _spread_indices(len(self.points), max_count)
        return self._replace(points=self.points.take(rows, 0), normals=self.normals.take(rows, 0))


def sample_surfaces(scan: ScanData) -> SurfaceSamples:
    """Take at most one point per voxel, so that a vehicle close by cannot outvote the scene."""
    image = scan.image
    ranges = image.range[::37]
    ranges = np.sort(ranges[ranges > 0])
    median_range = float(ranges[len(ranges) // 2]) if len(ranges) else 0.0
    voxel_size = min(max(_VOXEL_FRACTION * median_range, _VOXEL_LIMITS[0]), _VOXEL_LIMITS[1])
    ground = np.array(scan.ground, np.float32)
    attempts = np.zeros(_HASH_SIZE, np.uint8)
    pixels, normals = np.empty(len(image.range), np.int32), np.empty((len(image.range), 3), f32)
    count = _sample_pixels(
        image.points, image.range, image.grid.width, voxel_size, ground, attempts, pixels, normals
    )
    rows = _spread_indices(count, _MAX_SAMPLE_COUNT)
    points, normals = image.points.take(pixels.take(rows), 0), normals.take(rows, 0)
    unconstrained = find_unconstrained_directions(points, normals)
    return SurfaceSamples(points, normals, voxel_size, unconstrained)


def _spread_indices(count: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced indices below `count`."""
    return np.arange(count) if count <= max_count else np.arange(max_count) * count // max_count


def find_elevated_pixels(scan: ScanData, stride: int = 1) -> np.ndarray:
    """Return the indices of those of every `stride`-th pixel whose points are above the ground."""
    points, (slope_x, slope_y, depth) = scan.image.points[::stride], map(f32, scan.ground)
    heights = points[:, 2] - slope_x * points[:, 0] - slope_y * points[:, 1] + depth
    return stride * np.flatnonzero(
        (heights > MIN_ELEVATED_HEIGHT) & (scan.image.range[::stride] > 0)
    )


@inner_kernel
def _compute_height(points: np.ndarray, pixel: int, ground: np.ndarray) -> np.float32:
    """Return the height above the `ground` plane, along z."""
    return (
        points[pixel, 2] - ground[0] * points[pixel, 0] - ground[1] * points[pixel, 1] + ground[2]
    )


@inner_kernel
def _find_vertical_neighbour(ranges: np.ndarray, pixel: int, offset: int) -> int:
    """Return the first filled pixel from `pixel` in steps of `offset`, plus or minus the width."""
    for _ in range(_MAX_PIXEL_GAP + 1):
        pixel += offset
        if pixel < 0 or pixel >= len(ranges):
            break
        if ranges[pixel] > 0:
            return pixel
    return -1


@inner_kernel
def _compute_tangent(points: np.ndarray, centre: int, first: int, second: int) -> _Vector:
    """Return the unit vector from pixel `first` to `second`; zero unless `centre` lies between."""
    x, y, z = points[first, 0], points[first, 1], points[first, 2]
    a, b, c = points[second, 0] - x, points[second, 1] - y, points[second, 2] - z
    u, v, w = points[centre, 0] - x, points[centre, 1] - y, points[centre, 2] - z
    length = np.sqrt(a * a + b * b + c * c)
    along = (a * u + b * v + c * w) / length
    # A chord across a depth discontinuity passes close to the centre too, but at one of its ends.
    is_valid = (
        (min(first, second) >= 0)
        & (u * u + v * v + w * w - along * along < f32(_MAX_CHORD_DISTANCE**2))
        & (abs(along / length - f32(0.5)) < f32(0.35))
    )
    return (a / length, b / length, c / length) if is_valid else (f32(0), f32(0), f32(0))


@inner_kernel
def _find_horizontal_neighbour(
    ranges: np.ndarray, row_start: int, column: int, width: int, direction: int
) -> int:
    for _ in range(3):
        column += width * ((column < 0) - (column >= width))
        if ranges[row_start + column] > 0:
            return row_start + column
        column += direction
    return -1


@inner_kernel
def _compute_upright_tangent(points: np.ndarray, centre: int, other: int) -> _Vector:
    """Return the unit vector from pixel `centre` to `other`; zero unless it is nearly vertical."""
    a, b = points[other, 0] - points[centre, 0], points[other, 1] - points[centre, 1]
    c = points[other, 2] - points[centre, 2]
    length = np.sqrt(a * a + b * b + c * c)
    is_valid = (other >= 0) & (abs(c) > f32(0.9) * length)
    return (a / length, b / length, c / length) if is_valid else (f32(0), f32(0), f32(0))


@inner_kernel
def _is_level(points: np.ndarray, centre: int, other: int, ground: np.ndarray) -> bool:
    """Whether the line from pixel `centre` to `other` is parallel to the `ground` plane."""
    a, b = points[other, 0] - points[centre, 0], points[other, 1] - points[centre, 1]
    rise = points[other, 2] - points[centre, 2] - ground[0] * a - ground[1] * b
    return (other >= 0) & (rise * rise < f32(_MAX_GROUND_SLOPE**2) * (a * a + b * b))


@inner_kernel
def _estimate_normal(
    points: np.ndarray,
    ranges: np.ndarray,
    width: int,
    pixel: int,
    column: int,
    radius: float,
    ground: np.ndarray,
) -> _Vector:
    """Return the cross product of two tangents, from neighbours up to `radius` metres away."""
    angle = radius / ranges[pixel]
    columns = min(max(int(angle * width / 6.28), 1), width // 32 + 1)
    rows = min(int(angle * 60), 4)  # skipped; rows are about half a degree apart
    while True:
        left = _find_horizontal_neighbour(ranges, pixel - column, column - columns, width, -1)
        right = _find_horizontal_neighbour(ranges, pixel - column, column + columns, width, 1)
        a, b, c = _compute_tangent(points, pixel, left, right)
        if a or b or c or columns == 1:
            break
        columns = (columns + 2) // 3  # a narrow surface
    above = _find_vertical_neighbour(ranges, pixel - rows * width, -width)
    below = _find_vertical_neighbour(ranges, pixel + rows * width, width)
    if not (a or b or c):  # without rings, a row's points on the ground are not collinear
        is_ground = points[pixel, 2] < -0.5 * ground[2]
        for other in (above, below):
            is_ground &= _is_level(points, pixel, other, ground)
        return (-ground[0], -ground[1], f32(1)) if is_ground else (a, b, c)
    u, v, w = _compute_tangent(points, pixel, above, below)
    for other in (above, below):  # a sparse sensor has only two beams on a low or distant surface
        if not (u or v or w):
            u, v, w = _compute_upright_tangent(points, pixel, other)
    return b * w - c * v, c * u - a * w, a * v - b * u


@kernel
def _sample_pixels(
    points: np.ndarray,
    ranges: np.ndarray,
    width: int,
    voxel_size: float,
    ground: np.ndarray,
    attempts: np.ndarray,
    pixels: np.ndarray,
    normals: np.ndarray,
) -> int:
    """Write each voxel's first planar pixel and its normal, and return their count.

    `attempts` is a zeroed hash table; a collision loses a sample.
    """
    stride, count = max(width // 256, 1), 0
    fine, coarse = f32(1 / voxel_size), f32(1 / (_GROUND_VOXEL_FACTOR * voxel_size))
    for row in range(len(ranges) // width):
        for column in range(row % stride, width, stride):
            pixel = row * width + column
            x, y, height = (
                points[pixel, 0],
                points[pixel, 1],
                _compute_height(points, pixel, ground),
            )
            scale = fine if height > f32(0.25) else coarse
            key = (
                np.int64(x * scale + f32(16384)) * 73856093
                + np.int64(y * scale + f32(16384)) * 19349663
                + np.int64(height * scale + f32(16384.5)) * 83492791
            ) & (_HASH_SIZE - 1)
            if ranges[pixel] == 0 or attempts[key] >= _MAX_ATTEMPTS:
                continue
            attempts[key] += 1
            x, y, z = _estimate_normal(points, ranges, width, pixel, column, voxel_size / 2, ground)
            sine = np.sqrt(x * x + y * y + z * z)
            if sine > 0.5:
                normals[count, 0], normals[count, 1], normals[count, 2] = (
                    x / sine,
                    y / sine,
                    z / sine,
                )
                pixels[count], attempts[key] = pixel, _MAX_ATTEMPTS
                count += 1
    return count
