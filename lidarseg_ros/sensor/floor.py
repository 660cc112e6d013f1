"""Selection of the up direction and the floor among a cloud's bounding planes.

Each candidate's score is the log odds from its shape plus the weights of the priors that agree with
it. Outdoors the shape decides. In a corridor a wall looks like a floor, so the priors decide.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lidarseg_ros.geometry.ground_plane import MIN_SENSOR_HEIGHT
from lidarseg_ros.geometry.spherical import to_spherical
from lidarseg_ros.geometry.transforms import build_levelling_transform, transform_points
from lidarseg_ros.sensor.planes import Plane

_SENSOR_AXIS_WEIGHT = 1.5  # sensors are mostly upright or inverted
# The log odds that no floor is in view: in a room it is often hidden, but hardly over 20 m.
_HIDDEN_FLOOR_SCORE, _HIDDEN_FLOOR_SCORE_AT_LONG_RANGE, _LONG_RANGE = -1.0, -4.0, 20.0
_MIN_PARALLEL_COSINE = math.cos(math.radians(10))
_MIN_OBLIQUE_COSINE = math.cos(math.radians(50))
_MAX_BENEATH_RATIO = 0.3
_EDGE_WEIGHT = 4.0
_MIN_EDGE_HEIGHT, _MIN_EDGE_LOG_RATIO = 0.12, 0.3


class UpPrior(NamedTuple):
    """A direction that is likely to be up, and the log odds that agreeing with it adds."""

    direction: np.ndarray  # (3,) unit vector
    weight: float


class Orientation(NamedTuple):
    """The up direction that `select_floor` chose."""

    up: np.ndarray  # (3,) unit vector
    floor: Plane | None  # None if it is not in view
    margin: float  # log odds over the best other direction, from the scan alone


def select_floor(
    sample: np.ndarray,
    planes: Sequence[Plane],
    origin: np.ndarray,
    priors: Sequence[UpPrior],
    origin_error: float,
) -> Orientation:
    """`origin` is the sensor's position in `sample` (N, 4), to within `origin_error` metres."""
    rays = sample[:, :3] - origin
    ranges = np.linalg.norm(rays, axis=1)
    directions = rays[ranges > 0] / ranges[ranges > 0, None]
    sensor_axis = np.linalg.eigh(np.einsum("ni,nj->ij", directions, directions))[1][:, 0]
    axis_priors = [UpPrior(sign * sensor_axis, _SENSOR_AXIS_WEIGHT) for sign in (1, -1)]
    up = max((p.direction for p in priors), key=lambda d: _score_priors(d, [*priors, *axis_priors]))

    is_long_range = np.quantile(ranges, 0.99) > _LONG_RANGE
    hidden_score = _HIDDEN_FLOOR_SCORE_AT_LONG_RANGE if is_long_range else _HIDDEN_FLOOR_SCORE
    edge_score = _EDGE_WEIGHT * _compute_edge_balance(sample, origin, up)
    hidden = _Candidate(hidden_score + edge_score, up, None)
    visible = [
        _Candidate(_score_shape(plane, sample, origin), plane.normal, plane)
        for plane in planes
        if plane.compute_height(origin) > -origin_error
    ]
    ranked = sorted([hidden, *visible], key=lambda c: -c.compute_score([*priors, *axis_priors]))
    best = ranked[0] if ranked[0].floor else _find_floor_beneath(ranked, planes)

    candidates = [*ranked, _Candidate(hidden_score - edge_score, -up, None)]
    scores = np.array([candidate.compute_score(axis_priors) for candidate in candidates])
    agrees = np.array([candidate.up @ best.up > _MIN_OBLIQUE_COSINE for candidate in candidates])
    margin = scores[agrees].max() - scores[~agrees].max()
    return Orientation(best.up, best.floor, float(margin))


class _Candidate(NamedTuple):
    shape_score: float
    up: np.ndarray
    floor: Plane | None

    def compute_score(self, priors: Sequence[UpPrior]) -> float:
        return self.shape_score + _score_priors(self.up, priors)


def _score_priors(up: np.ndarray, priors: Sequence[UpPrior]) -> float:
    return sum(weight * max(float(up @ direction), 0) ** 8 for direction, weight in priors)


def _find_floor_beneath(ranked: Sequence[_Candidate], planes: Sequence[Plane]) -> _Candidate:
    """Return the best candidate whose floor suits the first one's direction, or else the first."""
    up = ranked[0].up
    # If most planes are neither level nor vertical, `up` is only roughly right.
    oblique_area = sum(plane.area for plane in planes if 0.22 < abs(plane.normal @ up) < 0.975)
    is_oblique = 2 * oblique_area > sum(plane.area for plane in planes)
    min_cosine = _MIN_OBLIQUE_COSINE if is_oblique else _MIN_PARALLEL_COSINE
    for candidate in ranked:
        floor = candidate.floor
        if floor and floor.normal @ up > min_cosine and floor.beneath_ratio < _MAX_BENEATH_RATIO:
            return candidate
    return ranked[0]


def _score_shape(plane: Plane, sample: np.ndarray, origin: np.ndarray) -> float:
    """Return the log odds that `plane` is the floor.

    The weights are rounded from a logistic regression on training scans and simulated scenes.
    """
    height = plane.compute_height(origin)
    if height < MIN_SENSOR_HEIGHT:  # the origin of a vehicle's frame, or a rough estimate
        height = max(-height, 1.0)
    return (
        0.3 * math.log(plane.area / 30)
        + 1.2 * math.log(plane.width / 2 + 0.01)
        + 3.0 * (plane.clear_fraction - 0.25)
        - 1.2 * min(plane.beneath_ratio, 1)
        - 3.0 * math.log(max(height, 1))
        + _EDGE_WEIGHT
        * _compute_edge_balance(sample, plane.move_to_height(origin, height), plane.normal)
    )


def _compute_edge_balance(sample: np.ndarray, origin: np.ndarray, up: np.ndarray) -> float:
    """Return 1 if rays only pass over objects, as gravity favours, and -1 if only under them."""
    points = transform_points(sample, build_levelling_transform(up, origin))
    _, azimuth, elevation = to_spherical(points)
    columns = np.floor(np.degrees(azimuth))
    order = np.argsort(4 * columns.astype(np.float64) + elevation)
    x, y, z, _ = points[order].T
    jumps = np.diff(np.log(np.hypot(x, y) + 0.1))
    jumps = jumps[(np.diff(columns[order]) == 0) & (np.abs(np.diff(z)) > _MIN_EDGE_HEIGHT)]
    over_count, under_count = (
        np.sum(jumps > _MIN_EDGE_LOG_RATIO),
        np.sum(jumps < -_MIN_EDGE_LOG_RATIO),
    )
    return float((over_count - under_count) / (over_count + under_count + 50))
