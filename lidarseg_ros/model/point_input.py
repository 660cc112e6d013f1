"""The `sites` input of point networks: one float32 row of `POINT_COLUMN_COUNT` values per point."""

from typing import NamedTuple

import numpy as np

from lidarseg_ros.geometry.neighbours import find_nearest_neighbours

# FEATURES are range, x, y, z and intensity, as in the image input. ROW and COLUMN are image
# coordinates, from a pixel's corner. AGE counts scans back, and SAMPLE is the index in a batch.
FEATURES, XYZ = slice(0, 5), slice(1, 4)
RANGE, ROW, COLUMN, AGE, SAMPLE = 0, 5, 6, 7, 8
POINT_COLUMN_COUNT = 9
NEIGHBOUR_COUNT = 7
MAX_SAMPLED_POINTS = 160_000  # per scan; more than KITTI has
_SAMPLE_OFFSET = 10_000.0  # metres; beyond any LiDAR's range


class PointInputSpec(NamedTuple):
    """Which points a point network reads."""

    scans: int = 1  # the current scan and `scans - 1` previous ones
    voxel: float = 0.0  # one point per voxel of this size in metres; 0 keeps every point


class SampledPoints(NamedTuple):
    """The rows that a point network reads, and their relation to the N points of the scan."""

    rows: np.ndarray  # (M, POINT_COLUMN_COUNT), those of the current scan first
    point_rows: np.ndarray  # (N,) the row that represents each point, or -1
    point_indices: np.ndarray  # the point of each row of the current scan


def get_batch_positions(rows: np.ndarray) -> np.ndarray:
    """Return x, y, z with each sample of a batch offset, so that no search mixes two samples."""
    return rows[:, XYZ] + rows[:, SAMPLE, None] * np.array([_SAMPLE_OFFSET, 0, 0])


def find_point_neighbours(rows: np.ndarray) -> np.ndarray:
    """Return the `neighbours` input (M, NEIGHBOUR_COUNT) of an ONNX point network."""
    positions = get_batch_positions(rows)
    return find_nearest_neighbours(positions, positions, NEIGHBOUR_COUNT)[1]
