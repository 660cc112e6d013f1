"""The ray frame of each scan in a stream, from the hints, a search, or the previous scan."""

import math

import numpy as np

from lidarseg_ros.geometry.ground_plane import GroundPlane
from lidarseg_ros.geometry.transforms import build_translation, transform_points
from lidarseg_ros.sensor.floor import UpPrior
from lidarseg_ros.sensor.hints import MountingHints
from lidarseg_ros.sensor.mounting import (
    Mounting,
    estimate_mounting,
    evaluate_frame,
    select_valid_points,
)
from lidarseg_ros.sensor.ray_frame import MIN_SHARPNESS, refine_ray_frame

# Lengths are in metres.
_MAX_VIEWPOINT_ERROR = 0.5
_MAX_VEHICLE_RADIUS = 6.0  # a sensor farther from the cloud's origin implies a map frame
_MAX_ORIGIN_NOISE = 0.1
_MIN_TRAVEL, _TRACKING_TIMEOUT_SCANS = 0.5, 20  # tracking ends without that travel in that time
_PREVIOUS_UP_WEIGHT = 1.5
_MIN_PARALLEL_COSINE = math.cos(math.radians(5))


class SensorLocator:
    """Holds `rays_from_cloud`, the rigid float64 transform from the cloud's frame to the ray frame.

    The ray frame is fixed in the cloud's frame, or relative to the viewpoint. In a map frame
    without a viewpoint, it is tracked from scan to scan. `origin` fixes the sensor's position in
    the cloud's frame. An origin within `origin_tolerance` metres of the cloud's is ignored.
    """

    def __init__(self, origin: tuple[float, ...] | None, origin_tolerance: float) -> None:
        self._origin, self._origin_tolerance = origin, origin_tolerance
        self.rays_from_cloud = np.eye(4)
        self.hints = MountingHints()  # of the last search
        self.floor: GroundPlane | None = None  # in the ray frame, at the last search
        self.fault: str | None = None  # why the last search failed, if it did
        self.is_up_ambiguous = False  # at the last search, by both its scan and its hints
        self._rays_from_viewpoint: np.ndarray | None = None
        self._sharpness: float | None = None  # at the last search: 0 without beams; None before
        self._tracking_scans = 0  # until tracking ends
        self._anchor, self._velocity = np.zeros(3), np.zeros(3)  # metres, and metres per scan

    @property
    def position(self) -> np.ndarray:
        """(3,) the sensor's position in the cloud's frame."""
        return np.asarray(-self.rays_from_cloud[:3, 3] @ self.rays_from_cloud[:3, :3])

    def get_base_from_rays(self, cloud_from_base: np.ndarray | None) -> np.ndarray:
        """By default, the vehicle's frame is the cloud's, unless that is a map frame."""
        if cloud_from_base is not None:
            return np.linalg.inv(self.rays_from_cloud @ cloud_from_base)
        is_fixed = self._tracking_scans or self._is_map_frame()
        return np.eye(4) if is_fixed else np.linalg.inv(self.rays_from_cloud)

    def track_frame(self, points: np.ndarray, hints: MountingHints) -> bool:
        """Move the ray frame with the sensor. Return False if that needs `search_frame`."""
        if self._rays_from_viewpoint is not None and hints.viewpoint is not None:
            self.rays_from_cloud = self._rays_from_viewpoint @ np.linalg.inv(hints.viewpoint)
        if not self._tracking_scans:
            return True
        self._tracking_scans -= 1
        if self._sharpness is None or self._sharpness < MIN_SHARPNESS:
            return False
        predicted = self.rays_from_cloud @ build_translation(-self._velocity)
        frame = predicted @ build_translation(hints.offset)
        correction, sharpness = refine_ray_frame(transform_points(points, frame, keep_zeros=True))
        if sharpness < max(MIN_SHARPNESS, 0.7 * self._sharpness):
            return False
        self._move_frame(correction @ predicted)
        return True

    def search_frame(self, points: np.ndarray, hints: MountingHints) -> None:
        """Estimate the ray frame from `points` (N, 4) alone, and keep the old one if it fits."""
        points, priors = select_valid_points(points), hints.get_up_priors()
        has_previous = self._sharpness is not None and self.fault is None
        if has_previous and hints.is_similar(self.hints):
            priors.append(UpPrior(self.rays_from_cloud[2, :3], _PREVIOUS_UP_WEIGHT))
        self.hints = hints
        cloud_from_points = build_translation(hints.offset)
        points_from_cloud = build_translation(-hints.offset)

        if hints.viewpoint is not None and hints.has_viewpoint and self._origin is None:
            sensor_from_cloud = np.linalg.inv(hints.viewpoint)
            mounting = estimate_mounting(
                transform_points(points, sensor_from_cloud @ cloud_from_points),
                [UpPrior(sensor_from_cloud[:3, :3] @ up, weight) for up, weight in priors],
            )
            if not mounting.fault and np.linalg.norm(mounting.origin) < _MAX_VIEWPOINT_ERROR:
                self._rays_from_viewpoint, self._tracking_scans = self._adopt_mounting(mounting), 0
                self.rays_from_cloud = self._rays_from_viewpoint @ sensor_from_cloud
                return

        origin = None if self._origin is None else self._origin - hints.offset
        mounting = estimate_mounting(points, priors, origin)
        was_fixed = has_previous and self._rays_from_viewpoint is None and not self._tracking_scans
        if was_fixed and self._is_frame_adequate(points, cloud_from_points, mounting):
            return
        self._rays_from_viewpoint = None
        frame = self._adopt_mounting(mounting) @ points_from_cloud
        if has_previous and not mounting.fault:
            self._move_frame(frame)
            return
        self.rays_from_cloud, self._velocity = frame, np.zeros(3)
        self._anchor = self.position
        is_moving = origin is None and self.fault is None and self._is_map_frame()
        self._tracking_scans = _TRACKING_TIMEOUT_SCANS if is_moving else 0

    def _is_map_frame(self) -> bool:
        return bool(np.linalg.norm(self.position) > _MAX_VEHICLE_RADIUS)

    def _is_frame_adequate(
        self, points: np.ndarray, cloud_from_points: np.ndarray, found: Mounting
    ) -> bool:
        """Return whether `found` moves the origin noticeably without fitting `points` better."""
        current = evaluate_frame(points, self.rays_from_cloud @ cloud_from_points)
        return bool(
            found.fault is None
            and _MAX_ORIGIN_NOISE < math.dist(current.origin, found.origin) < _MAX_VEHICLE_RADIUS
            and current.frame[2, :3] @ found.frame[2, :3] > _MIN_PARALLEL_COSINE
            and not found.fits_better_than(current)
        )

    def _adopt_mounting(self, mounting: Mounting) -> np.ndarray:
        """Store the results of a search, and return its frame."""
        self.floor, self.fault = mounting.ground, mounting.fault
        self.is_up_ambiguous = mounting.is_up_ambiguous and not self.hints.has_up
        self._sharpness = mounting.sharpness * mounting.has_beams
        if np.linalg.norm(mounting.origin) >= self._origin_tolerance:
            return mounting.frame
        self.floor = None
        frame = mounting.coarse_frame.copy()
        frame[:3, 3] = 0
        return frame

    def _move_frame(self, rays_from_cloud: np.ndarray) -> None:
        previous_position, self.rays_from_cloud = self.position, rays_from_cloud
        self._velocity = (self.position - previous_position) * (self._tracking_scans > 0)
        # Without beams, the estimate's noise alone can exceed `_MIN_TRAVEL`.
        can_track = self._sharpness or self._is_map_frame()
        if can_track and math.dist(self.position, self._anchor) > _MIN_TRAVEL:
            self._anchor, self._tracking_scans = self.position, _TRACKING_TIMEOUT_SCANS
