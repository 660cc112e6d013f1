"""Ray-level operations: resampling a scan along other rays, and rays without a return."""

import math
from typing import Any

import numpy as np

from lidarseg_ros.geometry.spherical import f32, to_spherical
from lidarseg_ros.runtime.jit import allocating_kernel, inner_kernel
from lidarseg_ros.training.targets import Scan
from lidarseg_ros.training.transforms.base import Random, concatenate_scans, select_points

EMPTY_RAY = -2  # the target of a placeholder point on a ray without a return
EMPTY_RAY_RANGE = 300.0
_MAX_ELEVATION = 0.8  # radians; the grids below span this on either side of the horizon
_DENSE_POINTS_PER_DEGREE = 130
_BLOCK_SIZE = 128


def is_dense(scan: Scan) -> bool:
    """Whether the scan has the points per degree of azimuth of a sensor with about 64 beams."""
    sample = scan.points[::151]
    sectors = np.degrees(np.arctan2(sample[:, 1], sample[:, 0]) + np.pi).astype(np.int32) // 10
    sector_count = int(np.count_nonzero(np.bincount(sectors)))
    return len(scan.points) > _DENSE_POINTS_PER_DEGREE * 10 * sector_count


def estimate_beam_spacing(scan: Scan) -> float:
    """The approximate angle between adjacent beams, in radians."""
    return 0.008 if is_dense(scan) else 0.023


def resample_scan(scan: Scan, azimuths: np.ndarray, elevations: np.ndarray) -> Scan:
    """The returns of the rays with these angles (radians, (M,)), interpolated between beams."""
    column_count = 1440 if len(scan.points) > 100_000 else 900
    points, indices = _resample(
        scan.points, *to_spherical(scan.points), azimuths.astype(np.float32),
        elevations.astype(np.float32), column_count, estimate_beam_spacing(scan),
    )  # fmt: skip
    return Scan(points, scan.targets[indices])


class RayIndex:
    """Finds the rays of a scan that may hit an object, by the azimuth bounds of blocks of rays."""

    def __init__(self, scan: Scan) -> None:
        self._spherical = to_spherical(scan.points)
        starts = np.arange(0, len(scan.points), _BLOCK_SIZE)
        self._bounds = [
            f.reduceat(self._spherical.azimuth, starts) for f in (np.minimum, np.maximum)
        ]

    def select_rays(self, centre: np.ndarray, extent: np.ndarray) -> np.ndarray:
        """Ray indices. `extent`: the object's half length, half width and height, in metres."""
        return _select_rays(*self._spherical, self._bounds[0], self._bounds[1], centre, extent)


class AddEmptyRays:
    """Adds distant placeholders on rays without a return, so that inserted objects and
    precipitation also appear against the sky. A beam's directions come from its other returns."""

    def __call__(self, scan: Scan, random: Random) -> Scan:
        points = _find_empty_rays(scan.points, *to_spherical(scan.points))
        return concatenate_scans(scan, Scan(points, np.full(len(points), EMPTY_RAY, np.int32)))


class RemoveEmptyRays:
    """Removes the placeholders of `AddEmptyRays` that hit nothing."""

    def __call__(self, scan: Scan, random: Random) -> Scan:
        return select_points(scan, scan.targets != EMPTY_RAY)


@allocating_kernel
def _select_rays(
    ranges: np.ndarray,
    azimuths: np.ndarray,
    elevations: np.ndarray,
    block_minima: np.ndarray,
    block_maxima: np.ndarray,
    centre: np.ndarray,
    extent: np.ndarray,
) -> np.ndarray:
    margin = 0.15  # metres, for tilted ground
    distance, radius = math.hypot(centre[0], centre[1]), math.hypot(extent[0], extent[1]) + margin
    azimuth = math.atan2(centre[1], centre[0])
    half_angle = math.asin(radius / distance) if radius < distance else 4.0
    top, bottom = centre[2] + extent[2] / 2 + margin, centre[2] - extent[2] / 2 - margin
    near, far = max(distance - radius, 0.0), distance + radius
    highest = math.atan2(top, near if top > 0 else far)
    lowest = math.atan2(bottom, far if bottom > 0 else near)
    indices, count = np.empty(len(ranges), np.int32), 0
    for block in range(len(block_minima)):
        half_span = (block_maxima[block] - block_minima[block]) / 2
        offset = abs(block_minima[block] + half_span - azimuth)
        if min(offset, math.tau - offset) < half_angle + half_span:
            for i in range(block * _BLOCK_SIZE, min((block + 1) * _BLOCK_SIZE, len(ranges))):
                offset, indices[count] = abs(azimuths[i] - azimuth), i
                inside = (min(offset, math.tau - offset) < half_angle) & (ranges[i] > near)
                count += inside & (elevations[i] > lowest) & (elevations[i] < highest)
    return indices[:count]


