"""Affine transforms of point clouds."""

import math

import numpy as np

from lidarseg_ros.runtime.jit import inner_kernel, kernel


def transform_points(
    points: np.ndarray, matrix: np.ndarray, keep_zeros: bool = False
) -> np.ndarray:
    """Apply a 4x4 `matrix` to float32 `points` (N, 4), copying the intensity column.

    With `keep_zeros`, points at (0, 0, 0), which drivers write for missing returns, stay there.
    """
    transformed = np.empty((len(points), 4), np.float32)
    _transform_points(points.ravel(), flatten_matrix(matrix), keep_zeros, transformed.ravel())
    return transformed


def flatten_matrix(matrix: np.ndarray) -> np.ndarray:
    """Return the 4x4 `matrix` as kernels take it."""
    return matrix.astype(np.float32).ravel()


def build_translation(translation: np.ndarray) -> np.ndarray:
    """Return the 4x4 transform that adds `translation` (3,)."""
    matrix = np.eye(4)
    matrix[:3, 3] = translation
    return matrix


def build_levelling_transform(up: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """Return the rigid 4x4 transform that moves `origin` to zero and turns the unit `up` onto z.

    It keeps the heading of the x axis, unless that axis is nearly vertical.
    """
    x, y, z = up.tolist()
    a, b, c = (0.0, z, -y) if abs(x) < 0.95 else (-math.copysign(1, x) * y, abs(x), 0.0)
    a, b, c = (value / math.hypot(a, b, c) for value in (a, b, c))
    matrix = np.eye(4)
    matrix[:3, :3] = (b * z - c * y, c * x - a * z, a * y - b * x), (a, b, c), (x, y, z)
    matrix[:3, 3] = -matrix[:3, :3] @ origin
    return matrix


@kernel
def _transform_points(
    values: np.ndarray, m: np.ndarray, keep_zeros: bool, transformed: np.ndarray
) -> None:
    apply_matrix(values, m, keep_zeros, transformed)


@inner_kernel
def apply_matrix(
    values: np.ndarray, m: np.ndarray, keep_zeros: bool, transformed: np.ndarray
) -> None:
    """As `transform_points`. A matrix product would start BLAS threads beside the engine's."""
    xx, xy, xz, xw, yx, yy, yz, yw = m[0], m[1], m[2], m[3], m[4], m[5], m[6], m[7]
    zx, zy, zz, zw = m[8], m[9], m[10], m[11]
    for i in range(len(values) // 4):
        x, y, z, intensity = values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3]
        w = np.float32(not (keep_zeros & (x == 0) & (y == 0) & (z == 0)))
        transformed[4 * i] = xx * x + xy * y + xz * z + xw * w
        transformed[4 * i + 1] = yx * x + yy * y + yz * z + yw * w
        transformed[4 * i + 2] = zx * x + zy * y + zz * z + zw * w
        transformed[4 * i + 3] = intensity
