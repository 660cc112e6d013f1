"""Calibration over a stream of scans. No estimate depends on the order of the points."""

import logging
import math
from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from lidarseg_ros.geometry.deskew import Sweep
from lidarseg_ros.geometry.ground_plane import GroundPlane
from lidarseg_ros.geometry.projection import ImageGrid
from lidarseg_ros.geometry.spherical import Spherical, to_spherical
from lidarseg_ros.geometry.transforms import build_translation, transform_points
from lidarseg_ros.inputs import InputScan
from lidarseg_ros.runtime.concurrency import InlineExecutor
from lidarseg_ros.scan_data import ScanData
from lidarseg_ros.sensor.beams import Beams, estimate_beams, measure_view
from lidarseg_ros.sensor.coverage import CoverageMonitor
from lidarseg_ros.sensor.ego_vehicle import (
    EgoVehicleFilter,
    find_points_within,
    find_roof_candidates,
)
from lidarseg_ros.sensor.footprint import build_outline_mask
from lidarseg_ros.sensor.hints import MountingHints
from lidarseg_ros.sensor.ingest import Calibration, EgoMask, fit_ground_plane, ingest_points
from lidarseg_ros.sensor.locator import SensorLocator
from lidarseg_ros.sensor.mounting import MIN_SAMPLE_SIZE, select_valid_points
from lidarseg_ros.sensor.profile import SensorProfile, build_profile
from lidarseg_ros.settings import SegmenterSettings

logger = logging.getLogger(__name__)

MIN_POINT_COUNT = 1000
MAX_BACKOFF_SCANS = 128
_FAULT_BACKOFF_SCANS = 4
_MAX_VIEW_GROWTH = 1.5, 0.7  # degrees downwards and upwards, beyond which the rows are reassigned
_UNKNOWN_FLOOR_WARNING = (
    "The floor is not in view, so heights are measured from the lowest points. Give TF to the "
    "base frame, or `sensor_height`"
)
_AMBIGUOUS_UP_WARNING = (
    "The up direction is ambiguous: a wall or the ceiling fits as well as the floor. Unless the "
    "cloud's z axis points up, give TF, `mounting` or `up`"
)


