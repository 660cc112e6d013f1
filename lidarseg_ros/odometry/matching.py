"""Pixel correspondences between consecutive range images."""

import numpy as np

from lidarseg_ros.geometry.projection import RangeImage
from lidarseg_ros.scan_data import ScanData

_MAX_DISTANCE = 0.2, 0.008  # metres, and metres per metre of range, since pixels grow with range


def match_pixels(
    image: RangeImage, previous: RangeImage, previous_from_current: np.ndarray
) -> np.ndarray:
    """Return each pixel's previous pixel; -1 if it is empty, was occluded or has moved."""
    points, _, pixels = previous.grid.project_points(image.points, previous_from_current)
    return previous.find_nearest_pixels(points, pixels, _MAX_DISTANCE)


def build_motion_image(scan: ScanData, matches: np.ndarray | None = None) -> np.ndarray | None:
    """Return (3, H, W) of `MOTION_CHANNELS`: the offset to each pixel's match, or zeros.

    It is None at a discontinuity. `matches` replaces those of `scan`.
    """
    if scan.motion.discontinuity:
        return None
    height, width, _ = scan.image.grid
    rows, columns = np.divmod(
        (scan.matches if matches is None else matches).reshape(-1, width), width
    )
    column_offsets = (columns - np.arange(width, dtype=np.int32) + width // 2) % width - width // 2
    row_offsets, is_matched = rows - np.arange(height, dtype=np.int32)[:, None], rows >= 0
    return np.array([column_offsets * is_matched, row_offsets * is_matched, is_matched], np.float32)
