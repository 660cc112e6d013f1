"""Spatio-temporal neighbourhoods among the `sites` (M, 9) of aligned scans, in metres."""

import numpy as np

from lidarseg_ros.geometry.neighbours import find_nearest_neighbours, sample_farthest_in_groups
from lidarseg_ros.geometry.voxel_keys import pack_voxel_keys
from lidarseg_ros.model.point_input import AGE, get_batch_positions

_TILE_SIZE = 16.0  # metres: sampling is quadratic within a tile
_FLOW_ITERATIONS, _FLOW_NEIGHBOURS, _MAX_FLOW = 3, 8, 2.0


def sample_farthest_points(sites: np.ndarray, downsampling_ratio: int) -> np.ndarray:
    """Return the indices that farthest-point sampling keeps, over all scans."""
    positions = get_batch_positions(sites)
    tiles = np.floor(positions / _TILE_SIZE + 0.5)
    return sample_farthest_in_groups(
        positions - tiles * _TILE_SIZE, pack_voxel_keys(tiles), downsampling_ratio
    )


def estimate_scene_flow(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return the flow (N, 3) from `start` to `end`: local ICP, averaged over neighbours."""
    flow, neighbours = (
        np.zeros_like(start),
        find_nearest_neighbours(start, start, _FLOW_NEIGHBOURS)[1],
    )
    for _ in range(_FLOW_ITERATIONS):
        distance, match = find_nearest_neighbours(end, start + flow, 1)
        flow = np.where(distance < _MAX_FLOW, end[match[:, 0]] - start, 0)[neighbours].mean(axis=1)
    return flow


def group_points(
    sites: np.ndarray,
    centres: np.ndarray,
    radius: float,
    count: int,
    scans: int,
    growth: float | None,
) -> np.ndarray:
    """Return indices (centres, scans * count): the nearest within `radius` in each scan.

    Missing neighbours repeat the centre. The radius grows by `growth` per scan of age difference;
    with None, the ball follows the scene flow. With `scans` 1, only the centre's scan is searched.
    """
    positions, ages = get_batch_positions(sites), sites[:, AGE].astype(int)
    frames = [np.flatnonzero(ages == age) for age in range(ages.max() + 1)]
    members = np.tile(centres[:, None, None], (1, scans, count))
    for centre_age in np.unique(ages[centres]):
        centre_rows = np.flatnonzero(ages[centres] == centre_age)
        for age_range in (
            (range(centre_age, len(frames)), range(centre_age, -1, -1))
            if scans > 1
            else ([centre_age],)
        ):
            ball_centres, previous_frame = positions[centres[centre_rows]], None
            for age in age_range:
                if not len(frames[age]):
                    continue
                frame = positions[frames[age]]
                if growth is None and previous_frame is not None:
                    anchors = find_nearest_neighbours(previous_frame, ball_centres, 1)[1][:, 0]
                    flow = estimate_scene_flow(previous_frame, frame)
                    ball_centres = ball_centres + flow[anchors]
                distance, nearest = find_nearest_neighbours(frame, ball_centres, count)
                is_inside = distance <= radius + (growth or 0) * abs(age - centre_age)
                members[centre_rows, age % scans] = np.where(
                    is_inside, frames[age][nearest], centres[centre_rows, None]
                )
                previous_frame = frame
    return members.reshape(len(centres), -1)
