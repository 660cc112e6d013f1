"""Positions on the ground of a scan at which objects are inserted."""

import math
from bisect import bisect
from dataclasses import dataclass

import numpy as np

from lidarseg_ros.geometry.ground_plane import MIN_SENSOR_HEIGHT, GroundPlane, estimate_ground_plane
from lidarseg_ros.geometry.spherical import to_spherical
from lidarseg_ros.training.targets import Scan, get_target_rows
from lidarseg_ros.training.transforms.base import Bearings, Random

_STRIDES = (17, 53)  # for small and large scans; primes do not alias with the beam count
_MIN_DISTANCE, _MAX_DISTANCE = 2.0, 60.0


class SceneSample:
    """A subsample of the scan within `bearings`, ordered by distance, and its ground plane."""

    def __init__(self, scan: Scan, bearings: Bearings) -> None:
        stride = _STRIDES[len(scan.points) > 70_000]
        points = scan.points[::stride].copy()
        self.plane = estimate_ground_plane(points, MIN_SENSOR_HEIGHT) or GroundPlane()
        distances, azimuths, _ = to_spherical(points * np.array([1, 1, 0, 0], np.float32))
        valid = (azimuths >= bearings[0]) & (azimuths <= bearings[1])
        indices = np.flatnonzero(valid & (distances > _MIN_DISTANCE) & (distances < _MAX_DISTANCE))
        indices = indices[distances[indices].argsort()]
        self.points, self.distances = points.take(indices, axis=0), distances[indices]
        self.rows = get_target_rows(scan.targets[indices * stride])
        heights = self.points[:, :3] @ self.plane.up + self.plane.height
        self.is_raised = (heights > 0.4) & (heights < 1.5)


class GroundSampler:
    """Samples positions (3,) in the scan's frame, on the target rows in the mask `is_ground`."""

    def __init__(self, scene: SceneSample, is_ground: np.ndarray) -> None:
        on_ground, self.plane = is_ground[scene.rows], scene.plane
        self._points = scene.points.compress(on_ground, axis=0)
        self._distances = scene.distances.compress(on_ground).tolist()
        self._scene, self._structures = scene, np.flatnonzero(scene.is_raised & ~on_ground)

    def sample_position(self, random: Random, minimum: float, maximum: float) -> np.ndarray | None:
        """A position between two distances; the square root of its distance is about uniform."""
        start, stop = bisect(self._distances, minimum), bisect(self._distances, maximum)
        if start >= stop:
            return None
        nearest, farthest = self._distances[start], self._distances[stop - 1]
        distance = random.uniform(math.sqrt(nearest), math.sqrt(farthest)) ** 2
        middle, window = bisect(self._distances, distance), 8 + (stop - start) // 30
        point = self._points[
            random.integers(max(middle - window, start), min(middle + window, stop))
        ]
        # The offset keeps objects from always standing exactly on a beam's ground return.
        return self._extrapolate(point, point[:2] * random.uniform(0.95, 1.04))

    def sample_near_structure(self, random: Random, minimum: float) -> np.ndarray | None:
        """A position 0.4 to 1.2 m in front of or beside a wall, vehicle, pole or plant."""
        candidates = self._structures[self._scene.distances[self._structures] > minimum + 1]
        if not len(candidates):
            return None
        anchor = self._scene.points[candidates[random.integers(len(candidates))], :2]
        angle = math.atan2(-anchor[1], -anchor[0]) + random.uniform(-1.3, 1.3)
        offset = random.uniform(0.4, 1.2) * np.array([math.cos(angle), math.sin(angle)])
        return self.project_to_ground(anchor + offset)

    def project_to_ground(self, xy: np.ndarray) -> np.ndarray | None:
        """None if no ground point is within 3 m, or if `xy` is at the sensor."""
        x, y = xy.tolist()
        if not len(self._points) or math.hypot(x, y) < _MIN_DISTANCE:
            return None
        point = self._points[
            ((self._points[:, 0] - x) ** 2 + (self._points[:, 1] - y) ** 2).argmin()
        ]
        return self._extrapolate(point, xy) if math.dist(point[:2], (x, y)) < 3 else None

    def _extrapolate(self, point: np.ndarray, xy: np.ndarray) -> np.ndarray:
        rise = (xy[0] - point[0]) * self.plane.slope_x + (xy[1] - point[1]) * self.plane.slope_y
        return np.array([xy[0], xy[1], point[2] + rise], np.float64)


@dataclass
class Placement:
    """How many objects to insert (`mean_count` per 360 degrees), and onto which target rows."""

    mean_count: float
    is_ground: np.ndarray
    bearings: Bearings

    def sample_count(self, random: Random) -> int:
        return random.poisson(self.mean_count * (self.bearings[1] - self.bearings[0]) / math.tau)
