"""Filler: rays without a hit, which simulators and some drivers report at the maximum range.

It lies on a sphere around the sensor, with nothing beyond it. The sphere is fitted, so the cloud's
origin need not be the sensor's.
"""

import numpy as np

from lidarseg_ros.inputs import InputScan

_SEARCH_INTERVAL = 8  # scans
_SAMPLE_SIZE, _MIN_FILLER_COUNT = 2000, 20  # the count is of the sample
_SHELL_FRACTION = 0.85  # of the largest distance from the origin; the sphere is fitted beyond it
_MIN_RADIUS = 2.0  # metres
_RANGE_TOLERANCE = 5e-4  # of the radius
# Of the radius. One beam's ring on level ground lies on a sphere too, but also in a plane.
_MIN_THICKNESS = 0.002
_TRIMMING_COUNT = 4


class FillerFilter:
    """Invalidates the points at the maximum range, once a scan has shown what that is."""

    def __init__(self) -> None:
        self._sphere: tuple[np.ndarray, float] | None = None
        self._scans_until_search = 0

    def mask_filler(self, inputs: InputScan) -> InputScan:
        """Return `inputs`, with NaN coordinates for the filler."""
        if self._scans_until_search <= 0 and len(inputs.points) >= _MIN_FILLER_COUNT:
            self._sphere = fit_filler_sphere(inputs.points) or self._sphere
            self._scans_until_search = _SEARCH_INTERVAL
        self._scans_until_search -= 1
        if self._sphere is None:
            return inputs
        centre, radius = self._sphere
        errors = np.abs(_measure_distances(inputs.points, centre) - radius)
        points = inputs.points.copy()
        points[np.flatnonzero(errors < _RANGE_TOLERANCE * radius), :3] = np.nan
        return inputs._replace(points=points)


def fit_filler_sphere(points: np.ndarray) -> tuple[np.ndarray, float] | None:
    """Return the centre and the radius of the filler among `points` (N, 4), or None."""
    indices = np.random.default_rng(0).integers(len(points), size=min(len(points), _SAMPLE_SIZE))
    sample = points.take(indices, axis=0)
    distances = _measure_distances(sample, np.zeros(3))
    is_finite = np.isfinite(distances)
    is_far = is_finite & (distances > _SHELL_FRACTION * distances.max(initial=0, where=is_finite))
    shell = fitted = sample[is_far, :3].astype(np.float64)
    if len(shell) < _MIN_FILLER_COUNT:
        return None
    for _ in range(_TRIMMING_COUNT):  # least trimmed squares of |p|² = 2 p·centre + constant
        terms = np.c_[2 * fitted, np.ones(len(fitted))]
        solution = np.linalg.lstsq(terms, (fitted**2).sum(axis=1), rcond=None)[0]
        centre = solution[:3]
        radius = float(np.sqrt(max(solution[3] + centre @ centre, 0)))
        errors = np.linalg.norm(shell - centre, axis=1) - radius
        fitted = shell[np.abs(errors) <= np.median(np.abs(errors))]
    tolerance = _RANGE_TOLERANCE * radius
    filler = shell[np.abs(errors) < tolerance]
    if len(filler) < _MIN_FILLER_COUNT or errors.max() > tolerance or radius < _MIN_RADIUS:
        return None
    variance = np.linalg.eigvalsh(np.cov(filler.T))[0]
    is_around_origin = np.linalg.norm(centre) < radius / 2
    return (
        (centre, radius) if is_around_origin and variance > (_MIN_THICKNESS * radius) ** 2 else None
    )


def _measure_distances(points: np.ndarray, centre: np.ndarray) -> np.ndarray:
    x, y, z = centre.tolist()
    with np.errstate(over="ignore", invalid="ignore"):
        return np.sqrt((points[:, 0] - x) ** 2 + (points[:, 1] - y) ** 2 + (points[:, 2] - z) ** 2)
