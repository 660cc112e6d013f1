"""The preprocessing stage, shared by inference, evaluation, calibration, rendering and training."""

import logging
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lidarseg_ros.inputs import InputScan
from lidarseg_ros.model.metadata import ModelMetadata
from lidarseg_ros.odometry.alignment import Alignment, build_motion_image
from lidarseg_ros.odometry.ego_motion import EgoMotionEstimator, Motion, NoOdometry
from lidarseg_ros.preprocessing.fixed_projection import apply_fixed_projection
from lidarseg_ros.preprocessing.normalisation import (
    Correction,
    build_network_input,
    estimate_correction,
)
from lidarseg_ros.runtime.timer import StageTimer
from lidarseg_ros.sensor.estimator import RayFrameSensor, SensorEstimator
from lidarseg_ros.sensor.hints import MountingHints
from lidarseg_ros.sensor.projected_scan import ProjectedScan
from lidarseg_ros.settings import SegmenterSettings

# Metres. KITTI's rays start 0.2 above the origin that imported models were trained with.
_IMPORTED_ORIGIN_TOLERANCE = 0.35


@dataclass(frozen=True)
class PreprocessedScan:
    """What the later stages read of a scan. Derived arrays are computed on first use."""

    motion: Motion
    rays_from_cloud: np.ndarray  # (4, 4) float64, from the cloud's frame at its stamp
    metadata: ModelMetadata
    warnings: tuple[str, ...] = ()  # faults of the geometry or the poses that hold for this scan
    is_blind: bool = False  # next to nothing is in view

    @property
    def projected(self) -> ProjectedScan:
        return self.motion.scan

    @property
    def alignment(self) -> Alignment | None:
        """The relation to the previous scan; None at a discontinuity."""
        return self.motion.alignment

    @property
    def discontinuity(self) -> str | None:
        """Why the temporal state must be reset, if it must."""
        return self.motion.discontinuity

    @cached_property
    def correction(self) -> Correction:
        return estimate_correction(self.projected, self.metadata.normalisation)

    @cached_property
    def network_input(self) -> np.ndarray:
        """(6, H, W) float32 of `INPUT_CHANNELS`."""
        means = self.metadata.normalisation.means
        return build_network_input(self.projected.image, self.correction, means)

    @cached_property
    def motion_input(self) -> np.ndarray | None:
        """(3, H, W) float32 of `MOTION_CHANNELS`; None at a discontinuity."""
        if self.alignment is None:
            return None
        return build_motion_image(self.alignment.matches, self.projected.image.grid.width)

    @cached_property
    def nearest_pixels(self) -> np.ndarray:
        """(N,) the pixel whose point is nearest to each point; -1 for an invalid point."""
        scan = self.projected
        return scan.image.find_nearest_pixels(scan.points, scan.pixels)


class ScanPreprocessor:
    """Turns the scans of one sensor, in time order, into inputs for the model of `metadata`.

    With `in_ray_frame`, the clouds are already in the ray frame, and no sensor is estimated.
    `log_level` is that of the line that describes the sensor.
    """

    def __init__(
        self,
        metadata: ModelMetadata,
        settings: SegmenterSettings,
        in_ray_frame: bool = False,
        log_level: int = logging.INFO,
    ) -> None:
        self._metadata, self._settings = metadata, settings
        size = metadata.projection.height, metadata.projection.width
        tolerance = _IMPORTED_ORIGIN_TOLERANCE if metadata.is_imported else 0.0
        self.sensor = (
            RayFrameSensor(*size, settings)
            if in_ray_frame
            else SensorEstimator(*size, settings, tolerance, log_level)
        )
        self._odometry = NoOdometry() if settings.temporal == "none" else EgoMotionEstimator()
        self._world_from_cloud = np.eye(4)  # of the previous scan

    def process_scan(self, scan: InputScan, timer: StageTimer | None = None) -> PreprocessedScan:
        timer = timer or StageTimer()
        scan = self._drop_disabled_fields(scan)
        hints = MountingHints(scan.offset, scan.viewpoint, scan.up, scan.pose, scan.base)
        projected = self.sensor.project_cloud(scan.points, scan.ring, hints)
        projected = apply_fixed_projection(projected, self._metadata.projection)
        timer.end_stage("projection")

        if self.sensor.changed:
            self._odometry.reset()
        cloud_from_rays = np.linalg.inv(self.sensor.rays_from_cloud)
        pose = None if scan.pose is None else scan.pose @ cloud_from_rays
        motion = self._odometry.estimate_motion(
            projected, pose, scan.stamp, scan.times, self._world_from_cloud @ cloud_from_rays
        )
        if motion.alignment:
            self.sensor.update_ego_vehicle(projected, motion.alignment.previous_from_current)
        timer.end_stage("motion")
        rays_from_cloud = motion.rays_from_stamp @ self.sensor.rays_from_cloud
        if self._settings.temporal != "none":
            self._world_from_cloud = motion.world_from_rays @ rays_from_cloud
        visibility = self.sensor.visibility
        warnings = self.sensor.warnings + visibility.warnings + motion.warnings
        return PreprocessedScan(
            motion, rays_from_cloud, self._metadata, warnings, visibility.is_blind
        )

    def _drop_disabled_fields(self, scan: InputScan) -> InputScan:
        if self._settings.intensity == "ignore":
            scan = scan._replace(points=np.pad(scan.points[:, :3], [(0, 0), (0, 1)]))
        return scan if self._settings.deskew else scan._replace(times=None)
