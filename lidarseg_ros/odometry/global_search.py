"""Registration without an initial guess: correlative scan matching (Olson, 2009), then ICP."""

import math

import numpy as np

from lidarseg_ros.geometry.poses import integrate_twist
from lidarseg_ros.geometry.transforms import transform_points
from lidarseg_ros.odometry.registration import Registration, count_votes, evaluate_pose, refine_pose
from lidarseg_ros.odometry.surfaces import SurfaceSamples, find_elevated_pixels
from lidarseg_ros.runtime.jit import kernel
from lidarseg_ros.scan_data import ScanData

_GRID_SIZE, _MAX_SHIFT = 256, 24  # cells of `SurfaceSamples.voxel_size`
_YAW_STEP = 2  # degrees
_MAX_POINT_COUNT = 250  # scores are uint8
_HYPOTHESIS_SAMPLE_COUNT = 400
_PEAK_COUNT, _PEAK_RADIUS = 3, 2  # hypotheses that ICP refines; cells between them


def search_pose(samples: SurfaceSamples, target: ScanData, max_yaw: int) -> Registration:
    """Find the samples' pose in `target`, among the planar motions up to `max_yaw` degrees."""
    yaws = np.radians(np.arange(-max_yaw, max_yaw + 1, _YAW_STEP))
    up, cell_size = target.ground.up, samples.voxel_size
    level_from_rays = integrate_twist(np.array([up[1], -up[0], 0, 0, 0, 0]))
    cells_from_rays = level_from_rays / cell_size
    upright = samples.points[np.abs(samples.normals @ up) < 0.7]
    # Rows as long as the grid's make each point's update one contiguous loop, which uses SIMD.
    scores = np.zeros((len(yaws), 2 * _MAX_SHIFT, _GRID_SIZE), np.uint8)
    _correlate_points(
        transform_points(upright[:: len(upright) // _MAX_POINT_COUNT + 1].copy(), cells_from_rays),
        transform_points(target.image.points[find_elevated_pixels(target)], cells_from_rays),
        yaws,
        np.zeros(_GRID_SIZE**2, np.uint8),
        scores.reshape(len(yaws), -1),
    )
    scores = scores[:, :, : 2 * _MAX_SHIFT]
    peaks, best = scores.max(axis=0), _refine_hypothesis(samples, target, np.eye(4))
    for _ in range(_PEAK_COUNT):
        row, column = divmod(int(peaks.argmax()), peaks.shape[1])
        if not peaks[row, column]:
            break
        pose = integrate_twist(np.array([0, 0, yaws[scores[:, row, column].argmax()], 0, 0, 0]))
        pose[:2, 3] = cell_size * (row - _MAX_SHIFT), cell_size * (column - _MAX_SHIFT)
        pose = level_from_rays.T @ pose @ level_from_rays
        pose[:3, 3] -= samples.unconstrained.T @ samples.unconstrained @ pose[:3, 3]
        candidate = _refine_hypothesis(samples, target, pose)
        best = select_hypothesis(samples, best, candidate)
        top, left = max(row - _PEAK_RADIUS, 0), max(column - _PEAK_RADIUS, 0)
        peaks[top : row + _PEAK_RADIUS + 1, left : column + _PEAK_RADIUS + 1] = 0
    return refine_pose(samples, target, best.target_from_source)


def _refine_hypothesis(samples: SurfaceSamples, target: ScanData, pose: np.ndarray) -> Registration:
    pose = refine_pose(
        samples.select_subset(_HYPOTHESIS_SAMPLE_COUNT), target, pose
    ).target_from_source
    return evaluate_pose(samples, target, pose)


def select_hypothesis(
    samples: SurfaceSamples, first: Registration, second: Registration
) -> Registration:
    """Select by votes. If traffic splits them about evenly, select by the inlier ratio."""
    for_first, for_second = map(len, count_votes(samples, first, second))
    if abs(for_first - for_second) < 0.2 * (for_first + for_second):
        return first if first.inlier_ratio >= second.inlier_ratio else second
    return second if for_second > for_first + 1 else first


@kernel
def _correlate_points(
    source: np.ndarray,
    target: np.ndarray,
    yaws: np.ndarray,
    occupied: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Count the `source` points in cells that `target` occupies, by yaw, x shift and y shift.

    `occupied` is a zeroed, flat grid.
    """
    centre = _GRID_SIZE // 2
    for i in range(len(target)):
        if max(abs(target[i, 0]), abs(target[i, 1])) < centre - 1:
            occupied[int(target[i, 0] + centre) * _GRID_SIZE + int(target[i, 1] + centre)] = 1
    for index in range(len(yaws)):
        cos, sin = math.cos(yaws[index]), math.sin(yaws[index])
        for i in range(len(source)):
            x, y = cos * source[i, 0] - sin * source[i, 1], sin * source[i, 0] + cos * source[i, 1]
            if max(abs(x), abs(y)) < centre - _MAX_SHIFT - 1:
                corner = (int(x + centre) - _MAX_SHIFT) * _GRID_SIZE + int(y + centre) - _MAX_SHIFT
                for cell in range(scores.shape[1]):
                    scores[index, cell] += occupied[np.uint64(corner + cell)]
