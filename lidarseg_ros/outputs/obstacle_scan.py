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
_QUADRANT_STEPS = 4096  # rounds a bearing by at most 0.015 degrees


def _build_bearing_table() -> np.ndarray:
    """Return the bearing's index for each step of x / (|x| + |y|): for y >= 0, and for y < 0."""
    x = (np.arange(2 * _QUADRANT_STEPS + 1) + 0.5) / _QUADRANT_STEPS - 1
    angles = np.arctan2(abs(1 - abs(x)), x) * [[1], [-1]]
    return (np.rint((angles + math.pi) / _INCREMENT) % BEARING_COUNT).astype(np.uint16)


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
    squares = np.full(BEARING_COUNT, np.nan, np.float32)
    matrix = np.ascontiguousarray(frame_from_cloud, np.float64)
    _find_nearest_obstacles(points, matrix, is_obstacle, is_ground, _BEARING_TABLE, squares)
    return np.sqrt(squares)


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
def _find_nearest_obstacles(
    points: np.ndarray,
    matrix: np.ndarray,
    is_obstacle: np.ndarray,
    is_ground: np.ndarray,
    bearing_table: np.ndarray,
    squares: np.ndarray,
) -> None:
    """Lower `squares`, which starts as NaN, to each bearing's squared range."""
    xx, xy, xz, xw = matrix[0, 0], matrix[0, 1], matrix[0, 2], matrix[0, 3]
    yx, yy, yz, yw = matrix[1, 0], matrix[1, 1], matrix[1, 2], matrix[1, 3]
    for i in range(len(points)):
        if not (is_obstacle[i] | is_ground[i]):
            continue
        x = xx * points[i, 0] + xy * points[i, 1] + xz * points[i, 2] + xw
        y = yx * points[i, 0] + yy * points[i, 1] + yz * points[i, 2] + yw
        square = x * x + y * y
        if not 0 < square < MAX_RANGE**2:  # also NaN
            continue
        step = int((x / (abs(x) + abs(y)) + 1) * _QUADRANT_STEPS)
        bearing = bearing_table[int(y < 0), step]
        square = square if is_obstacle[i] else np.inf
        if not squares[bearing] <= square:
            squares[bearing] = square
