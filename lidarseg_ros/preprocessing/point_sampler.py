"""The input rows of point networks, from the current scan and the previous few."""

import numpy as np

from lidarseg_ros.geometry.transforms import transform_points
from lidarseg_ros.geometry.voxel_keys import downsample_points
from lidarseg_ros.model.metadata import ModelMetadata
from lidarseg_ros.model.point_input import (
    AGE,
    COLUMN,
    MAX_SAMPLED_POINTS,
    POINT_COLUMN_COUNT,
    RANGE,
    ROW,
    PointInputSpec,
    SampledPoints,
)
from lidarseg_ros.preprocessing.fixed_projection import compute_columns, compute_uniform_rows
from lidarseg_ros.preprocessing.normalisation import estimate_normalisation
from lidarseg_ros.scan_data import ScanData


class PointSampler:
    """Keeps `spec.scans` scans in the current ray frame. The oldest repeats for missing ones."""

    def __init__(self, spec: PointInputSpec, metadata: ModelMetadata) -> None:
        self._spec, self._metadata = spec, metadata
        self._history: list[np.ndarray] = []  # the newest first

    @property
    def has_full_history(self) -> bool:
        return len(self._history) >= self._spec.scans

    def sample_points(self, scan: ScanData, mask: np.ndarray | None = None) -> SampledPoints:
        """`mask` (N,) restricts the points of `scan` that are sampled."""
        normalisation = estimate_normalisation(scan, self._metadata.normalisation)
        valid = scan.pixels >= 0
        candidates = np.flatnonzero(valid if mask is None else valid & mask)
        xyz = scan.points[candidates, :3]
        kept, inverse = downsample_points(xyz, self._spec.voxel, MAX_SAMPLED_POINTS)
        point_rows, indices = np.full(len(valid), -1, np.int32), candidates[kept]
        point_rows[candidates] = inverse

        current, ranges = scan.points[indices], scan.spherical.range[indices]
        current[:, 3] = normalisation.map_intensities(np.nan_to_num(current[:, 3]), ranges)
        previous, self._history = self._history[: self._spec.scans - 1], [current]
        if scan.motion.previous_from_current is not None:
            step = np.linalg.inv(scan.motion.previous_from_current)
            self._history += [transform_points(cloud, step) for cloud in previous if len(cloud)]
        clouds = self._history + self._history[-1:] * (self._spec.scans - len(self._history))

        points = np.concatenate(clouds)
        rows = np.zeros((len(points), POINT_COLUMN_COUNT), np.float32)
        rows[:, RANGE], rows[:, 1:5] = np.linalg.norm(points[:, :3], axis=1), points
        rows[:, 3] = np.einsum("ij,j->i", points[:, :3], normalisation.up) + normalisation.z_offset
        rows[:, AGE] = np.repeat(np.arange(len(clouds)), [len(cloud) for cloud in clouds])
        rows[: len(indices), ROW], rows[: len(indices), COLUMN] = _get_coordinates(
            scan, indices, self._metadata
        )
        return SampledPoints(rows, point_rows, indices)


def _get_coordinates(
    scan: ScanData, indices: np.ndarray, metadata: ModelMetadata
) -> tuple[np.ndarray, np.ndarray]:
    """Return the fractional image row and column of the points at `indices`."""
    config, (_, azimuth, elevation) = metadata.projection, scan.spherical
    if config.fov and not config.rows_by_order:
        row = compute_uniform_rows(elevation[indices], config.height, config.fov)
    else:  # imported networks with `rows_by_order` count from the middle of a row
        offset = 0 if metadata.is_imported else 0.5
        row = scan.pixels[indices] // config.width + offset
    return row, compute_columns(azimuth[indices], config.width, config.rows_by_order)
