"""Estimation of the ground plane around the sensor."""

import math
from typing import NamedTuple

import numpy as np

from lidarseg_ros.geometry.spherical import f32, load_point
from lidarseg_ros.runtime.jit import kernel

MIN_SENSOR_HEIGHT = 0.15
_MIN_RADIUS, _MAX_RADIUS = 3, 20  # metres; beyond the ego vehicle, and while the ground is planar
_MAX_SLOPE = math.tan(math.radians(35))
_MAX_DEPTH = 6.0
_MIN_CELLS = 12
_MIN_SUPPORT = 0.15
_RANSAC_SAMPLES = np.random.default_rng(0).random((96, 3))
_GRID_SIDE = 2 * _MAX_RADIUS + 1  # cells of one metre
_LANE_COUNT = 4  # copies of the grid, so that consecutive points do not wait for each other's store
_BLOCK_SIZE = 1024  # points whose keys stay in the L1 cache
_EMPTY_KEY = np.iinfo(np.int64).max


class GroundPlane(NamedTuple):
    """The plane z = slope_x * x + slope_y * y - depth, in metres in the ray frame."""

    slope_x: float = 0.0
    slope_y: float = 0.0
    depth: float = 1.73

    @property
    def up(self) -> np.ndarray:
        z = 1 / math.hypot(self.slope_x, self.slope_y, 1)
        return np.array([-self.slope_x * z, -self.slope_y * z, z])

    @property
    def height(self) -> float:
        """The origin's distance above the plane."""
        return self.depth / math.hypot(self.slope_x, self.slope_y, 1)

    @property
    def tilt(self) -> float:
        return math.atan(math.hypot(self.slope_x, self.slope_y))


def estimate_ground_plane(points: np.ndarray, min_depth: float) -> GroundPlane | None:
    """Fit a plane at least `min_depth` below the origin to the lowest points; None if none fits."""
    x, y, z = _find_lowest_points(points)
    if len(x) < _MIN_CELLS:
        return None
    weights = 1 / (x * x + y * y)
    cumulative_weights = weights.cumsum()
    total_weight = cumulative_weights[-1]
    triples = cumulative_weights.searchsorted(_RANSAC_SAMPLES * total_weight)
    plane = _find_best_triple(x, y, z, weights, total_weight, triples, min_depth)
    ground = GroundPlane(*_refine_plane(x, y, z, weights, *plane))
    return ground if min_depth < ground.depth < _MAX_DEPTH else None


