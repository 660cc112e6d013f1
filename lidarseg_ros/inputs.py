"""Validation of the arguments of `Segmenter.__call__`."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lidarseg_ros.errors import LidarsegError, wrap_errors
from lidarseg_ros.io.tables import extract_columns

MAX_POINTS = 8_000_000
_MAX_LOCAL_COORDINATE = 4096.0  # float32 resolves 0.5 mm there
_MAX_FLOAT32_COORDINATE = 2.0**20  # and 12.5 cm there
_MAX_GLOBAL_COORDINATE = 1e8
_PROBE_COUNT = 256
_IDENTITY = np.eye(4)


class InputScan(NamedTuple):
    """A validated scan in the cloud's frame. Its arrays may be the caller's: never write them."""

    points: np.ndarray  # (N, 4) contiguous float32: x, y, z in metres, and intensity
    pose: np.ndarray | None = None  # (4, 4) float64, from the cloud's frame to the world
    stamp: float | None = None  # seconds
    ring: np.ndarray | None = None  # (N,) int32 beam numbers
    times: np.ndarray | None = None  # (N,) float64, in any unit and from any origin
    viewpoint: np.ndarray | None = None  # (4, 4) float64, from the sensor's frame to the cloud's
    up: np.ndarray | None = None  # (3,) float64 unit vector against gravity, in the cloud's frame
    base: np.ndarray | None = None  # (4, 4) float64, from the vehicle's frame to the cloud's
    offset: np.ndarray = np.zeros(3)  # (3,) float64, subtracted from coordinates as large as UTM's


def validate_scan(
    points: ArrayLike,
    pose: ArrayLike | None = None,
    stamp: float | None = None,
    ring: ArrayLike | None = None,
    times: ArrayLike | None = None,
    viewpoint: ArrayLike | None = None,
    up: ArrayLike | None = None,
    base: ArrayLike | None = None,
) -> InputScan:
    with wrap_errors("points", TypeError):
        array = np.asarray(points)
        grid_shape = array.shape if array.dtype.names else array.shape[:-1]
        if array.dtype.names:
            check_point_count(array.size)
            array, ring_field, time_field = extract_columns(array)
            ring = ring_field if ring is None else ring
            times = time_field if times is None else times
    if len(grid_shape) == 2:  # an organised cloud, whose `ring` and `times` may be (H, W) too
        ring, times = (
            values.reshape(-1)
            if isinstance(values, np.ndarray) and values.shape == grid_shape
            else values
            for values in (ring, times)
        )
    array, offset = validate_points(array)
    return InputScan(
        array,
        None if pose is None else validate_pose(pose),
        stamp,
        validate_point_field("ring", ring, np.int32, len(array)),
        validate_point_field("times", times, np.float64, len(array)),
        None if viewpoint is None else validate_pose(viewpoint, "viewpoint"),
        None if up is None else validate_direction(up, "up"),
        None if base is None else validate_pose(base, "base"),
        offset,
    )


def check_point_count(point_count: int, source: object = "the scan") -> None:
    if point_count > MAX_POINTS:
        raise LidarsegError(
            f"{source} has {point_count:,} points, over the limit of {MAX_POINTS:,}"
        )


def validate_points(points: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return `InputScan.points`, with intensity 0 for (N, 3) input, and `InputScan.offset`."""
    with wrap_errors("points", TypeError), np.errstate(over="ignore", invalid="ignore"):
        array = np.asarray(points)
        if array.ndim not in (2, 3) or array.shape[-1] not in (3, 4):
            raise ValueError(
                f"the shape must be (N, 3) or (N, 4), or (H, W, 3 or 4), not {array.shape}"
            )
        check_point_count(array.size // array.shape[-1])
        array = array.reshape(-1, array.shape[-1])
        offset = _compute_offset(array[:, :3])
        if array.shape[1] == 4 and not offset.any():
            return np.require(array, np.float32, ["C", "ALIGNED", "WRITEABLE"]), offset
        converted = np.zeros((len(array), 4), np.float32)
        converted[:, : array.shape[1]] = array
        if offset.any():
            is_filler = ~array[:, :3].any(axis=1, keepdims=True)
            converted[:, :3] = np.where(is_filler, np.nan, array[:, :3] - offset)
        return converted, offset


def _compute_offset(xyz: np.ndarray) -> np.ndarray:
    """Return the rounded median of coordinates that are too large for float32, and else zeros."""
    probes = xyz[:: len(xyz) // _PROBE_COUNT + 1 | 1].astype(np.float64)
    if not (np.abs(probes) > _MAX_LOCAL_COORDINATE).any():
        return np.zeros(3)
    xyz = xyz.astype(np.float64)
    xyz = xyz[(np.abs(xyz) < _MAX_GLOBAL_COORDINATE).all(axis=1) & xyz.any(axis=1)]
    median = np.median(xyz, axis=0) if len(xyz) else np.zeros(3)
    largest = np.abs(median).max()
    if largest > _MAX_FLOAT32_COORDINATE and (xyz.astype(np.float32) == xyz).all():
        raise ValueError(
            f"coordinates near {largest:.0f}, such as UTM's, were rounded to float32, which "
            f"resolves {np.spacing(np.float32(largest)):g} m there; use float64 or a local frame"
        )
    return median.round(-2) if largest > _MAX_LOCAL_COORDINATE else np.zeros(3)


def validate_pose(pose: ArrayLike, source: object = "pose") -> np.ndarray:
    with wrap_errors(source, TypeError):
        matrix = np.array(pose, np.float64)
        if matrix.shape != (4, 4) or not np.isfinite(matrix).all():
            raise ValueError("a pose must be a 4x4 matrix of finite numbers")
        orthogonality_error = abs(matrix[:3, :3] @ matrix[:3, :3].T - _IDENTITY[:3, :3]).max()
        if orthogonality_error > 0.01 or math.dist(matrix[3].tolist(), (0, 0, 0, 1)) > 1e-6:
            raise ValueError("a pose must be a rotation and a translation, over the row 0 0 0 1")
        return matrix


def validate_direction(direction: ArrayLike, source: object) -> np.ndarray:
    with wrap_errors(source, TypeError):
        vector = np.asarray(direction, np.float64)
        if vector.shape != (3,) or not 0 < np.linalg.norm(vector) < np.inf:
            raise ValueError("a direction must be 3 finite numbers, not all zero")
        return vector / np.linalg.norm(vector)


def validate_point_field(
    name: str, values: ArrayLike | None, dtype: type, point_count: int
) -> np.ndarray | None:
    if values is None:
        return None
    with wrap_errors(name, TypeError), np.errstate(invalid="ignore"):
        array: np.ndarray = np.require(np.asarray(values), dtype, ["C", "ALIGNED", "WRITEABLE"])
        if array.shape != (point_count,):
            raise ValueError(f"the shape must be ({point_count},), one number for each point")
        return array
