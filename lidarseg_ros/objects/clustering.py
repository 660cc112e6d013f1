"""Clustering of candidate pixels on a horizontal grid in the level frame."""

from typing import NamedTuple

import numpy as np

from lidarseg_ros.geometry.spherical import f32
from lidarseg_ros.geometry.transforms import transform_points
from lidarseg_ros.geometry.union_find import find_root, join_nodes
from lidarseg_ros.model.class_table import CYCLE, ClassTable
from lidarseg_ros.objects.parameters import TRACKING
from lidarseg_ros.objects.segments import Candidates
from lidarseg_ros.runtime.jit import kernel
from lidarseg_ros.scan_data import ScanData

_WINDOW_RADIUS = 3  # cells
_GRID_SIZE = 2 * (int(TRACKING.max_distance / TRACKING.cell_size) + _WINDOW_RADIUS + 2)
_GRID_PADDING = _WINDOW_RADIUS * (_GRID_SIZE + 1)  # keeps every window inside the flat grid

# Columns of a cell. X and Y are means; the weight is the points' vertical extent, which does not
# depend on the range as their count does. The columns from POINT_COUNT on are sums over points,
# and SMALL_COUNT counts those of people and cycles.
X, Y, WEIGHT, BOTTOM, TOP, POINT_COUNT, SMALL_COUNT, FREE_COUNT, PURITY, GROUND_Z = range(10)
COLUMN_COUNT = 10


class Clusters(NamedTuple):
    """M occupied cells in C clusters, which are numbered by descending point count."""

    cells: np.ndarray  # (M, COLUMN_COUNT) float32
    cell_clusters: np.ndarray  # (M,) C for a cell in no cluster
    point_cells: np.ndarray  # (K,) the cell of each candidate point
    votes: np.ndarray  # (C, classes) the sum of the points' probabilities


class GridClusterer:
    """Finds connected components of cells, and splits people at the density's maxima."""

    def __init__(self, table: ClassTable) -> None:
        self._table = table
        self._grid = np.zeros(_GRID_SIZE**2, np.int32)  # cell index + 1; all 0 between scans

    def cluster_pixels(self, scan: ScanData, candidates: Candidates) -> Clusters:
        indices, table = candidates.pixels, self._table
        points = transform_points(scan.image.points.take(indices, axis=0), scan.level_from_rays)
        point_cells, keys = np.empty((2, len(indices)), np.int64)
        cell_count = _assign_cells(self._grid, points, point_cells, keys)
        cells, keys = np.zeros((cell_count, COLUMN_COUNT), f32), keys[:cell_count]
        _accumulate_cells(
            points, point_cells, indices, candidates.is_free, candidates.purity, scan.pixel_classes,
            scan.pixel_heights, table.rows, cells,
        )  # fmt: skip
        roots, density = np.arange(cell_count), np.zeros(cell_count, f32)
        _link_cells(self._grid, cells, keys, density, roots)
        angle = TRACKING.link_columns * 2 * np.pi / scan.image.grid.width
        _link_pixels(points, point_cells, angle, density, roots)
        self._grid[keys] = 0

        point_counts = np.bincount(roots, cells[:, POINT_COUNT], cell_count)
        kept = np.flatnonzero(point_counts >= TRACKING.min_cluster_points)
        kept = kept[np.argsort(-point_counts[kept], kind="stable")[: TRACKING.max_clusters]]
        numbers = np.full(cell_count, len(kept))
        numbers[kept] = np.arange(len(kept))
        cell_clusters, class_count = numbers.take(roots), len(table.rows)
        slots = cell_clusters.take(point_cells) * class_count + scan.pixel_classes.take(indices)
        weights = scan.pixel_probabilities.take(indices)
        votes = np.bincount(slots, weights, (len(kept) + 1) * class_count).astype(np.float64)
        return Clusters(cells, cell_clusters, point_cells, votes.reshape(-1, class_count)[:-1])


@kernel
def _assign_cells(
    grid: np.ndarray, points: np.ndarray, point_cells: np.ndarray, keys: np.ndarray
) -> int:
    """Fill `grid`, `point_cells`, and `keys` with each cell's index in `grid`; return the count."""
    count = 0
    for i in range(len(points)):
        row = int(points[i, 0] * f32(1 / TRACKING.cell_size) + f32(_GRID_SIZE / 2))
        column = int(points[i, 1] * f32(1 / TRACKING.cell_size) + f32(_GRID_SIZE / 2))
        key = min(max(row * _GRID_SIZE + column, _GRID_PADDING), len(grid) - 1 - _GRID_PADDING)
        if grid[key] == 0:
            keys[count] = key
            count += 1
            grid[key] = count
        point_cells[i] = grid[key] - 1
    return count


