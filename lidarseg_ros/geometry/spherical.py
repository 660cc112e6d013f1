"""Range, azimuth and elevation of points."""

import math
from typing import Any, NamedTuple

import numpy as np

from lidarseg_ros.runtime.jit import inner_kernel, kernel

MIN_RANGE, MAX_RANGE = 0.01, 1000.0
ELEVATION_BIN_COUNT = 3600
BIN_ELEVATIONS = (np.arange(ELEVATION_BIN_COUNT) + 0.5) * 180 / ELEVATION_BIN_COUNT - 90  # degrees
f32 = np.float32


class Spherical(NamedTuple):
    """Spherical coordinates in metres and radians, each (N,) float32. Invalid points are zero."""

    range: np.ndarray
    azimuth: np.ndarray
    elevation: np.ndarray


def to_spherical(points: np.ndarray) -> Spherical:
    """Convert contiguous float32 `points` (N, 4)."""
    channels = np.empty((3, len(points)), np.float32)
    result = Spherical(channels[0], channels[1], channels[2])
    _convert_to_spherical(points.reshape(-1), *result)
    return result


@inner_kernel
def get_elevation_bin(elevation: np.float32) -> np.uint32:
    """Return the index in `BIN_ELEVATIONS` of `elevation`, in radians."""
    position = elevation * f32(ELEVATION_BIN_COUNT / math.pi) + f32(ELEVATION_BIN_COUNT / 2)
    return np.uint32(min(max(position, f32(0)), f32(ELEVATION_BIN_COUNT - 1)))


@inner_kernel
def load_point(values: np.ndarray, index: int) -> tuple[np.float32, np.float32, np.float32]:
    """Return x, y and z of row `index`. `values` is float32 points (N, 4), flattened.

    The intensity is read too, and masked with a zero that is unknown at compile time. If a column
    is skipped, LLVM vectorises the calling loop with AVX-512 gathers, which take 3 times as long.
    """
    zero = f32(values[4 * index + 3]).view(np.uint32) & np.uint32(len(values) & 3)
    x = np.uint32(f32(values[4 * index]).view(np.uint32) | zero).view(np.float32)
    return x, values[4 * index + 1], values[4 * index + 2]


@inner_kernel
def _atan2(y: np.float32, x: np.float32) -> np.float32:
    """Approximate atan2 within 1e-4 rad. Unlike the C library's, it vectorises."""
    t = min(abs(x), abs(y)) / max(abs(x), abs(y), f32(1e-20))
    s = t * t
    angle = t * (f32(0.999214) + s * (f32(-0.321175) + s * (f32(0.146264) - s * f32(0.038986))))
    angle = f32(math.pi / 2) - angle if abs(y) > abs(x) else angle
    angle = f32(math.pi) - angle if x < 0 else angle
    return -angle if y < 0 else angle


@inner_kernel
def compute_spherical(x: Any, y: Any, z: Any) -> tuple[np.float32, np.float32, np.float32]:
    """Return the range, the azimuth and the elevation; zeros for an invalid point."""
    distance = np.sqrt(x * x + y * y + z * z)
    azimuth, elevation = _atan2(y, x), _atan2(z, np.sqrt(x * x + y * y))
    valid = (distance > f32(MIN_RANGE)) & (distance < f32(MAX_RANGE))
    return (
        distance if valid else f32(0),
        azimuth if valid else f32(0),
        elevation if valid else f32(0),
    )


@kernel
def _convert_to_spherical(
    values: np.ndarray, ranges: np.ndarray, azimuths: np.ndarray, elevations: np.ndarray
) -> None:
    for i in range(len(ranges)):
        ranges[i], azimuths[i], elevations[i] = compute_spherical(*load_point(values, i))
