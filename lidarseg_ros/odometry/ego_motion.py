"""The sensor's motion between consecutive scans, and the detection of discontinuities."""

import logging
from typing import NamedTuple

import numpy as np

from lidarseg_ros.geometry.poses import (
    compute_relative_pose,
    compute_twist,
    integrate_twist,
    measure_twist,
)
from lidarseg_ros.odometry.alignment import Alignment
from lidarseg_ros.odometry.deskew import Sweep, parse_sweep
from lidarseg_ros.odometry.keyframe import KeyframeRegistrar, LocalScan
from lidarseg_ros.odometry.pose_monitor import MIN_STEP, PoseMonitor, PoseStep
from lidarseg_ros.odometry.stamps import MAX_SCAN_PERIOD, ScanClock
from lidarseg_ros.odometry.surfaces import find_elevated_pixels, sample_surfaces
from lidarseg_ros.odometry.uncertainty import (
    GIVEN_POSE_COVARIANCE,
    MAX_SPEED,
    compute_lost_covariance,
    compute_step_covariance,
    propagate_covariance,
)
from lidarseg_ros.sensor.projected_scan import ProjectedScan

logger = logging.getLogger(__name__)

_OVERLAP_STRIDE, _MIN_ELEVATED_PIXELS = 5, 20  # the count is of the pixels at that stride
_MIN_OVERLAP = 0.35
_MIN_ANCHOR_PIXELS = 100  # of the scan that defines the world frame
_IDENTITY = np.eye(4)
_IDENTITY.flags.writeable = False


class Motion(NamedTuple):
    """A scan's relation to the previous one. It has an alignment or a discontinuity.

    The ray frame is that of `scan`: at the middle of the sweep if it is de-skewed.
    """

    scan: ProjectedScan  # de-skewed if it has per-point times
    alignment: Alignment | None = None
    discontinuity: str | None = None  # why the temporal state is invalid
    # (4, 4) float64: the steps accumulated since the last discontinuity, where it is the identity.
    local_from_rays: np.ndarray = np.eye(4)
    # (4, 4) float64: the given pose, or else the estimated one, continuous with the last trusted.
    world_from_rays: np.ndarray = np.eye(4)
    period: float | None = None  # seconds since the previous scan, if both have stamps
    warnings: tuple[str, ...] = ()  # faults of the poses that hold for this scan
    rays_from_stamp: np.ndarray = np.eye(4)  # (4, 4) float64, from the ray frame at the stamp
    is_given: bool = False  # whether `world_from_rays` is the given pose
    covariance: np.ndarray = GIVEN_POSE_COVARIANCE  # of `world_from_rays`; see `uncertainty`
    step_covariance: np.ndarray = compute_lost_covariance(None)  # of the motion in `period`


class NoOdometry:
    """Treats every scan as unrelated to the previous one."""

    def estimate_motion(
        self,
        scan: ProjectedScan,
        pose: np.ndarray | None,
        stamp: float | None,
        times: np.ndarray | None,
        last_pose: np.ndarray,
    ) -> Motion:
        """`pose` is 4x4, from the ray frame at `stamp` to the world, and `stamp` is in seconds.

        `last_pose` is the pose if the cloud's frame has not moved since the previous scan.
        """
        motion = Motion(scan, None, "there is no previous scan")
        if pose is None:
            covariance = compute_lost_covariance(None)
            return motion._replace(world_from_rays=last_pose, covariance=covariance)
        return motion._replace(world_from_rays=pose, is_given=True)

    def reset(self) -> None:
        """Discard the previous scan."""


class _Step(NamedTuple):
    local_from_rays: np.ndarray
    twist: np.ndarray  # the motion in this period
    is_posed: bool = False  # whether both come from the given poses
    is_mismatch: bool = False  # whether the scan refutes its given pose


