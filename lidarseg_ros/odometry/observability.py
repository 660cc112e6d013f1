"""Which translations a scan's surfaces constrain, from their normals alone.

The Hessian of ICP overstates it: noise in the normals of a corridor's walls adds up to a constraint
along the corridor. So a sample counts only for the directions that it faces.
"""

import numpy as np
from scipy.linalg.lapack import dsyev

_MIN_FACING_COSINE = 0.5
_MIN_FACING_COUNT = 4  # samples; a direction with fewer is unconstrained
_WELL_CONSTRAINED_FRACTION = 0.1  # of the samples; a direction with this eigenvalue is not tested
_OBJECT_RADIUS = 0.6  # metres in the x-y plane; what fits in it may be a person


def find_unconstrained_directions(points: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Return (K, 3) orthonormal directions along which the samples do not fix the position.

    A single object of a person's width does not count, since nothing shows whether it moves or
    the sensor does.
    """
    values, vectors, _ = dsyev(normals.T.dot(normals))
    directions = []
    for direction in vectors.T[values <= _WELL_CONSTRAINED_FRACTION * len(normals)]:
        facing = points[np.abs(normals.dot(direction)) > _MIN_FACING_COSINE, :2]
        if len(facing):
            offsets = facing - np.sort(facing, axis=0)[len(facing) // 2]
            facing = facing[np.einsum("ij,ij->i", offsets, offsets) > _OBJECT_RADIUS**2]
        if len(facing) < _MIN_FACING_COUNT:
            directions.append(direction)
    return np.reshape(directions, (-1, 3))
