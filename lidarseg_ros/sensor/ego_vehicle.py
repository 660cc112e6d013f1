"""The ego-vehicle filter: finds the returns from the vehicle that carries the sensor.

Dropping a person is far worse than labelling a roof, and a person can keep pace for any distance.
So a surface is removed only if no person can have its shape: it is level and unbroken over more
than a person's width. It must also be bounded, below the sensor, clear of the ground and around
the sensor, and stay fixed in the ray frame over `CONFIRMATION_DISTANCE` of travel.
"""

import numpy as np

from lidarseg_ros.geometry.ground_plane import GroundPlane
from lidarseg_ros.geometry.spherical import f32, to_spherical
from lidarseg_ros.geometry.union_find import find_root, join_nodes
from lidarseg_ros.geometry.voxel_keys import compute_voxel_keys, unpack_voxel_keys
from lidarseg_ros.runtime.jit import kernel
from lidarseg_ros.scan_data import ScanData
from lidarseg_ros.sensor.ingest import EgoMask

HOUSING_RADIUS = 0.25  # metres; drivers put rays without a return here
CONFIRMATION_DISTANCE = 5.0  # metres
_MAX_STEP = 0.5  # metres of travel that one scan counts for, so that at least 10 scans agree
_MISS_PENALTY = 4.0  # a voxel is confirmed only if more than 80% of the scans hit it
_VOXEL_SIZE = 0.05
_MAX_RADIUS, _CELL_SIZE = 2.8, 0.04
SEARCH_RADIUS = _MAX_RADIUS + 0.3  # points farther from the z axis are never read
_MAX_CELL_THICKNESS, _MAX_CELL_RISE = 0.1, 0.06  # metres, within a level cell and to the next
_MAX_PERSON_WIDTH = 0.85  # metres, the diagonal of the bounding box of a person's cross-section
_SECTOR_COUNT, _MIN_ROOF_SECTORS, _MIN_ROOF_PIXELS = 24, 7, 50


class EgoVehicleFilter:
    """Learns the voxels that the vehicle occupies. Points are (N, 4), in the ray frame."""

    def __init__(self) -> None:
        self._keys = np.zeros(0, np.int64)  # sorted
        self._distances = np.zeros(0)  # of travel with each voxel occupied, less the penalties
        self._confirmed_keys = self._keys
        self._radius, self._travel = HOUSING_RADIUS, 0.0  # the latter since the last update

    def get_mask(self) -> EgoMask:
        return EgoMask(self._radius, self.mask_points, is_stated=False)

    def mask_points(self, points: np.ndarray) -> np.ndarray:
        """Return which points are in the sensor's housing or in a confirmed voxel."""
        xyz = points[:, :3]
        is_ego = np.einsum("ij,ij->i", xyz, xyz) < HOUSING_RADIUS**2
        if len(confirmed := self._confirmed_keys):
            keys = compute_voxel_keys(xyz, _VOXEL_SIZE)
            is_ego |= confirmed.take(confirmed.searchsorted(keys), mode="clip") == keys
        return is_ego

    def add_scan(self, scan: ScanData, distance: float) -> None:
        """Update the voxels after each `_MAX_STEP` of travel, if anything is near enough."""
        self._travel += distance
        if self._travel < 0.9 * _MAX_STEP or not scan.is_ground_detected:
            return
        ranges, self._travel, travel = scan.image.range, 0.0, self._travel
        near_count = np.count_nonzero((ranges > 0) & (ranges < 0.9 * scan.ground.height))
        if len(self._keys) or near_count >= _MIN_ROOF_PIXELS:
            self.update_voxels(scan.points, find_roof_candidates(scan.points, scan.ground), travel)

    def update_voxels(self, points: np.ndarray, candidates: np.ndarray, distance: float) -> None:
        """Add a scan taken `distance` metres after the last, with its `find_roof_candidates`."""
        if not (len(self._keys) or len(candidates)):
            return
        near = find_points_within(points, _MAX_RADIUS)
        occupied, hit = (_compute_dilated_keys(points[chosen, :3]) for chosen in (near, candidates))
        keys, step = np.union1d(self._keys, hit), min(distance, _MAX_STEP)
        distances = step * (np.isin(keys, hit) - _MISS_PENALTY * ~np.isin(keys, occupied))
        distances[np.searchsorted(keys, self._keys)] += self._distances
        self._keys = keys[distances > 0]
        self._distances = distances[distances > 0].clip(max=2 * CONFIRMATION_DISTANCE)
        self._confirmed_keys = self._keys[self._distances >= CONFIRMATION_DISTANCE]
        x, y, _ = np.abs(unpack_voxel_keys(self._confirmed_keys, np.zeros(3))).T + 1
        self._radius = max(HOUSING_RADIUS, _VOXEL_SIZE * float(np.hypot(x, y).max(initial=0)))


