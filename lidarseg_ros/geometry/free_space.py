"""Free-space tests: a point where another scan's rays passed through has moved."""

from typing import NamedTuple

import numpy as np

from lidarseg_ros.geometry.poses import invert_pose
from lidarseg_ros.geometry.projection import ImageGrid, RangeImage
from lidarseg_ros.geometry.spherical import f32
from lidarseg_ros.runtime.jit import kernel

_RANGE_MARGIN, _RANGE_MARGIN_SLOPE = 0.2, 0.005  # metres, and metres per metre of range
# Metres: by which a surface may be lower than the gap between two beams, and by which a beam may
# pass above or below the point that it hit from the other position.
_GAP_TOLERANCE, _MAX_BEAM_SHIFT = 0.1, 0.03


class FreeSpace(NamedTuple):
    """The space that one scan saw to be empty."""

    grid: ImageGrid
    free_range: np.ndarray  # (H*W,) float32 metres up to which a pixel is empty; 0 if unknown
    beam_gaps: np.ndarray  # (H,) float32 radians from each row to the adjacent beams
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
        gaps = np.empty((2, len(ranges)), f32)
        _measure_beam_gaps(image.points, ranges, image.beam_steps, gaps[0], gaps[1])
        poses = local_from_rays, invert_pose(local_from_rays)
        return cls(image.grid, free_range.ravel(), gaps[1], *poses)

    def contains_points(self, points: np.ndarray, local_from_points: np.ndarray) -> np.ndarray:
        """Return (N,) bool for float32 `points` (N, 4)."""
        matrix = self.rays_from_local @ local_from_points
        _, ranges, pixels = self.grid.project_points(points, matrix)
        return self.free_range.take(pixels) > ranges

    def measure_clearances(
        self, surfaces: np.ndarray, local_from_rays: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the pixel of each of `surfaces`, and how far the free space extends behind it.

        `surfaces` (N, 4) are points in another scan's ray frame, each with the vertical extent of
        its surface. One that may have fitted between this scan's beams has a clearance of 0, and
        one outside this scan's view has NaN.
        """
        matrix = self.rays_from_local @ local_from_rays
        moved, ranges, pixels = self.grid.project_points(surfaces, matrix)
        _subtract_ranges(surfaces, moved, pixels, self.free_range, self.beam_gaps, ranges)
        return pixels, ranges


@kernel
def _measure_beam_gaps(
    points: np.ndarray, ranges: np.ndarray, steps: np.ndarray, sines: np.ndarray, gaps: np.ndarray
) -> None:
    """`ranges` is (H, W), `steps` is `RangeImage.beam_steps`, and `sines` (H,) is scratch space."""
    height, width = ranges.shape
    for row in range(height):
        z = total = f32(0)
        for column in range(0, width, 2):
            z, total = z + points[row * width + column, 2], total + ranges[row, column]
        sines[row] = z / total  # NaN for an empty row
    for row in range(height):
        gaps[row] = 0
        for side in range(2):
            gap = abs(sines[row + steps[row, side] // width] - sines[row])
            gaps[row] = gap if gap > gaps[row] else gaps[row]
        if gaps[row] == 0 and row:  # an empty row is within the gap below the row above
            gaps[row] = gaps[row - 1]


@kernel
def _subtract_ranges(
    surfaces: np.ndarray,
    moved: np.ndarray,
    pixels: np.ndarray,
    free_range: np.ndarray,
    gaps: np.ndarray,
    ranges: np.ndarray,
) -> None:
    """Replace `ranges` by the clearances of `FreeSpace.measure_clearances`."""
    width = len(free_range) // len(gaps)
    for i in range(len(ranges)):
        distance = ranges[i]
        ranges[i] = free_range[pixels[i]] - distance if free_range[pixels[i]] > 0 else np.nan
        if ranges[i] > 0 and gaps[pixels[i] // width] * distance > surfaces[i, 3] + _GAP_TOLERANCE:
            x, y, z = surfaces[i, 0], surfaces[i, 1], surfaces[i, 2]
            if abs(moved[i, 2] - z * distance / np.sqrt(x * x + y * y + z * z)) > _MAX_BEAM_SHIFT:
                ranges[i] = 0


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
