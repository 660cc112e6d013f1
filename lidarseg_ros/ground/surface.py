"""The local ground surface: levels on a polar grid, relative to the scan's ground plane."""

import math
from typing import Any

import numpy as np

from lidarseg_ros.geometry.spherical import f32, load_point
from lidarseg_ros.ground.parameters import GROUND
from lidarseg_ros.model.class_table import PAVED, SOLID, VEGETATED
from lidarseg_ros.runtime.jit import inner_kernel, kernel

_RINGS, _SECTORS = 64, 128
_SECTOR_ANGLE = 2 * math.pi / _SECTORS  # radians, on average
_OVERLAP = _SECTORS // 8  # sectors that interpolation reaches across the seam
_HALF_RADIUS = 16.0  # metres that half of the rings cover; they are 0.25 deep at the centre
_RADII = (_HALF_RADIUS * np.arange(_RINGS) / (_RINGS - np.arange(_RINGS))).astype(f32)
_ANGLES = (np.arange(_SECTORS + 2 * _OVERLAP) * _SECTOR_ANGLE).astype(f32)
# The initial values of the last arguments of `_measure_cells` and `_reject_implausible_cells`.
_CELL_DEFAULTS = np.array([0, -np.inf, GROUND.max_paved_slope, np.inf, 0, -np.inf], f32)[:, None]
_SECTOR_DEFAULTS = np.array([0, -np.inf, -np.inf, -np.inf, GROUND.max_hidden_slope], f32)[:, None]


@inner_kernel
def _get_grid_position(x: np.float32, y: np.float32) -> tuple[np.float32, np.float32]:
    """Return the fractional ring and sector; both within the grid, for NaN too."""
    radius = np.sqrt(x * x + y * y)
    ring = f32(_RINGS) * radius / (radius + f32(_HALF_RADIUS))
    quadrants = f32(1) - x / (abs(x) + abs(y))  # monotonic in the azimuth, and cheaper
    sector = f32(_SECTORS / 4) * (quadrants if y > 0 else f32(4) - quadrants)
    return (
        ring if ring < f32(_RINGS - 1.001) else f32(_RINGS - 1.001),
        sector if sector < f32(_SECTORS) else f32(0),
    )


def build_level_surface() -> np.ndarray:
    """Return a surface at z = 0: (2, cells) levels, and the highest of the 3x3 around each."""
    return np.zeros((2, _RINGS * _SECTORS), f32)