class SensorCalibrator:
    """Ingests scans with a calibration: the ray frame, the beams' rows and the ego vehicle.

    Calibrating is slow, so it runs on the first scan, and again when the scans' signature drifts
    from that scan's. A ray origin within `origin_tolerance` metres of the cloud's is ignored.
    """

    _grid: ImageGrid

    def __init__(
        self,
        height: int,
        width: int,
        settings: SegmenterSettings,
        executor: Executor | None = None,
        origin_tolerance: float = 0.0,
        log_level: int = logging.INFO,
    ) -> None:
        self.profile: SensorProfile | None = None
        self.changed = False  # whether the last scan came from another sensor than the one before
        self._image_size, self._settings, self._log_level = (height, width), settings, log_level
        self._executor = executor or InlineExecutor()
        self._locator = SensorLocator(settings.sensor_origin, origin_tolerance)
        self._has_outline = settings.body_radius is not None or settings.footprint is not None
        self._ego_vehicle, self._coverage = EgoVehicleFilter(), CoverageMonitor()
        self._ground: GroundPlane | None = None
        self._reference_signature, self._view = np.zeros(0), (-90.0, 90.0)
        self._backoff_scans = self._scans_since_search = 0
        self._had_warnings = False

    def ingest_scan(self, inputs: InputScan, sweep: Sweep | None) -> ScanData:
        """Ingest a scan in any frame, check that the calibration still fits, and report faults."""
        self.changed, hints = False, _get_hints(inputs)
        is_tracked = self._locator.track_frame(inputs.points, hints)
        if not len(self._reference_signature):
            self._calibrate_beams(inputs)
        scan = self._apply_calibration(inputs, sweep)
        point_count = np.count_nonzero(scan.pixels[: 8 * MIN_POINT_COUNT] >= 0)
        point_count = max(point_count, scan.elevation_counts.sum())
        # Points that are out of range may be in a map frame or in another unit.
        if point_count < MIN_POINT_COUNT and not _is_mostly_out_of_range(scan):
            return self._report_faults(
                scan, None if scan.image.range.any() else _describe_empty_scan(inputs)
            )
        self._scans_since_search += 1
        bottom, top = measure_view(scan.elevation_counts)
        if not is_tracked or self._needs_search(_compute_signature(scan, bottom, top), hints):
            scan = self._search_ray_frame(inputs, sweep)
        elif (
            self._view[0] - bottom > _MAX_VIEW_GROWTH[0]
            or top - self._view[1] > _MAX_VIEW_GROWTH[1]
        ):
            self._calibrate_beams(inputs)  # more beams have hit something
            scan, self._view = self._apply_calibration(inputs, sweep), (bottom, top)
        self._ground = scan.ground if scan.is_ground_detected else None
        return self._report_faults(scan, self._locator.fault)

    def ingest_ray_frame_scan(self, inputs: InputScan, sweep: Sweep | None) -> ScanData:
        """Ingest a scan that is already in the ray frame, as training scans are, on its own."""
        self._calibrate_beams(inputs, may_limit_view=False)
        return self._apply_calibration(inputs, sweep)

    def reingest_scan(self, inputs: InputScan, sweep: Sweep | None, scan: ScanData) -> ScanData:
        """Return the latest `scan`, de-skewed by another `sweep`."""
        faults = {name: getattr(scan, name) for name in ("is_plausible", "is_blind", "warnings")}
        return replace(self._apply_calibration(inputs, sweep), **faults)

    def update_ego_vehicle(self, scan: ScanData) -> None:
        """Learn from the registered `scan` where the vehicle is."""
        if scan.motion.previous_from_current is not None and not self._has_outline:
            self._ego_vehicle.add_scan(scan, math.hypot(*scan.motion.previous_from_current[:3, 3]))

    def _get_frame(self, inputs: InputScan) -> np.ndarray:
        return self._locator.rays_from_cloud @ build_translation(inputs.offset)

    def _get_ego_mask(self, inputs: InputScan) -> EgoMask:
        if not self._has_outline:
            return self._ego_vehicle.get_mask()
        base_from_rays = self._locator.get_base_from_rays(inputs.base)
        return build_outline_mask(
            self._settings.body_radius, self._settings.footprint, base_from_rays
        )

    def _apply_calibration(self, inputs: InputScan, sweep: Sweep | None) -> ScanData:
        base_height = 0.0
        if inputs.base is not None:
            base_height = float(self._locator.get_base_from_rays(inputs.base)[2, 3])
        calibration = Calibration(
            *(self._get_frame(inputs), self._grid, self._get_ego_mask(inputs)),
            *(self._ground, self._settings.sensor_height, base_height),
        )
        scan = ingest_points(inputs.points, calibration, sweep, self._executor)
        scan.rays_from_cloud = self._locator.rays_from_cloud
        return scan

    def _calibrate_beams(
        self, inputs: InputScan, may_limit_view: bool = True
    ) -> tuple[Beams, Spherical, int]:
        """Assign the rows. Return the beams, the scene's points, and the ego vehicle's count."""
        settings, ego_mask = self._settings, self._get_ego_mask(inputs)
        points = transform_points(inputs.points, self._get_frame(inputs), keep_zeros=True)
        scene, near = to_spherical(points), find_points_within(points, ego_mask.radius)
        ego_indices = near[ego_mask.mask_points(points[near])]
        ego_point_count = int(np.count_nonzero(scene.range[ego_indices]))
        scene.range[ego_indices] = 0
        if not self._has_outline and (
            ground := fit_ground_plane(points, self._ground, settings.sensor_height)
        ):
            scene.range[find_roof_candidates(points, ground)] = 0
        beams = estimate_beams(scene, inputs.ring, settings.fov_down, settings.fov_up)
        limits_view = may_limit_view and settings.fov_down is None and settings.fov_up is None
        rows = (beams.limit_view() if limits_view else beams).compute_rows(self._image_size[0])
        self._grid = ImageGrid(*self._image_size, rows)
        return beams, scene, ego_point_count

    def _needs_search(self, signature: np.ndarray, hints: MountingHints) -> bool:
        if not len(self._reference_signature) or not hints.is_similar(self._locator.hints):
            return True
        drift = np.abs(signature - self._reference_signature).max()
        is_suspect = drift > 1 or self._locator.fault is not None
        return drift > 2 or (is_suspect and self._scans_since_search > self._backoff_scans)

    def _search_ray_frame(self, inputs: InputScan, sweep: Sweep | None) -> ScanData:
        self._locator.search_frame(inputs.points, _get_hints(inputs))
        self._ground = self._locator.floor
        beams, scene, ego_point_count = self._calibrate_beams(inputs)
        scan = self._apply_calibration(inputs, sweep)
        # Exponential backoff, so that changing scenery does not trigger constant searches.
        self._backoff_scans = min(2 * self._backoff_scans + 8, MAX_BACKOFF_SCANS)
        if self._locator.fault is not None:
            self._backoff_scans = _FAULT_BACKOFF_SCANS
        self._view = measure_view(scan.elevation_counts)
        self._reference_signature = _compute_signature(scan, *self._view)
        self._scans_since_search = 0
        if self._locator.fault is None and beams.counts.any() and scan.image.range.any():
            self._update_profile(build_profile(scan, beams, scene, ego_point_count))
        return scan

    def _update_profile(self, profile: SensorProfile) -> None:
        if not (self.profile and profile.is_similar(self.profile)):
            self.changed, self._backoff_scans = self.profile is not None, 0
            self._ego_vehicle = EgoVehicleFilter()
            self._coverage.rescale_counts()
            prefix = "The sensor changed" if self.changed else "Sensor"
            logger.log(self._log_level, "%s: %s", prefix, profile)
            if self._locator.is_up_ambiguous:
                self._log_warning(_AMBIGUOUS_UP_WARNING)
        self.profile = profile

    def _report_faults(self, scan: ScanData, fault: str | None) -> ScanData:
        """Assign the warnings of `scan`, and log the first of consecutive ones."""
        scan.warnings, scan.is_blind = self._coverage.check_scan(scan)
        if fault is not None:
            warning = f"Implausible geometry, so no point is labelled as ground: {fault}"
            scan.warnings, scan.is_plausible = (warning, *scan.warnings), False
        elif not scan.is_ground_detected and scan.image.range.any():
            scan.warnings = (*scan.warnings, _UNKNOWN_FLOOR_WARNING)
        if scan.warnings and not self._had_warnings:
            self._log_warning(scan.warnings[0])
        self._had_warnings = bool(scan.warnings)
        return scan

    def _log_warning(self, warning: str) -> None:
        is_quiet = self._log_level < logging.INFO
        logger.log(self._log_level if is_quiet else logging.WARNING, "%s", warning)


