"""Estimation of the ray frame: the origin of a cloud's rays, and the axis that they rotate about.

Clouds often come in the vehicle's frame. Only in the ray frame do the beams form sharp peaks in
a histogram of elevations, so the search maximises that sharpness. It needs a cloud that is about
upright, with the sensor within a few metres of its origin.
"""

import math

import numpy as np

from lidarseg_ros.geometry.ground_plane import MIN_SENSOR_HEIGHT, GroundPlane, estimate_ground_plane
from lidarseg_ros.geometry.spherical import to_spherical
from lidarseg_ros.geometry.transforms import transform_points
from lidarseg_ros.runtime.jit import kernel
from lidarseg_ros.sensor.sampling import sample_by_hash

_MAX_LEVEL_TILT = math.radians(3)
_SAMPLE_SIZE, _MIN_SAMPLE_SIZE = 12_000, 500
_SECTORS, _BINS, _WINDOW = 8, 1600, 4  # bins of 0.07 degrees; half a window is one beam gap
_CANDIDATE_HEIGHTS = np.arange(0.3, 3.6, 0.04)
MIN_SHARPNESS = 0.5  # beams score 0.7 to 2; flat ground seen edge-on reaches 0.3
_MIN_SHARPNESS_GAIN = 0.3  # more than is gained by fitting motion-compensation blur
_STEPS = np.array([1, 1, 0.1, 0.01, 0.01])  # x, y, z in metres; two tilts in radians
_ALL_AXES = [3, 4, 0, 1, 2]


def estimate_ray_frame(points: np.ndarray, origin: tuple[float, ...] | None = None) -> np.ndarray:
    """Return the 4x4 transform from the cloud's frame to the ray frame. `origin` fixes x, y, z."""
    ground = estimate_ground_plane(points, min_depth=-0.5)
    on_ground = ground is not None and ground.height < MIN_SENSOR_HEIGHT
    start = np.zeros(5)
    if origin is not None:
        start[:3] = origin
    elif ground is not None and on_ground:
        start[2] = GroundPlane().depth - ground.depth  # the fallback for a ringless pattern
    sample = _sample_points(points)
    if len(sample) < _MIN_SAMPLE_SIZE:
        return _build_frame(start)

    starts = [start]
    if ground is not None and ground.tilt > _MAX_LEVEL_TILT:
        # Either the sensor is tilted, or only the frame that the cloud is given in.
        starts.append(np.r_[start[:3], math.atan(ground.slope_x), math.atan(ground.slope_y)])
    depth = (ground or GroundPlane()).depth
    candidates = [
        best for start in starts if origin is None and (best := _search_pose(sample, start, depth))
    ]
    if candidates:
        return _build_frame(max(candidates, key=lambda best: best[1])[0])
    return _build_frame(min(starts, key=lambda start: _compute_elevation_span(sample, start)))


def measure_sharpness(points: np.ndarray) -> float:
    """Return the beams' sharpness in ray-frame `points` (N, 4); see `MIN_SHARPNESS`."""
    sample = _sample_points(points)
    sample = sample[np.abs(sample[:, 2]) > 0.1]  # a plane seen edge-on is as sharp as a beam
    return _compute_sharpness(sample, np.zeros(5)) if len(sample) >= _MIN_SAMPLE_SIZE else 0.0