class EgoMotionEstimator(NoOdometry):
    """Follows the given poses while they fit the scans, and else registers the scans."""

    _registrar: KeyframeRegistrar
    _local_from_given: np.ndarray  # maps a given pose to the local pose that it predicts
    _world_from_local: np.ndarray  # by the last trusted pose
    # Of the previous scan:
    _given_pose: np.ndarray | None
    _world_pose: np.ndarray | None
    _twist: np.ndarray | None
    _period: float | None

    def __init__(self) -> None:
        self._logged_warnings: set[str] = set()
        self._covariance: np.ndarray | None = None  # None until a scan defines the world frame
        self.reset()

    def estimate_motion(
        self,
        scan: ProjectedScan,
        pose: np.ndarray | None,
        stamp: float | None,
        times: np.ndarray | None,
        last_pose: np.ndarray,
    ) -> Motion:
        period = self._clock.measure_period(stamp)
        motion: Motion | str
        if self._world_pose is None:
            motion = "there is no previous scan"
        elif period is not None and not 0 <= period <= MAX_SCAN_PERIOD:
            motion = f"time jumped by {period:+.1f} s"
        else:
            sweep = parse_sweep(scan, times, stamp and stamp * self._clock.unit, period)
            motion = self._continue_trajectory(scan, pose, period, sweep)
        if isinstance(motion, str):
            motion = self._start_trajectory(scan, pose, last_pose, motion)
        motion = motion._replace(covariance=self._update_covariance(motion, period))
        self._given_pose, self._world_pose = pose, motion.world_from_rays
        fault = None if pose is None else self._monitor.fault
        warnings = tuple(filter(None, (self._clock.warning if motion.alignment else None, fault)))
        for warning in warnings:
            if warning not in self._logged_warnings:
                self._logged_warnings.add(warning)
                logger.warning("%s", warning)
        return motion._replace(warnings=warnings)

    def reset(self) -> None:
        self._clock, self._monitor = ScanClock(), PoseMonitor()
        self._given_pose = self._world_pose = self._twist = self._period = None

    def _update_covariance(self, motion: Motion, period: float | None) -> np.ndarray:
        if motion.is_given:
            self._covariance = GIVEN_POSE_COVARIANCE
        elif self._covariance is None:
            if np.count_nonzero(motion.scan.image.range) < _MIN_ANCHOR_PIXELS:
                return compute_lost_covariance(None)
            self._covariance = compute_step_covariance(np.zeros((6, 6)))
        elif motion.alignment and self._twist is not None:
            step = motion.alignment.previous_from_current
            self._covariance = propagate_covariance(self._covariance, step, self._twist)
            self._covariance += self._registrar.unobserved
        else:
            self._covariance = self._covariance + compute_lost_covariance(period)
        return self._covariance

    def _start_trajectory(
        self, scan: ProjectedScan, pose: np.ndarray | None, last_pose: np.ndarray, reason: str
    ) -> Motion:
        if self._twist is not None:  # once for a series of unrelated scans
            logger.info("Temporal state reset: %s", reason)
        world_pose = last_pose if pose is None or self._monitor.fault else pose
        is_given = world_pose is pose
        self._registrar, self._twist = KeyframeRegistrar(LocalScan(scan, _IDENTITY)), None
        self._world_from_local = world_pose = world_pose.copy()
        self._local_from_given = _IDENTITY if pose is None else np.linalg.inv(pose)
        return Motion(scan, None, reason, np.eye(4), world_pose, is_given=is_given)

    def _continue_trajectory(
        self,
        scan: ProjectedScan,
        pose: np.ndarray | None,
        period: float | None,
        sweep: Sweep | None,
    ) -> Motion | str:
        """Return the motion, or the reason for a discontinuity."""
        previous, is_first = self._registrar.previous, self._twist is None
        step = self._estimate_step(scan, pose, period, sweep)
        local_pose = step.local_from_rays
        scan = sweep.deskew_scan(scan, step.twist) if sweep else scan
        previous_from_current = compute_relative_pose(previous.local_from_rays, local_pose)
        alignment = Alignment(previous_from_current, scan.image, previous.scan.image)
        # Flat ground matches under any planar motion, so only elevated points verify the step.
        elevated = scan.image.points.take(find_elevated_pixels(scan, _OVERLAP_STRIDE), axis=0)
        if len(elevated) >= _MIN_ELEVATED_PIXELS:
            match_count = np.count_nonzero(alignment.match_points(elevated) >= 0)
            if match_count < _MIN_OVERLAP * len(elevated):
                # If poses that move continue the trajectory, nearby traffic is the likelier cause.
                if is_first or not step.is_posed or measure_twist(step.twist) < MIN_STEP:
                    return "the scene changed"
                self._monitor.request_check()
        elif pose is None or step.is_mismatch:
            return "too few points above the ground to estimate the motion"

        offset = sweep.compute_offset(step.twist) if sweep else _IDENTITY
        if is_first:  # the first scan's offset was unknown, and is taken to equal this one
            self._world_from_local = self._world_from_local @ offset
            self._local_from_given = compute_relative_pose(offset, self._local_from_given)
        is_keyframe = self._registrar.add_scan(
            LocalScan(scan, local_pose), force_keyframe=is_first and sweep is not None
        )
        world_pose, is_given = self._world_from_local @ local_pose, False
        if pose is not None:
            rays_from_world = np.linalg.inv(pose @ offset)
            if not step.is_posed and (is_keyframe or step.is_mismatch or self._given_pose is None):
                self._local_from_given = local_pose @ rays_from_world
            if not (step.is_mismatch or self._monitor.fault):
                world_pose, is_given = pose @ offset, True
                if not self._monitor.is_suspect or step.is_posed or is_keyframe:
                    self._world_from_local = world_pose @ np.linalg.inv(local_pose)
        self._twist, self._period = step.twist, period
        unobserved = self._registrar.unobserved * (not step.is_posed)
        return Motion(
            *(scan, alignment, None, local_pose, world_pose, period),
            rays_from_stamp=np.linalg.inv(offset),
            is_given=is_given,
            step_covariance=compute_step_covariance(unobserved),
        )

    def _estimate_step(
        self,
        scan: ProjectedScan,
        pose: np.ndarray | None,
        period: float | None,
        sweep: Sweep | None,
    ) -> _Step:
        predicted_twist = self._twist
        if predicted_twist is not None and period and self._period:
            predicted_twist = predicted_twist * period / self._period
        if pose is None or self._given_pose is None:
            return self._register_scan(scan, sweep, predicted_twist, None)

        twist = compute_twist(compute_relative_pose(self._given_pose, pose))
        local_pose = self._local_from_given @ pose
        if sweep:
            offset = sweep.compute_offset(twist)
            local_pose = local_pose @ offset
            if predicted_twist is None:
                local_pose = compute_relative_pose(offset, local_pose)
        posed = _Step(local_pose, twist, is_posed=True)
        if not self._monitor.schedule_check(twist, predicted_twist):
            return posed
        step = self._register_scan(scan, sweep, predicted_twist, local_pose)
        if np.linalg.norm(twist[3:]) > 1 + MAX_SPEED * (period or MAX_SCAN_PERIOD):
            step = step._replace(is_mismatch=True)
        was_suspect = self._monitor.is_suspect
        self._monitor.record_check(PoseStep(self._given_pose, pose, step.twist), step.is_mismatch)
        return step if was_suspect or step.is_mismatch else posed

    def _register_scan(
        self,
        scan: ProjectedScan,
        sweep: Sweep | None,
        predicted_twist: np.ndarray | None,
        given: np.ndarray | None,
    ) -> _Step:
        samples, predicted = sample_surfaces(scan), None
        previous = self._registrar.previous.local_from_rays
        if predicted_twist is not None:  # else neither this scan nor the keyframe is de-skewed
            predicted = previous @ integrate_twist(predicted_twist)
            if sweep:
                points = sweep.deskew_points(samples.points, predicted_twist, samples.indices)
                samples = samples._replace(points=points)
        pose, is_mismatch = self._registrar.register_samples(samples, predicted, given)
        twist = compute_twist(compute_relative_pose(previous, pose))
        return _Step(pose, twist, is_mismatch=is_mismatch)