@kernel
def _accumulate_cells(
    points: np.ndarray,
    point_cells: np.ndarray,
    indices: np.ndarray,
    is_free: np.ndarray,
    purity: np.ndarray,
    classes: np.ndarray,
    heights: np.ndarray,
    table: np.ndarray,
    cells: np.ndarray,
) -> None:
    for i in range(len(cells)):
        cells[i, BOTTOM], cells[i, TOP] = np.inf, -np.inf
    for i in range(len(points)):
        cell, pixel = np.uint32(point_cells[i]), np.uint32(indices[i])
        above = heights[pixel]
        x, y, z = points[i, 0], points[i, 1], points[i, 2]
        cells[cell, X] += x
        cells[cell, Y] += y
        cells[cell, BOTTOM] = above if above < cells[cell, BOTTOM] else cells[cell, BOTTOM]
        cells[cell, TOP] = above if above > cells[cell, TOP] else cells[cell, TOP]
        cells[cell, POINT_COUNT] += f32(1)
        cells[cell, SMALL_COUNT] += f32(table[classes[pixel]].kind >= CYCLE)
        cells[cell, FREE_COUNT] += f32(is_free[pixel])
        cells[cell, PURITY] += purity[pixel]
        cells[cell, GROUND_Z] += z - above
    for i in range(len(cells)):
        cells[i, X] /= cells[i, POINT_COUNT]
        cells[i, Y] /= cells[i, POINT_COUNT]
        cells[i, WEIGHT] = cells[i, TOP] - cells[i, BOTTOM] + f32(TRACKING.min_cell_height)


@kernel
def _link_cells(
    grid: np.ndarray, cells: np.ndarray, keys: np.ndarray, density: np.ndarray, parents: np.ndarray
) -> None:
    """Link the cells in `parents`, which starts with each one's own index. `density` must be 0.

    People and cycles are linked by quick shift, which separates those that touch; the rest by
    distance alone.
    """
    count = len(cells)
    for i in range(count):
        if cells[i, SMALL_COUNT] > 0:
            small_count = point_count = total = 0.0
            for row in range(-2, 3):
                for column in range(-2, 3):
                    j = grid[keys[i] + row * _GRID_SIZE + column] - 1
                    if j >= 0:
                        dx, dy = cells[i, X] - cells[j, X], cells[i, Y] - cells[j, Y]
                        falloff = max(1 - (dx * dx + dy * dy) / TRACKING.density_radius**2, 0.0)
                        total += falloff * cells[j, POINT_COUNT] * max(cells[j, TOP], 0.1)
                        small_count += cells[j, SMALL_COUNT]
                        point_count += cells[j, POINT_COUNT]
            density[i] = total if 3 * small_count > point_count else 0
    for i in range(count):
        is_small, nearest, root = density[i] > 0, TRACKING.peak_radius**2, find_root(parents, i)
        for row in range(-_WINDOW_RADIUS, _WINDOW_RADIUS + 1 if is_small else 1):
            for column in range(-_WINDOW_RADIUS, _WINDOW_RADIUS + 1):
                j = grid[np.uint32(keys[i] + row * _GRID_SIZE + column)] - 1
                if j < 0 or parents[j] == root or (density[j] > 0) != is_small:
                    continue
                dx, dy = cells[i, X] - cells[j, X], cells[i, Y] - cells[j, Y]
                squared = dx * dx + dy * dy
                if is_small:
                    is_denser = density[j] > density[i] or (density[j] == density[i] and j < i)
                    if is_denser and squared < nearest:
                        parents[i], nearest = j, squared
                elif squared < TRACKING.link_distance**2:
                    root = join_nodes(parents, root, np.int64(j))


@kernel
def _link_pixels(
    points: np.ndarray,
    point_cells: np.ndarray,
    angle: float,
    density: np.ndarray,
    parents: np.ndarray,
) -> None:
    """Link consecutive `points` within `angle` times their range; set `parents` to the roots."""
    for i in range(1, len(points)):
        first, second, x, y = point_cells[i - 1], point_cells[i], points[i, 0], points[i, 1]
        dx, dy = x - points[i - 1, 0], y - points[i - 1, 1]
        limit = angle * angle * (x * x + y * y)  # below `link_distance`, the cells are linked
        is_near = limit > TRACKING.link_distance**2 and dx * dx + dy * dy < limit
        if is_near and density[first] == 0 and density[second] == 0:
            join_nodes(parents, find_root(parents, first), second)
    for i in range(len(parents)):
        parents[i] = find_root(parents, i)
