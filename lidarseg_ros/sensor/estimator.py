"""Sensor estimation over a stream of scans. No estimate depends on the order of the points."""

import logging
import math

import numpy as np

from lidarseg_ros.sensor.coverage import CoverageMonitor, Visibility
from lidarseg_ros.sensor.ego_vehicle import EgoVehicleFilter
from lidarseg_ros.sensor.ground_plane import GroundPlane
from lidarseg_ros.sensor.hints import MountingHints
from lidarseg_ros.sensor.locator import SensorLocator
from lidarseg_ros.sensor.mounting import MIN_SAMPLE_SIZE, select_valid_points
from lidarseg_ros.sensor.profile import SensorProfile, build_profile
from lidarseg_ros.sensor.projected_scan import ProjectedScan, SensorOverrides, project_scan

logger = logging.getLogger(__name__)

MIN_POINT_COUNT = 1000
MAX_BACKOFF_SCANS = 128
_FAULT_BACKOFF_SCANS = 4
_NO_HINTS = MountingHints()
_AMBIGUOUS_UP_WARNING = (
    "The up direction is ambiguous: a wall or the ceiling fits as well as the floor. Unless the "
    "cloud's z axis points up, give TF, `mounting` or `up`"
)


class RayFrameSensor:
    """Projects clouds that are already in the ray frame, as training scans are. It has no state."""

    def __init__(self, height: int, width: int, overrides: SensorOverrides) -> None:
        self._image_size, self._overrides = (height, width), overrides
        self.profile: SensorProfile | None = None
        self.rays_from_cloud = np.eye(4)
        self.changed = False  # whether the last scan came from another sensor than the one before
        self.warnings: tuple[str, ...] = ()  # faults of the last scan's geometry
        self.visibility = Visibility()  # of the last scan

    def project_cloud(
        self, points: np.ndarray, ring: np.ndarray | None, hints: MountingHints = _NO_HINTS
    ) -> ProjectedScan:
        """`points` is (N, 4) in the cloud's frame, less `hints.offset`."""
        return project_scan(points, ring, *self._image_size, self._overrides)

    def update_ego_vehicle(self, scan: ProjectedScan, previous_from_current: np.ndarray) -> None:
        """Learn from `scan`, and the 4x4 motion since the previous one, where the vehicle is."""


