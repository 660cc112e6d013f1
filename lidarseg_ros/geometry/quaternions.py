"""Conversion of one rotation, for messages. scipy's `Rotation` is far slower at that."""

import math

import numpy as np


def compute_quaternion(matrix: np.ndarray) -> list[float]:
    """Return x, y, z, w (w >= 0) of the rotation in the upper left 3x3 block of `matrix`."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = matrix[:3, :3].tolist()
    # Row i is the quaternion times 4 times its component i; the largest is the most accurate.
    rows = (
        (1 + xx - yy - zz, xy + yx, xz + zx, zy - yz),
        (xy + yx, 1 - xx + yy - zz, yz + zy, xz - zx),
        (xz + zx, yz + zy, 1 - xx - yy + zz, yx - xy),
        (zy - yz, xz - zx, yx - xy, 1 + xx + yy + zz),
    )
    row = rows[max(range(4), key=lambda index: rows[index][index])]
    norm = math.copysign(math.hypot(*row), row[3])
    return [component / norm for component in row]