def _find_lowest_points(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return x, y and z, each (M,) float64, of the lowest point in each square metre."""
    grid = np.full((_GRID_SIDE**2 + 1) * _LANE_COUNT, _EMPTY_KEY)
    slots, keys = np.empty(_BLOCK_SIZE, np.uint16), np.empty(_BLOCK_SIZE, np.int64)
    _minimise_cell_keys(points.reshape(-1), slots, keys, grid)
    lowest = np.empty((3, _GRID_SIDE**2))
    count = _decode_cell_keys(grid, lowest)
    return lowest[0, :count], lowest[1, :count], lowest[2, :count]


@kernel
def _minimise_cell_keys(
    values: np.ndarray, slots: np.ndarray, keys: np.ndarray, grid: np.ndarray
) -> None:
    """A key holds a point's z, then its x and y within its cell in 16 bits each.

    Cell 0 takes the points that are out of range. `slots` and `keys` are scratch memory.
    """
    for start in range(0, len(values), 4 * len(keys)):
        block = values[start : start + 4 * len(keys)]
        for i in range(len(block) // 4):  # a separate loop, so that it vectorises
            x, y, z = load_point(block, i)
            squared_radius = x * x + y * y
            inside = (
                (squared_radius > f32(_MIN_RADIUS**2))
                & (squared_radius < f32(_MAX_RADIUS**2))
                & (abs(z) < f32(_MAX_RADIUS))
            )
            u = np.int32((x + f32(_MAX_RADIUS)) * f32(0x10000) if inside else f32(0))
            v = np.int32((y + f32(_MAX_RADIUS)) * f32(0x10000) if inside else f32(0))
            cell = (u >> 16) * _GRID_SIDE + (v >> 16) + inside
            slots[i] = cell * _LANE_COUNT + (i & _LANE_COUNT - 1)
            height_bits = f32(z + f32(_MAX_RADIUS)).view(np.uint32)  # positive, so they sort
            keys[i] = np.int64(height_bits) << 32 | (u & 0xFFFF) << 16 | v & 0xFFFF
        for i in range(len(block) // 4):
            grid[slots[i]] = min(grid[slots[i]], keys[i])


@kernel
def _decode_cell_keys(grid: np.ndarray, lowest: np.ndarray) -> int:
    """Write the point of each occupied cell to `lowest` (3, M), and return their count."""
    count = 0
    for cell in range(_GRID_SIDE**2):
        key = np.int64(_EMPTY_KEY)
        for lane in range(_LANE_COUNT):
            key = min(key, grid[(cell + 1) * _LANE_COUNT + lane])
        lowest[0, count] = cell // _GRID_SIDE + (key >> 16 & 0xFFFF) / 0x10000 - _MAX_RADIUS
        lowest[1, count] = cell % _GRID_SIDE + (key & 0xFFFF) / 0x10000 - _MAX_RADIUS
        lowest[2, count] = np.uint32(key >> 32).view(np.float32) - _MAX_RADIUS
        count += key != _EMPTY_KEY
    return count


@kernel
def _find_best_triple(
    x: np.ndarray,
    y: np.ndarray,
    z: np.ndarray,
    weights: np.ndarray,
    total_weight: float,
    triples: np.ndarray,
    min_depth: float,
) -> tuple[float, float, float]:
    """RANSAC over the planes through the point indices `triples` (K, 3). NaN without support."""
    best, best_score = (np.nan, np.nan, np.nan), _MIN_SUPPORT * total_weight
    for index in range(len(triples)):
        a, b, c = triples[index, 0], triples[index, 1], triples[index, 2]
        ux, uy, uz = x[b] - x[a], y[b] - y[a], z[b] - z[a]
        vx, vy, vz = x[c] - x[a], y[c] - y[a], z[c] - z[a]
        determinant = ux * vy - uy * vx
        slope_x, slope_y = (uz * vy - uy * vz) / determinant, (ux * vz - uz * vx) / determinant
        depth, slope = slope_x * x[a] + slope_y * y[a] - z[a], math.hypot(slope_x, slope_y)
        if not (abs(determinant) > 1e-9 and slope < _MAX_SLOPE and min_depth < depth < _MAX_DEPTH):
            continue
        votes = np.int64(0)  # in fixed point, since only an integer sum vectorises
        for i in range(len(x)):
            residual = z[i] - slope_x * x[i] - slope_y * y[i] + depth
            vote = max(1 - residual * residual / 0.2**2, 0.0) - 0.3 * (residual < -0.3)
            votes += np.int32(weights[i] * vote * 2.0**32)
        score = votes / 2.0**32 - 0.5 * slope * total_weight  # a penalty on steep planes
        if score > best_score:
            best, best_score = (slope_x, slope_y, depth), score
    return best


@kernel
def _refine_plane(
    x: np.ndarray,
    y: np.ndarray,
    z: np.ndarray,
    weights: np.ndarray,
    slope_x: float,
    slope_y: float,
    depth: float,
) -> tuple[float, float, float]:
    """Iteratively reweighted least squares with Tukey's biweight."""
    for _ in range(5):
        total = sx = sy = sz = xx = xy = yy = xz = yz = 0.0
        for i in range(len(x)):
            residual = z[i] - slope_x * x[i] - slope_y * y[i] + depth
            if abs(residual) < 0.25:
                biweight = 1 - residual * residual / 0.25**2
                w = weights[i] * biweight * biweight
                wx, wy = w * x[i], w * y[i]
                total, sx, sy, sz = total + w, sx + wx, sy + wy, sz + w * z[i]
                xx, xy, yy = xx + wx * x[i], xy + wx * y[i], yy + wy * y[i]
                xz, yz = xz + wx * z[i], yz + wy * z[i]
        mx, my, mz = sx / total, sy / total, sz / total
        xx, xy, yy, xz, yz = xx - sx * mx, xy - sx * my, yy - sy * my, xz - sx * mz, yz - sy * mz
        determinant = xx * yy - xy * xy
        slope_x, slope_y = (xz * yy - yz * xy) / determinant, (yz * xx - xz * xy) / determinant
        depth = slope_x * mx + slope_y * my - mz
    return slope_x, slope_y, depth