class SensorEstimator(RayFrameSensor):
    """Estimates the ray frame and the ego vehicle as well, and detects a change of sensor.

    The ground and the beams are estimated in every scan. The search for the ray frame is slow, so
    it runs on the first scan and again when the scans' signature drifts from that scan's. A ray
    origin within `origin_tolerance` metres of the cloud's origin is ignored.
    """

    def __init__(
        self,
        height: int,
        width: int,
        overrides: SensorOverrides,
        origin_tolerance: float = 0.0,
        log_level: int = logging.INFO,
    ) -> None:
        super().__init__(height, width, overrides)
        self._log_level = log_level
        self._locator = SensorLocator(overrides.sensor_origin, origin_tolerance)
        self._ground: GroundPlane | None = None
        self._ego_vehicle, self._coverage = EgoVehicleFilter(), CoverageMonitor()
        self._reference_signature = np.zeros(0)
        self._backoff_scans = self._scans_since_search = 0

    def project_cloud(
        self, points: np.ndarray, ring: np.ndarray | None, hints: MountingHints = _NO_HINTS
    ) -> ProjectedScan:
        scan = self._locate_and_project(points, ring, hints)
        assert scan.return_counts is not None
        if self.changed:
            self._coverage.rescale_counts()
        had_warnings, cloud_from_rays = self.visibility.warnings, self.rays_from_cloud[:3, :3].T
        self.visibility = self._coverage.check_counts(
            scan.return_counts, scan.beams.counts.sum(), cloud_from_rays
        )
        if self.visibility.warnings and not (had_warnings or self.warnings):
            self._log_warning(self.visibility.warnings[0])
        return scan

    def _locate_and_project(
        self, points: np.ndarray, ring: np.ndarray | None, hints: MountingHints
    ) -> ProjectedScan:
        self.changed = False
        is_tracked = self._locator.track_frame(points, hints)
        scan = self._project_with_estimates(points, ring, hints)
        point_count = scan.beams.counts.sum()
        # Points that are out of range may be in a map frame or in another unit.
        if point_count < MIN_POINT_COUNT and not _is_mostly_out_of_range(points, scan):
            is_empty = not (point_count or scan.spherical.range.any())
            return self._report_fault(scan, _describe_empty_scan(points) if is_empty else None)
        self._scans_since_search += 1
        if not is_tracked or self._needs_search(scan, hints):
            scan = self._search_ray_frame(points, ring, hints)
        self._ground = scan.ground if scan.ground_detected else None
        return self._report_fault(scan, self._locator.fault)

    def update_ego_vehicle(self, scan: ProjectedScan, previous_from_current: np.ndarray) -> None:
        distance = float(np.linalg.norm(previous_from_current[:3, 3]))
        self._ego_vehicle.update_voxels(scan.points, scan.roof_candidates, distance)

    def _project_with_estimates(
        self, points: np.ndarray, ring: np.ndarray | None, hints: MountingHints
    ) -> ProjectedScan:
        self.rays_from_cloud = self._locator.rays_from_cloud
        points = self._locator.transform_cloud(points, hints)
        limit_view = self._overrides.fov_down is None and self._overrides.fov_up is None
        return project_scan(
            points,
            ring,
            *self._image_size,
            self._overrides,
            self._ground,
            self._ego_vehicle,
            limit_view,
            self._locator.get_base_from_rays(hints),
        )

    def _needs_search(self, scan: ProjectedScan, hints: MountingHints) -> bool:
        if not len(self._reference_signature) or not hints.is_similar(self._locator.hints):
            return True
        drift = np.abs(_compute_signature(scan) - self._reference_signature).max()
        is_suspect = drift > 1 or self._locator.fault is not None
        return drift > 2 or (is_suspect and self._scans_since_search > self._backoff_scans)

    def _search_ray_frame(
        self, points: np.ndarray, ring: np.ndarray | None, hints: MountingHints
    ) -> ProjectedScan:
        self._locator.search_frame(points, hints)
        self._ground = self._locator.floor
        scan = self._project_with_estimates(points, ring, hints)
        # Exponential backoff, so that changing scenery does not trigger constant searches.
        self._backoff_scans = min(2 * self._backoff_scans + 8, MAX_BACKOFF_SCANS)
        if self._locator.fault is not None:
            self._backoff_scans = _FAULT_BACKOFF_SCANS
        self._reference_signature = _compute_signature(scan)
        self._scans_since_search = 0
        if self._locator.fault is None and scan.beams.counts.any():
            self._update_profile(build_profile(scan, self.rays_from_cloud))
        return scan

    def _update_profile(self, profile: SensorProfile) -> None:
        if not (self.profile and profile.is_similar(self.profile)):
            self.changed, self._backoff_scans = self.profile is not None, 0
            self._ego_vehicle = EgoVehicleFilter()
            prefix = "The sensor changed" if self.changed else "Sensor"
            logger.log(self._log_level, "%s: %s", prefix, profile)
            if self._locator.is_up_ambiguous:
                self._log_warning(_AMBIGUOUS_UP_WARNING)
        self.profile = profile

    def _report_fault(self, scan: ProjectedScan, fault: str | None) -> ProjectedScan:
        """Set `warnings` and `is_plausible`, and log the first of consecutive faults."""
        if fault is None:
            self.warnings = ()
            return scan
        warning = f"Implausible geometry, so no point is labelled as ground: {fault}"
        if not self.warnings:
            self._log_warning(warning)
        self.warnings = (warning,)
        return scan._replace(is_plausible=False)

    def _log_warning(self, warning: str) -> None:
        is_quiet = self._log_level < logging.INFO
        logger.log(self._log_level if is_quiet else logging.WARNING, "%s", warning)


def _is_mostly_out_of_range(points: np.ndarray, scan: ProjectedScan) -> bool:
    """Return whether most valid `points`, and enough for a search, are missing from `scan`."""
    in_range_count = int(np.count_nonzero(scan.spherical.range)) + scan.ego_point_count
    return len(select_valid_points(points)) > max(2 * in_range_count, MIN_SAMPLE_SIZE)


def _describe_empty_scan(points: np.ndarray) -> str:
    if not len(points):
        return "the scan has no points"
    if not len(select_valid_points(points)):
        return "all points are NaN, infinite or (0, 0, 0)"
    return "all points are on the ego vehicle or out of range; are they in metres?"


def _compute_signature(scan: ProjectedScan) -> np.ndarray:
    """Return cheap statistics, scaled so that a change of 1 suggests another sensor."""
    max_intensity = max(float(scan.image.points[:, 3].max()), 1e-6)
    return np.array(
        [
            math.log(scan.beams.counts.sum() + 1) / 0.3,
            math.log(max_intensity) / 2,
            math.log(float(scan.image.range.sum()) + 1) / 1.5,
            scan.beams.bottom / 3,
            scan.beams.top / 4,
            scan.ground.depth / 0.35,
            scan.ground.slope_x / 0.07,
            scan.ground.slope_y / 0.07,
            scan.ground_detected * 1.5,
            (scan.beams.elevations is None) * 1.5,
        ]
    )