@inner_kernel
def _compute_cell(azimuth: float, elevation: float, columns: int, rows: int) -> tuple[Any, Any]:
    column = (azimuth + f32(math.pi)) * f32(columns / math.tau)
    row = (elevation + f32(_MAX_ELEVATION)) * f32(rows / (2 * _MAX_ELEVATION))
    column, row = min(max(column, f32(0)), f32(columns - 1)), min(max(row, f32(1)), f32(rows - 2))
    return np.int32(column), np.int32(row)


@allocating_kernel
def _find_empty_rays(
    points: np.ndarray, ranges: np.ndarray, azimuths: np.ndarray, elevations: np.ndarray
) -> np.ndarray:
    """Rotates the rays near and above the horizon by quarter turns into cells without a return."""
    columns, rows = 512, 256
    cells, size = np.empty(len(ranges), np.uint32), columns * rows
    for i in range(len(ranges)):  # on its own, so that it uses SIMD
        column, row = _compute_cell(azimuths[i], elevations[i], columns, rows)
        cells[i] = column * rows + row
    occupied = np.zeros(size, np.uint8)
    sources, source_count = np.empty(len(ranges), np.uint32), 0
    for i in range(len(ranges)):
        occupied[cells[i]], sources[source_count] = 1, i
        source_count += (elevations[i] > f32(-0.12)) & (ranges[i] > f32(3))
    cell_states = np.ones(size, np.uint8)  # 0: empty; 1: next to a return or out of view; 2 + turn
    for column in range(columns):
        if occupied[column * rows : (column + 1) * rows].any():
            for cell in range(column * rows + 1, (column + 1) * rows - 1):
                cell_states[cell] = occupied[cell - 1] | occupied[cell] | occupied[cell + 1]
    result, count = np.empty((len(ranges), 4), np.float32), 0
    for turn, (cos, sin) in enumerate(((0, 1), (-1, 0), (0, -1))):
        for i in sources[:source_count]:
            cell = (cells[i] + (turn + 1) * size // 4) & (size - 1)
            if (cell_states[cell] == 0 or cell_states[cell] == 2 + turn) and count < len(result):
                cell_states[cell], scale = 2 + turn, EMPTY_RAY_RANGE / ranges[i]
                result[count, 0] = scale * (cos * points[i, 0] - sin * points[i, 1])
                result[count, 1] = scale * (sin * points[i, 0] + cos * points[i, 1])
                result[count, 2], result[count, 3] = scale * points[i, 2], 0
                count += 1
    return result[:count]


@allocating_kernel
def _resample(
    points: np.ndarray,
    ranges: np.ndarray,
    azimuths: np.ndarray,
    elevations: np.ndarray,
    ray_azimuths: np.ndarray,
    ray_elevations: np.ndarray,
    columns: int,
    beam_spacing: float,
) -> tuple[np.ndarray, np.ndarray]:
    rows, search_rows = int(2 * _MAX_ELEVATION * 2.5 / beam_spacing), 4
    grid = np.full((columns, rows), -1, np.int32)
    for i in range(len(ranges)):
        if ranges[i] > 0:
            column, row = _compute_cell(azimuths[i], elevations[i], columns, rows)
            grid[column, row] = i
    result = np.empty((len(ray_azimuths), 4), np.float32)
    indices, count = np.empty(len(ray_azimuths), np.int32), 0
    for ray in range(len(ray_azimuths)):
        azimuth, elevation = ray_azimuths[ray], ray_elevations[ray]
        column, row = _compute_cell(azimuth, elevation, columns, rows)
        below = above = -1
        for other in range(max(row - search_rows, 0), min(row + search_rows + 1, rows)):
            i = grid[column, other]
            if i >= 0:
                if elevations[i] > elevation:
                    above = i
                    break
                below = i
        gap_below = elevation - elevations[below] if below >= 0 else np.inf
        gap_above = elevations[above] - elevation if above >= 0 else np.inf
        if min(gap_below, gap_above) > 0.6 * beam_spacing:
            continue
        nearest = below if gap_below < gap_above else above
        distance = ranges[nearest]
        if below >= 0 and above >= 0:
            step = abs(ranges[above] - ranges[below])
            is_level = abs(points[above, 2] - points[below, 2]) < 0.04 * step
            if step < 0.1 + 0.02 * distance or (is_level and elevation < -0.03):
                weight = gap_below / (gap_below + gap_above)  # on a plane, 1 / range is linear
                distance = 1 / ((1 - weight) / ranges[below] + weight / ranges[above])
        planar = distance * math.cos(elevation)
        result[count, 0], result[count, 1] = planar * math.cos(azimuth), planar * math.sin(azimuth)
        result[count, 2], result[count, 3] = distance * math.sin(elevation), points[nearest, 3]
        indices[count] = nearest
        count += 1
    return result[:count], indices[:count]