def find_roof_candidates(points: np.ndarray, ground: GroundPlane) -> np.ndarray:
    """Return the indices of the points that have a roof's shape in this scan."""
    radius = min(1.3 * ground.height, _MAX_RADIUS)
    near = find_points_within(points, radius + SEARCH_RADIUS - _MAX_RADIUS)
    return near[_has_roof_shape(points.take(near, axis=0), ground.up, ground.height, radius)]


def _compute_dilated_keys(xyz: np.ndarray) -> np.ndarray:
    """Include the voxels above and below, into which range noise moves a roof's points."""
    return np.unique(np.unique(compute_voxel_keys(xyz, _VOXEL_SIZE))[:, None] + [-1, 0, 1])


def find_points_within(points: np.ndarray, radius: float) -> np.ndarray:
    """Return the indices of the points within `radius` metres of the z axis, below 1 km."""
    x, y, z, _ = points.T
    with np.errstate(over="ignore", invalid="ignore"):
        indices = np.flatnonzero(x * x + y * y < radius * radius)
    return indices[np.abs(z[indices]) < 1000]


def _surrounds_sensor(azimuths: np.ndarray) -> bool:
    sectors = ((azimuths / (2 * np.pi) + 0.5) * _SECTOR_COUNT).astype(np.intp)
    return int(np.count_nonzero(np.bincount(sectors))) >= _MIN_ROOF_SECTORS


def _has_roof_shape(xyz: np.ndarray, up: np.ndarray, height: float, radius: float) -> np.ndarray:
    """Mask the level surfaces that are wider than a person, if they surround the sensor."""
    mask = np.zeros(len(xyz), np.bool_)
    above_sensor = xyz[:, 0] * up[0] + xyz[:, 1] * up[1] + xyz[:, 2] * up[2]
    elevated = (above_sensor > -0.85 * height).nonzero()[0]
    points, heights = xyz.take(elevated, axis=0), above_sensor[elevated]
    ranges, azimuths, _ = to_spherical(points)
    is_at_roof_height = (heights > -0.6 * height) & (heights < 0.1) & (ranges >= HOUSING_RADIUS)
    if not _surrounds_sensor(azimuths[is_at_roof_height]):
        return mask
    x, y = points[:, 0], points[:, 1]
    side = 2 * int(SEARCH_RADIUS / _CELL_SIZE) + 6
    rows, columns = ((v / f32(_CELL_SIZE) + side // 2).astype(np.intp) for v in (x, y))
    cells, cell = np.unique(rows * side + columns, return_inverse=True)
    min_z, max_z = _compute_bounds(cell, heights, len(cells))
    roots = np.arange(len(cells))
    _link_level_cells(cells, side, min_z, max_z, np.full(side * side, -1), roots)

    low, high = _compute_bounds(surface := roots[cell], heights, len(cells))
    inner, outer = _compute_bounds(surface, np.hypot(x, y), len(cells))
    extents = (np.subtract(*_compute_bounds(surface, v, len(cells))) for v in (x, y))
    is_roof = (np.hypot(*extents) > _MAX_PERSON_WIDTH) & (inner < 0.75 * height) & (outer < radius)
    is_roof &= (high < 0.1) & (low > -0.6 * height) & (high - low < 0.35 * height)
    if _surrounds_sensor(azimuths[is_roof[surface] & is_at_roof_height]):
        mask[elevated] = is_roof[surface]
    return mask


def _compute_bounds(groups: np.ndarray, values: np.ndarray, group_count: int) -> np.ndarray:
    """Return the minimum and the maximum (2, `group_count`) of each group's float32 `values`."""
    bounds = np.full((2, group_count), np.inf, f32)
    np.minimum.at(bounds[0], groups, values)
    np.minimum.at(bounds[1], groups, -values)
    bounds[1] *= -1
    return bounds


@kernel
def _link_level_cells(
    cells: np.ndarray,
    side: int,
    min_z: np.ndarray,
    max_z: np.ndarray,
    grid: np.ndarray,
    parents: np.ndarray,
) -> None:
    """Change `parents` from each cell's index to its surface's root. `grid` is filled with -1."""
    for i in range(len(cells)):
        if max_z[i] - min_z[i] < _MAX_CELL_THICKNESS:
            grid[cells[i]] = i
            for offset in (1, side - 1, side, side + 1):
                j = grid[cells[i] - offset]
                if j >= 0 and abs(max_z[i] + min_z[i] - max_z[j] - min_z[j]) < 2 * _MAX_CELL_RISE:
                    join_nodes(parents, find_root(parents, i), j)
    for i in range(len(cells)):
        parents[i] = find_root(parents, i)