def refine_ray_frame(points: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the sharpest 4x4 frame near the frame of `points` (N, 4), and its sharpness."""
    sample = _sample_points(points)
    if len(sample) < _MIN_SAMPLE_SIZE:
        return np.eye(4), 0.0
    pose, sharpness = _refine_pose(sample, np.zeros(5), _ALL_AXES)
    return _build_frame(pose), sharpness


def _search_pose(
    sample: np.ndarray, start: np.ndarray, depth: float
) -> tuple[np.ndarray, float] | None:
    """The sharpest pose and its score; None if no pose shows beams."""
    upright, upright_score = _search_height(sample, start, depth)
    best = _refine_pose(sample, upright, _ALL_AXES)[0]
    best, score = _refine_pose(sample, _search_height(sample, best, depth)[0], _ALL_AXES)
    if score < upright_score + _MIN_SHARPNESS_GAIN:
        best, score = upright, upright_score
    if score < (start_score := _compute_sharpness(sample, start)) + 0.02:
        best, score = start, start_score
    return (best, score) if score > MIN_SHARPNESS else None


def _search_height(sample: np.ndarray, pose: np.ndarray, depth: float) -> tuple[np.ndarray, float]:
    """The sharpest pose straight above or below, and its score."""
    column = (np.r_[pose[:2], height - depth, pose[3:]] for height in _CANDIDATE_HEIGHTS)
    return _refine_pose(
        sample, max(column, key=lambda pose: _compute_sharpness(sample, pose)), axes=[2]
    )


def _sample_points(points: np.ndarray) -> np.ndarray:
    """Sample the valid points beyond the ego vehicle."""
    is_selected = (to_spherical(points).range > 0) & (np.hypot(points[:, 0], points[:, 1]) > 4)
    return sample_by_hash(points.compress(is_selected, axis=0), _SAMPLE_SIZE)


def _build_frame(pose: np.ndarray) -> np.ndarray:
    (sin_x, sin_y), (cos_x, cos_y) = np.sin(pose[3:]), np.cos(pose[3:])
    pitch = np.array([[cos_x, 0, sin_x], [0, 1, 0], [-sin_x, 0, cos_x]])
    roll = np.array([[1, 0, 0], [0, cos_y, sin_y], [0, -sin_y, cos_y]])
    frame = np.eye(4)
    frame[:3, :3] = roll @ pitch
    frame[:3, 3] = -frame[:3, :3] @ pose[:3]
    return frame


def _compute_elevation_span(sample: np.ndarray, pose: np.ndarray) -> float:
    elevations = to_spherical(transform_points(sample, _build_frame(pose))).elevation
    return float(np.ptp(np.quantile(elevations, [0.005, 0.995])))


def _refine_pose(sample: np.ndarray, pose: np.ndarray, axes: list[int]) -> tuple[np.ndarray, float]:
    """Pattern search with shrinking steps."""
    score = _compute_sharpness(sample, pose)
    for scale in (1, 0.4, 0.15, 0.05):
        steps = np.diag(_STEPS * scale)[axes]
        for _ in range(6):
            previous_score = score
            for step in (*steps, *-steps):
                if (step_score := _compute_sharpness(sample, pose + step)) > score:
                    pose, score = pose + step, step_score
            if score == previous_score:
                break
    return pose, score


def _compute_sharpness(sample: np.ndarray, pose: np.ndarray) -> float:
    _, azimuths, elevations = to_spherical(transform_points(sample, _build_frame(pose)))
    return _compute_contrast(azimuths, elevations, np.zeros((_SECTORS + 1) * _BINS, np.int32))


@kernel
def _compute_contrast(azimuths: np.ndarray, elevations: np.ndarray, counts: np.ndarray) -> float:
    """Mean log ratio of a point's bin to the bins around it, sector by sector.

    `counts` is a zeroed, flat histogram.
    """
    for i in range(len(azimuths)):
        row = int((elevations[i] / 2 + 0.5) * _BINS)
        if _WINDOW <= row < _BINS - _WINDOW:
            counts[int(max(azimuths[i] / (2 * np.pi) + 0.5, 0.0) * _SECTORS) * _BINS + row] += 1
    total = 0.0
    for index in range(_WINDOW, len(counts) - _WINDOW):
        if counts[index]:
            window_count = 0
            for offset in range(-_WINDOW, _WINDOW + 1):
                window_count += counts[np.uint64(index + offset)]
            # Exclude the point itself, or isolated points would count as peaks.
            total += counts[index] * math.log(
                counts[index] / (1 + (window_count - 1) / (2 * _WINDOW + 1))
            )
    return total / len(azimuths)
