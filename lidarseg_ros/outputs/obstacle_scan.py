"""The obstacles of a scan as a sensor_msgs/LaserScan: the nearest one at each bearing."""

import math
from array import array

import numpy as np

from lidarseg_ros.io.messages import Message, MessageBuilder
from lidarseg_ros.runtime.jit import kernel

BEARING_COUNT = 720
MAX_RANGE = 100.0  # metres
_INCREMENT = 2 * math.pi / BEARING_COUNT
_MIN_LEVEL_COSINE = math.cos(math.radians(10))
_MAX_SENSOR_OFFSET = 5.0  # metres from a frame's origin; with more, it is not the vehicle's frame
_QUADRANT_STEPS = 4096  # rounds a bearing by at most 0.03 degrees
_HALF_STEPS = 2 * _QUADRANT_STEPS + 2  # of half a turn; the last allows for rounding
_FREE, _UNSEEN = np.float32(1e9), np.float32(2e9)  # above every squared range


def _build_bearing_table() -> np.ndarray:
    """Return the bearing's index for each step of x / (|x| + |y|): for y >= 0, then y < 0."""
    x = (np.arange(_HALF_STEPS) + 0.5) / _QUADRANT_STEPS - 1
    angles = np.arctan2(abs(1 - abs(x)), x) * [[1], [-1]]
    return (np.rint((angles + math.pi) / _INCREMENT) % BEARING_COUNT).astype(np.uint16).ravel()


_BEARING_TABLE = _build_bearing_table()


def is_level_at_sensor(level_from_cloud: np.ndarray) -> bool:
    """Return whether the cloud's x-y plane is about level, and its origin near the sensor."""
    is_near = math.hypot(*level_from_cloud[:2, 3]) <= _MAX_SENSOR_OFFSET
    return is_near and bool(abs(level_from_cloud[2, 2]) >= _MIN_LEVEL_COSINE)


def compute_ranges(
    points: np.ndarray, frame_from_cloud: np.ndarray, is_obstacle: np.ndarray, is_ground: np.ndarray
) -> np.ndarray:
    """Return (BEARING_COUNT,) float32 distances in the x-y plane of a frame, from a bearing of -pi.

    A bearing without an obstacle has infinity if it has ground, and otherwise NaN. `points` is
    (N, 4), `frame_from_cloud` 4x4, and the masks are (N,).
    """
    entries = frame_from_cloud.astype(points.dtype).reshape(-1)
    steps, squares = np.empty(len(points), np.uint16), np.empty(len(points), np.float32)
    minima = np.full(BEARING_COUNT, _UNSEEN)
    _find_minima(points.reshape(-1), entries, is_obstacle, is_ground, steps, squares, minima)
    minima[minima == _FREE] = np.inf
    minima[minima == _UNSEEN] = np.nan
    return np.sqrt(minima)


def load_kernel() -> None:
    """Load or compile the kernel, so that the first message is not late."""
    compute_ranges(np.zeros((1, 4), np.float32), np.eye(4), np.zeros(1, bool), np.zeros(1, bool))


def build_laser_scan(builder: MessageBuilder, header: Message, ranges: np.ndarray) -> Message:
    return builder.build_message(
        "sensor_msgs/LaserScan",
        header=header,
        angle_min=-math.pi,
        angle_max=math.pi - _INCREMENT,
        angle_increment=_INCREMENT,
        time_increment=0.0,
        scan_time=0.0,
        range_min=0.0,
        range_max=MAX_RANGE,
        ranges=builder.wrap_array(array("f", ranges.tobytes())),
        intensities=builder.wrap_array(array("f")),
    )


@kernel
def _find_minima(
    values: np.ndarray,
    m: np.ndarray,
    is_obstacle: np.ndarray,
    is_ground: np.ndarray,
    steps: np.ndarray,
    squares: np.ndarray,
    minima: np.ndarray,
) -> None:
    """Lower `minima` to each bearing's squared range. `steps` and `squares` are (N,) buffers."""
    xx, xy, xz, xw, yx, yy, yz, yw = m[0], m[1], m[2], m[3], m[4], m[5], m[6], m[7]
    scale = np.float32(_QUADRANT_STEPS)
    for i in range(len(steps)):  # without a branch, so that it is vectorised
        x = np.float32(xx * values[4 * i] + xy * values[4 * i + 1] + xz * values[4 * i + 2] + xw)
        y = np.float32(yx * values[4 * i] + yy * values[4 * i + 1] + yz * values[4 * i + 2] + yw)
        square = x * x + y * y
        is_valid = (square > 0) & (square < np.float32(MAX_RANGE**2))  # false for NaN
        step = x / (abs(x) + abs(y)) * scale + scale
        step += np.float32(_HALF_STEPS) if y < 0 else np.float32(0)
        steps[i] = np.int32(step if is_valid else np.float32(0))
        square = square if is_obstacle[i] else _FREE
        squares[i] = square if is_valid & (is_obstacle[i] | is_ground[i]) else _UNSEEN
    for i in range(len(steps)):
        bearing = _BEARING_TABLE[steps[i]]
        minima[bearing] = min(minima[bearing], squares[i])