def _get_hints(inputs: InputScan) -> MountingHints:
    return MountingHints(inputs.offset, inputs.viewpoint, inputs.up, inputs.pose)


def _is_mostly_out_of_range(scan: ScanData) -> bool:
    """Return whether most valid points, and enough for a search, are beyond the maximum range."""
    in_range_count = int(np.count_nonzero(to_spherical(scan.points).range))
    return len(select_valid_points(scan.points)) > max(2 * in_range_count, MIN_SAMPLE_SIZE)


def _describe_empty_scan(inputs: InputScan) -> str:
    if not len(inputs.points):
        return "the scan has no points"
    if not len(select_valid_points(inputs.points)):
        return "all points are NaN, infinite or (0, 0, 0)"
    return "all points are on the ego vehicle or out of range; are they in metres?"


def _compute_signature(scan: ScanData, bottom: float, top: float) -> np.ndarray:
    """Return cheap statistics, scaled so that a change of 1 suggests another sensor."""
    max_intensity = max(float(scan.image.points[::3, 3].max()), 1e-6)
    return np.array(
        [
            math.log(scan.elevation_counts.sum() + 1) / 0.3,
            math.log(np.count_nonzero(scan.image.source >= 0) + 1) / 0.3,
            math.log(max_intensity) / 2,
            math.log(float(scan.image.range.sum()) + 1) / 1.5,
            bottom / 3,
            top / 4,
            scan.ground.depth / 0.35,
            scan.ground.slope_x / 0.07,
            scan.ground.slope_y / 0.07,
            scan.is_ground_detected * 1.5,
        ]
    )
