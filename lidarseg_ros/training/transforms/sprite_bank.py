"""Depth images (sprites) of labelled objects, extracted once from the recorded scans."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components
from scipy.spatial import cKDTree

from lidarseg_ros.runtime.jit import allocating_kernel
from lidarseg_ros.training.parallel import map_in_forks
from lidarseg_ros.training.sources import ScanPool
from lidarseg_ros.training.targets import Scan, get_target_rows
from lidarseg_ros.training.transforms.base import select_points
from lidarseg_ros.training.transforms.channels import NormaliseIntensity
from lidarseg_ros.training.transforms.rays import estimate_beam_spacing

CELL_SIZE = 0.025  # metres
_MAX_SCAN_COUNT, _MAX_SPRITES_PER_SCAN = 2000, 6  # the latter for each group
_VOXEL_SIZE = 0.25
_MIN_FALSE_POSITIVE_COUNT, _NEGATIVE_RADIUS = 3, 0.8  # pixels; metres
_MIN_POINT_COUNT, _MIN_HEIGHT, _MAX_CLEARANCE, _MAX_LENGTH = 20, 0.7, 0.5, 13.0


class Sprite(NamedTuple):
    """An object projected onto the vertical plane through its centre, facing the sensor. Metres."""

    grid: np.ndarray  # (columns, rows) index of the point in each cell, or -1
    corner: np.ndarray  # (2,) lateral offset and height above the ground of cell (0, 0)
    depths: np.ndarray  # (N,) behind the plane
    intensities: np.ndarray  # (N,) normalised
    targets: np.ndarray  # (N,)
    extent: np.ndarray  # (3,) half depth, half width and height
    distance: float  # at which it was recorded
    resolution: float  # between the beams that sampled it


class HardNegativeMiner(Protocol):
    """Finds the points that a model takes for one of `class_names`, rightly or not."""

    class_names: Sequence[str]

    def find_positives(self, scan: Scan, random: np.random.Generator) -> Scan: ...


def build_sprite_banks(
    pool: ScanPool,
    groups: Sequence[list[int]],
    is_ground: np.ndarray,
    normalise: NormaliseIntensity,
    miner: HardNegativeMiner | None = None,
) -> list[list[Sprite]]:
    """The sprites of each group of target rows and, as a last group, the miner's negatives."""

    def extract_sprites(index: int) -> list[list[Sprite]]:
        original, instance_ids, is_verified = pool.recorded_scans[index].read_instances()
        rows, random = get_target_rows(original.targets), np.random.default_rng(index)
        ground = original.points[::7][is_ground[rows[::7]], :3]
        candidates = np.flatnonzero(is_verified & ~is_ground[rows])
        scan, spacing = normalise(original), estimate_beam_spacing(original)
        instances: list[list[np.ndarray]] = []
        for group in groups:
            selected = candidates[np.isin(rows[candidates], group)]
            parts = _split_instances(scan.points[selected], instance_ids[selected])
            instances.append([selected[part] for part in parts])
        if miner:
            is_negative = pool.targets.build_exclusion_mask(miner.class_names) & ~is_ground
            positives = miner.find_positives(original, random)
            instances.append([*_find_negative_instances(scan, positives, is_negative)])
        sampled = (
            [group[choice] for choice in random.permutation(len(group))[:_MAX_SPRITES_PER_SCAN]]
            for group in instances
        )
        return [
            [
                sprite
                for indices in group
                if len(ground)
                and (sprite := build_sprite(Scan(*(x[indices] for x in scan)), ground, spacing))
            ]
            for group in sampled
        ]

    indices = range(0, pool.recorded_count, pool.recorded_count // _MAX_SCAN_COUNT + 1)
    banks: list[list[Sprite]] = [[] for _ in range(len(groups) + bool(miner))]
    for scan_sprites in map_in_forks(extract_sprites, indices):
        for bank, sprites in zip(banks, scan_sprites, strict=True):
            bank += sprites
    return banks


def _find_negative_instances(
    scan: Scan, positives: Scan, is_negative: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the indices of the negative points in a cylinder around each false positive."""
    points = positives.points[is_negative[get_target_rows(positives.targets)]]
    candidates = np.flatnonzero(is_negative[get_target_rows(scan.targets)])
    xy = scan.points[candidates, :2]
    for cluster in _split_instances(points, np.zeros(len(points)), _MIN_FALSE_POSITIVE_COUNT):
        indices = candidates[
            np.hypot(*(xy - points[cluster, :2].mean(axis=0)).T) < _NEGATIVE_RADIUS
        ]
        if len(indices) >= _MIN_POINT_COUNT:
            yield indices


def build_sprite(instance: Scan, ground: np.ndarray, beam_spacing: float) -> Sprite | None:
    """None unless the object stands on one of the `ground` points (M, 3) and has a usable size."""
    points, centre = instance.points, instance.points[:, :2].mean(axis=0)
    distance, gaps = float(np.hypot(*centre)), np.hypot(*(ground[:, :2] - centre).T)
    if distance < 3 or gaps.min() > 3:
        return None
    ground_z = ground[gaps.argmin(), 2]
    x, y = points[:, :2] @ centre / distance, points[:, :2] @ [-centre[1], centre[0]] / distance
    if x.min() < 2 or max(np.ptp(x), np.ptp(y)) > _MAX_LENGTH or np.ptp(points[:, 2]) < _MIN_HEIGHT:
        return None
    if abs(points[:, 2].min() - ground_z) > _MAX_CLEARANCE:
        return None
    if max(np.ptp(x), np.ptp(y)) > 2.5:  # a vehicle's box label also covers the road below it
        is_raised = points[:, 2] > min(ground_z + 0.2, points[:, 2].max() - 0.1)
        instance, x, y = select_points(instance, is_raised), x[is_raised], y[is_raised]
        points = instance.points
    projected = np.column_stack([y * distance / x, points[:, 2] * distance / x - ground_z])
    azimuth_step = 0.0036 if beam_spacing < 0.01 else 0.0062
    radii = np.maximum(0.62 * distance * np.array([azimuth_step, beam_spacing]), CELL_SIZE)
    corner = projected.min(axis=0) - radii
    grid = _rasterise((projected - corner) / CELL_SIZE, radii / CELL_SIZE)
    depths, resolution = (x - distance).astype(np.float32), beam_spacing * distance
    width, height = corner + CELL_SIZE * np.array(grid.shape)
    extent = np.array([np.abs(depths).max(), max(-corner[0], width), height])
    return Sprite(
        grid, corner, depths, points[:, 3].copy(), instance.targets, extent, distance, resolution
    )


def _split_instances(
    points: np.ndarray, instance_ids: np.ndarray, min_count: int = _MIN_POINT_COUNT
) -> Iterator[np.ndarray]:
    """Point indices of each instance: by id, or by connected voxels where the id is 0."""
    if len(points) < min_count:
        return
    components, without_id = instance_ids.astype(np.int64), np.flatnonzero(instance_ids == 0)
    if len(without_id):
        voxels = np.floor(points[without_id, :3] / _VOXEL_SIZE).astype(np.int64)
        keys = voxels @ [1 << 40, 1 << 20, 1]
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        pairs = cKDTree(voxels[first]).query_pairs(2.1, output_type="ndarray").T
        graph = coo_matrix((np.ones(pairs.shape[1]), tuple(pairs)), (len(first), len(first)))
        components[without_id] = -1 - connected_components(graph, directed=False)[1][inverse]
    values, counts = np.unique(components, return_counts=True)
    for value in values[counts >= min_count]:
        yield np.flatnonzero(components == value)


@allocating_kernel
def _rasterise(cells: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """For each cell, the index of the nearest of the points (N, 2) within `radii`, or -1."""
    shape = int(cells[:, 0].max() + radii[0]) + 1, int(cells[:, 1].max() + radii[1]) + 1
    grid, gaps = np.full(shape, -1, np.int32), np.full(shape, np.inf)
    for i in range(len(cells)):
        u, v = cells[i, 0], cells[i, 1]
        for column in range(max(int(u - radii[0] + 0.5), 0), int(u + radii[0] + 0.5)):
            for row in range(max(int(v - radii[1] + 0.5), 0), int(v + radii[1] + 0.5)):
                gap = ((column + 0.5 - u) / radii[0]) ** 2 + ((row + 0.5 - v) / radii[1]) ** 2
                if gap < gaps[column, row]:
                    grid[column, row], gaps[column, row] = i, gap
    return grid