def fit_surface(
    levelled: np.ndarray, categories: np.ndarray, sensor_height: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the surface under the ground among `levelled`, and their flat cells."""
    cells, indices = (
        _CELL_DEFAULTS.repeat(_RINGS * _SECTORS, axis=1),
        np.empty(levelled.shape[1], np.uint32),
    )
    _measure_cells(levelled, categories, indices, *cells)
    levels, max_z, slopes = cells[:3].reshape(3, _RINGS, _SECTORS)
    levels[0] = 0
    state = _SECTOR_DEFAULTS.repeat(_SECTORS, axis=1)
    _reject_implausible_cells(levels, max_z, slopes, f32(sensor_height), *state)
    surface = build_level_surface()
    levels, highest = surface.reshape(2, _RINGS, _SECTORS)
    levels[:] = _fill_empty_cells(cells[0].reshape(_RINGS, _SECTORS))
    wrapped = np.concatenate([levels[:, -1:], levels, levels[:, :1]], axis=1)
    highest[:] = rows = np.maximum(np.maximum(wrapped[:, :-2], levels), wrapped[:, 2:])
    np.maximum(highest[1:], rows[:-1], out=highest[1:])
    np.maximum(highest[:-1], rows[1:], out=highest[:-1])
    return surface, indices


@kernel
def _measure_cells(
    levelled: np.ndarray,
    categories: np.ndarray,
    cells: np.ndarray,
    levels: np.ndarray,
    max_z: np.ndarray,
    slopes: np.ndarray,
    lowest: np.ndarray,
    counts: np.ndarray,
    vacant_max_z: np.ndarray,
) -> None:
    """Set each cell's level or NaN, its highest ground z, and its permitted slope.

    The highest z of a cell with only solid points is NaN; that of an empty cell is -infinity.
    """
    z = levelled[2]
    for i in range(len(cells)):
        ring, sector = _get_grid_position(levelled[0, i], levelled[1, i])
        cells[i] = np.int32(ring + f32(0.5)) * _SECTORS + np.int32(sector + f32(0.5)) % _SECTORS
    for i in range(len(cells)):
        cell = cells[i]
        if categories[i] >= PAVED:
            lowest[cell], max_z[cell] = min(lowest[cell], z[i]), max(max_z[cell], z[i])
            if categories[i] == VEGETATED:
                slopes[cell] = GROUND.max_vegetated_slope
        elif categories[i] == SOLID:
            vacant_max_z[cell] = np.nan
    for i in range(len(cells)):
        if categories[i] >= PAVED and z[i] < lowest[cells[i]] + f32(GROUND.cell_thickness):
            levels[cells[i]] += z[i]
            counts[cells[i]] += f32(1)
    for index in range(len(levels)):
        levels[index] /= counts[index]
        max_z[index] = vacant_max_z[index] if counts[index] == 0 else max_z[index]


@kernel
def _reject_implausible_cells(
    levels: np.ndarray,
    max_z: np.ndarray,
    slopes: np.ndarray,
    sensor_height: np.float32,
    bounds: np.ndarray,
    inner: np.ndarray,
    accepted: np.ndarray,
    horizons: np.ndarray,  # the steepest ray gradient to nearer ground
    gap_slopes: np.ndarray,
) -> None:
    """Empty the cells that cannot be ground, ring by ring from the ground below the sensor.

    A cell is too high if no path of permitted steps and slopes leads to it. It is too low if the
    ray to it passes under nearer ground, as with a reflection in a wet road or a car's side.
    """
    for ring in range(1, _RINGS):
        radius, row, slope = _RADII[ring], levels[ring], slopes[ring]
        depth, width = radius - _RADII[ring - 1], radius * f32(_SECTOR_ANGLE)
        for s in range(_SECTORS):
            minimum = sensor_height + horizons[s] * radius - f32(GROUND.horizon_margin)
            if row[s] < minimum:
                row[s] = max_z[ring, s] if max_z[ring, s] > minimum else f32(np.nan)
            maximum = row[s] + f32(GROUND.max_cell_extent) + f32(2) * slope[s] * depth
            for other in (ring - 1, ring, min(ring + 1, _RINGS - 1)):  # a wall may be on a border
                row[s] = f32(np.nan) if max_z[other, s] > maximum else row[s]
            nearest = max(inner[(s - 1) % _SECTORS], inner[s], inner[(s + 1) % _SECTORS])
            bounds[s] += gap_slopes[s] * depth
            bound = max(bounds[s], nearest + slope[s] * depth)
            accepted[s] = row[s] if row[s] < bound + f32(GROUND.max_cell_step) else f32(-np.inf)
        for direction in (1, -1):
            for step in range(_SECTORS + _OVERLAP):
                s = direction * step % _SECTORS
                if row[s] > accepted[s]:
                    beside = accepted[(s - direction) % _SECTORS]
                    if row[s] < beside + slope[s] * width + f32(GROUND.max_cell_step / 2):
                        accepted[s] = row[s]
        for s in range(_SECTORS):
            is_accepted = accepted[s] > -np.inf
            if is_accepted:  # the bound falls gradually, so that a ditch does not hide its far side
                bounds[s] = max(accepted[s], bounds[s] - f32(GROUND.bound_decay) * depth)
                gap_slopes[s] = GROUND.max_gap_slope
            elif max_z[ring, s] != -np.inf:
                gap_slopes[s] = GROUND.max_hidden_slope
            horizons[s] = max(horizons[s], (accepted[s] - sensor_height) / radius)
            row[s], inner[s] = row[s] if is_accepted else f32(np.nan), accepted[s]


def _fill_empty_cells(levels: np.ndarray) -> np.ndarray:
    """Interpolate by inverse distance from the nearest level in each of the 4 grid directions."""
    wrapped = levels.T.take(np.arange(-_OVERLAP, _SECTORS + _OVERLAP), axis=0, mode="wrap")
    radial, angular = np.zeros((2, *levels.shape), f32), np.zeros((2, *wrapped.shape), f32)
    state = np.empty((2, _SECTORS), f32)
    _sum_nearest_levels(levels, _RADII, np.ones(_SECTORS, f32), *state, *radial)
    _sum_nearest_levels(wrapped, _ANGLES, _RADII + f32(0.1), *state, *angular)
    radial += angular[:, _OVERLAP:-_OVERLAP].transpose(0, 2, 1)
    return radial[0] / radial[1]


@kernel
def _sum_nearest_levels(
    levels: np.ndarray,
    positions: np.ndarray,
    scales: np.ndarray,
    last: np.ndarray,
    last_positions: np.ndarray,
    sums: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Add each cell's nearest two levels along axis 0 to `sums`, with their `weights`.

    The distance between rows i and j in column k is |positions[i] - positions[j]| * scales[k].
    `last` and `last_positions` are scratch space.
    """
    row_count = len(levels)
    for step in range(2 * row_count):  # forwards, then backwards
        i, is_first = min(step, 2 * row_count - 1 - step), step % row_count == 0
        row, position, row_sums, row_weights = levels[i], positions[i], sums[i], weights[i]
        for k in range(len(row)):
            level, previous, carried = row[k], last_positions[k], last[k]
            previous, carried = (
                f32(np.inf) if is_first else previous,
                f32(0) if is_first else carried,
            )
            previous = position if level == level else previous
            level = level if level == level else carried
            weight = f32(1) / (abs(position - previous) * scales[k] + f32(1e-4))
            last[k], last_positions[k] = level, previous
            row_sums[k] += weight * level
            row_weights[k] += weight


@inner_kernel
def measure_heights(
    values: np.ndarray,
    m: np.ndarray,
    surface: np.ndarray,
    scratch: np.ndarray,
    cells: np.ndarray,
    heights: np.ndarray,
) -> None:
    """Fill `heights` of the flattened ray-frame points `values` above the bilinear `surface`.

    `m` is `level_from_rays`. `scratch` (3, N) receives the levelled z, and with `cells` the
    position in the grid.
    """
    z, radial, angular = scratch[0], scratch[1], scratch[2]
    xx, xy, xz, yx, yy, yz, zx, zy, zz, zw = (
        m[0],
        m[1],
        m[2],
        m[4],
        m[5],
        m[6],
        m[8],
        m[9],
        m[10],
        m[11],
    )
    for i in range(len(heights)):  # a separate loop, so that it vectorises
        a, b, c = load_point(values, i)
        u, v = _get_grid_position(xx * a + xy * b + xz * c, yx * a + yy * b + yz * c)
        cells[i] = np.int32(np.floor(u) * f32(_SECTORS) + np.floor(v))
        radial[i], angular[i], z[i] = (
            u - np.floor(u),
            v - np.floor(v),
            zx * a + zy * b + zz * c + zw,
        )
    levels = surface[0]
    for i in range(len(heights)):
        cell = cells[i]
        beside = np.uint32(cell & ~(_SECTORS - 1) | cell + 1 & _SECTORS - 1)
        inner = levels[cell] + (levels[beside] - levels[cell]) * angular[i]
        outer = levels[cell + _SECTORS]
        outer += (levels[beside + _SECTORS] - outer) * angular[i]
        heights[i] = z[i] - inner - (outer - inner) * radial[i]


@inner_kernel
def get_highest_level(surface: np.ndarray, scratch: np.ndarray, cells: np.ndarray, i: Any) -> Any:
    """Return the highest level around point `i` of the last `measure_heights`."""
    cell = cells[i] + _SECTORS * (scratch[1, i] > 0.5)
    return surface[1, cell & ~(_SECTORS - 1) | cell + (scratch[2, i] > 0.5) & _SECTORS - 1]
