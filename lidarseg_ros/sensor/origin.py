"""Location of the sensor in a cloud, for any scan pattern and any frame.

The spacing of the points grows with their range, which gives a rough position. From the true
position no point lies behind another, which refines it.
"""

import numpy as np
from scipy.optimize import least_squares
from scipy.spatial import KDTree

from lidarseg_ros.geometry.transforms import build_levelling_transform
from lidarseg_ros.runtime.jit import kernel
from lidarseg_ros.sensor.planes import Plane

_NEIGHBOUR_COUNT, _QUERY_COUNT = 6, 1500
_CUBE_SIDE = 256  # cells of 0.45 degrees at the centre of a face
_CANDIDATE_HEIGHTS = np.arange(0.4, 3.1, 0.15)  # metres


def estimate_origin_by_spacing(sample: np.ndarray) -> np.ndarray:
    """Return the position whose distance to the points (N, 4) best predicts their spacing."""
    xyz = sample[:, :3].astype(np.float64)
    queries = xyz[:: len(xyz) // _QUERY_COUNT + 1]
    log_spacing = np.log(KDTree(xyz).query(queries, [_NEIGHBOUR_COUNT])[0][:, 0])

    def compute_residuals(origin: np.ndarray) -> np.ndarray:
        residuals: np.ndarray = log_spacing - np.log(np.linalg.norm(queries - origin, axis=1) + 0.3)
        return residuals - residuals.mean()

    start = np.median(queries[log_spacing <= np.median(log_spacing)], axis=0)
    fit = least_squares(lambda shift: compute_residuals(start + shift), np.zeros(3), max_nfev=20)
    return np.asarray(start + fit.x)


def refine_origin(sample: np.ndarray, origin: np.ndarray, floor: Plane) -> np.ndarray:
    """Return the position near `origin` and above `floor` with the least occlusion in `sample`.

    Occlusion keeps falling above the sensor, so the height is the lowest that comes close to the
    minimum.
    """
    axes = build_levelling_transform(floor.normal, origin)[:2, :3]
    origin = _search_height(sample, origin, floor)
    occlusion = compute_occlusion(sample, origin)
    for step in (1, 1, 1, 0.5, 0.5, 0.25, 0.12):
        for direction in (*axes, *-axes):
            if (moved := compute_occlusion(sample, origin + step * direction)) < 0.97 * occlusion:
                origin, occlusion = origin + step * direction, moved
    return _search_height(sample, origin, floor)


def _search_height(sample: np.ndarray, origin: np.ndarray, floor: Plane) -> np.ndarray:
    heights = np.r_[_CANDIDATE_HEIGHTS, max(floor.compute_height(origin), _CANDIDATE_HEIGHTS[-1])]
    column = [floor.move_to_height(origin, height) for height in heights]
    occlusions = np.array([compute_occlusion(sample, position) for position in column])
    return column[int(np.argmax(occlusions <= 1.4 * occlusions.min() + 0.003))]


def compute_occlusion(sample: np.ndarray, origin: np.ndarray) -> float:
    """Return the fraction of `sample` (N, 4) that lies behind another point, seen from `origin`."""
    nearest = np.full(6 * _CUBE_SIDE**2, np.inf, np.float32)
    cells, ranges = np.empty(len(sample), np.int32), np.empty(len(sample), np.float32)
    _render_cube_map(sample, np.array(origin, np.float64), cells, ranges, nearest)
    return np.count_nonzero(ranges > 1.1 * nearest.take(cells) + 0.3) / len(sample)


@kernel
def _render_cube_map(
    sample: np.ndarray,
    origin: np.ndarray,
    cells: np.ndarray,
    ranges: np.ndarray,
    nearest: np.ndarray,
) -> None:
    """Write each point's cell and range, and minimise each cell's `nearest` range."""
    for i in range(len(sample)):
        x, y, z = sample[i, 0] - origin[0], sample[i, 1] - origin[1], sample[i, 2] - origin[2]
        ranges[i], face = np.sqrt(x * x + y * y + z * z), 0
        if abs(y) > max(abs(x), abs(z)):
            x, y, face = y, x, 2
        elif abs(z) > abs(x):
            x, z, face = z, x, 4
        scale = 0.4999 * _CUBE_SIDE / max(abs(x), 1e-6)
        row, column = int(z * scale + _CUBE_SIDE / 2), int(y * scale + _CUBE_SIDE / 2)
        cells[i] = ((face + (x < 0)) * _CUBE_SIDE + row) * _CUBE_SIDE + column
        nearest[cells[i]] = min(nearest[cells[i]], ranges[i])
