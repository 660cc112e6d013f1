"""Free-space tests: a point where another scan's rays passed through has moved."""

from typing import NamedTuple

import numpy as np

from lidarseg_ros.geometry.poses import invert_pose
from lidarseg_ros.geometry.projection import ImageGrid, RangeImage
from lidarseg_ros.geometry.spherical import f32
from lidarseg_ros.runtime.jit import kernel

_RANGE_MARGIN, _RANGE_MARGIN_SLOPE = 0.2, 0.005  # metres, and metres per metre of range


class FreeSpace(NamedTuple):
    """The space that one scan saw to be empty."""

    grid: ImageGrid
    free_range: np.ndarray  # (H*W,) float32 metres up to which a pixel is empty; 0 if unknown
    local_from_rays: np.ndarray  # (4, 4), like its inverse
    rays_from_local: np.ndarray

    @classmethod
    def from_image(cls, image: RangeImage, local_from_rays: np.ndarray) -> "FreeSpace":
        ranges = image.range.reshape(-1, image.grid.width)
        free_range, buffers = (
            np.empty_like(ranges),
            np.empty((len(ranges) + 1, ranges.shape[1]), f32),
        )
        padded = np.concatenate([ranges[:, -1:], ranges, ranges[:, :1]], axis=1)
        _erode_ranges(padded, buffers, free_range)
        return cls(image.grid, free_range.ravel(), local_from_rays, invert_pose(local_from_rays))

    def find_receded_pixels(
        self, points: np.ndarray, local_from_points: np.ndarray, max_distance: float
    ) -> np.ndarray:
        """Return the pixels whose surface is behind earlier `points`, within `max_distance`."""
        pixels, clearances = self._measure_clearances(points, local_from_points)
        return pixels[(clearances > 0) & (clearances < max_distance)]

    def contains_points(self, points: np.ndarray, local_from_points: np.ndarray) -> np.ndarray:
        """Return (N,) bool for float32 `points` (N, 4)."""
        return self._measure_clearances(points, local_from_points)[1] > 0

    def _measure_clearances(
        self, points: np.ndarray, local_from_points: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each point's pixel, and how far the free space extends behind the point."""
        _, ranges, pixels = self.grid.project_points(
            points, self.rays_from_local @ local_from_points
        )
        return pixels, self.free_range.take(pixels) - ranges


@kernel
def _erode_ranges(padded: np.ndarray, minima: np.ndarray, result: np.ndarray) -> None:
    """Take the minimum over 3 columns, and over the nearest returns above and below each pixel.

    Rays on all sides must pass a point, or the edges of static objects would count as moving.
    `padded` is (H, W + 2), `result` (H, W), and `minima` (H + 1, W) is scratch space.
    """
    height, width = result.shape
    unknown, zero, carried = f32(np.inf), f32(0), minima[height]
    for column in range(width):
        carried[column] = zero  # nothing is known above the highest return
    for row in range(height):
        for column in range(width):
            nearest = unknown
            for offset in range(3):
                distance = padded[row, column + offset]
                nearest = distance if zero < distance < nearest else nearest
            minima[row, column], result[row, column] = nearest, min(nearest, carried[column])
            carried[column] = nearest if nearest < unknown else carried[column]
    for column in range(width):
        carried[column] = zero
    for row in range(height - 1, -1, -1):
        for column in range(width):
            nearest, own = min(result[row, column], carried[column]), minima[row, column]
            result[row, column] = nearest * f32(1 - _RANGE_MARGIN_SLOPE) - f32(_RANGE_MARGIN)
            carried[column] = own if own < unknown else carried[column]
