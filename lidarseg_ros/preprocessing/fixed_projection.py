"""The fixed projections that published checkpoints were trained with."""

import numpy as np

from lidarseg_ros.geometry.projection import ImageGrid, build_range_image
from lidarseg_ros.geometry.spherical import BIN_ELEVATIONS, Spherical
from lidarseg_ros.model.metadata import ProjectionConfig
from lidarseg_ros.scan_data import ScanData


def compute_uniform_rows(
    elevation: np.ndarray, height: int, fov: tuple[float, float]
) -> np.ndarray:
    """Return fractional rows. `elevation` is in radians; `fov`, bottom and top, in degrees."""
    bottom, top = (float(np.radians(edge)) for edge in fov)
    return np.clip((1 - (elevation - bottom) / (top - bottom)) * height, 0, height - 0.001)


def compute_columns(azimuth: np.ndarray, width: int, rows_by_order: bool) -> np.ndarray:
    offset = 0.001 * rows_by_order  # as in RangeViT
    return np.clip(0.5 * (1 - azimuth / np.pi) * width + offset, 0, width - 0.001)


def apply_fixed_projection(scan: ScanData, config: ProjectionConfig) -> None:
    """Reproject `scan` if `config` has `fov`. Angles are exact: such networks notice one pixel."""
    if config.fov is None:
        return
    fov, rows_by_order = config.fov, config.rows_by_order
    height, width, bin_rows = scan.image.grid
    valid = scan.pixels >= 0
    xyz = np.where(valid[:, None], scan.points[:, :3], np.float32(1))
    distance = np.linalg.norm(xyz, axis=1)
    azimuth, elevation = np.arctan2(xyz[:, 1], xyz[:, 0]), np.arcsin(xyz[:, 2] / distance)
    if not rows_by_order:
        row = compute_uniform_rows(elevation, height, fov).astype(np.int32)
        bin_rows = compute_uniform_rows(np.radians(BIN_ELEVATIONS), height, fov).astype(np.int32)
    elif ordered_rows := _assign_rows_by_order(azimuth, elevation, valid, height):
        row, bin_rows = ordered_rows
    else:  # our own projection also gives each beam a row
        row = scan.pixels // width
    column = compute_columns(azimuth, width, rows_by_order).astype(np.int32)
    pixels = np.where(valid, row * width + column, np.int32(-1))
    spherical = Spherical(distance * valid, azimuth * valid, elevation * valid)
    # Break ties between equal ranges by numpy's sort, as the published code does.
    order, source = np.argsort(distance)[::-1], np.full(height * width + 1, -1)
    source[pixels[order]] = order
    visible_pixels = np.where(source[pixels] == np.arange(len(pixels)), pixels, np.int32(-1))
    image = build_range_image(
        scan.points, spherical.range, visible_pixels, ImageGrid(height, width, bin_rows)
    )
    scan.spherical, scan.image, scan.pixels = spherical, image, pixels


def _assign_rows_by_order(
    azimuth: np.ndarray, elevation: np.ndarray, valid: np.ndarray, height: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the row of each point and elevation bin, if the cloud is ordered by beam."""
    revolutions = azimuth[valid] / (2 * np.pi) % 1
    beam = np.cumsum(
        np.r_[0, (revolutions[1:] < 0.2) & (revolutions[:-1] > 0.8)][: len(revolutions)],
        dtype=np.int32,
    )
    if not len(beam) or not height - 2 <= beam[-1] <= height + 2:
        return None
    beam = np.minimum(beam, height - 1)
    means = np.degrees(np.bincount(beam, elevation[valid]) / np.bincount(beam))
    if np.mean(np.diff(means) < 0) < 0.8:
        return None
    row = np.zeros(len(valid), np.int32)
    row[valid] = beam
    return row, np.abs(BIN_ELEVATIONS[:, None] - means).argmin(axis=1).astype(np.int32)
