"""The sensor's motion between consecutive scans, and the detection of discontinuities."""

import logging
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from lidarseg_ros.geometry.deskew import Sweep, parse_sweep
from lidarseg_ros.geometry.poses import (
    compute_relative_pose,
    compute_twist,
    integrate_twist,
    invert_pose,
    measure_twist,
)
from lidarseg_ros.odometry.keyframe import KeyframeRegistrar, LocalScan
from lidarseg_ros.odometry.matching import match_pixels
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
from lidarseg_ros.scan_data import Motion, ScanData

logger = logging.getLogger(__name__)

_OVERLAP_STRIDE, _MIN_ELEVATED_PIXELS = 5, 20  # the count is of the pixels at that stride
_MIN_OVERLAP = 0.35
_MIN_ANCHOR_PIXELS = 100  # of the scan that defines the world frame
_MIN_TIMING_STEP = 0.05  # metres; a smaller step does not show how long a period was
_MAX_PREDICTION_SPREAD = 0.15  # metres between predicted poses that need only one registration
_IDENTITY = np.eye(4)
_IDENTITY.flags.writeable = False


_FIRST_SCAN = "there is no previous scan"
_UNCONSTRAINED_WARNING = (
    "The scene does not constrain the motion in every direction, so the estimated pose assumes a "
    "constant velocity there; give poses"
)
Reingest = Callable[[Sweep | None], ScanData]  # returns the scan, de-skewed by another sweep


class Odometry(Protocol):
    """The register stage."""

    def predict_sweep(self, stamp: float | None, times: np.ndarray | None) -> Sweep | None:
        """Start a scan at `stamp`, in seconds. Return its timing with the predicted twist."""

    def register_scan(
        self, scan: ScanData, pose: np.ndarray | None, reingest: Reingest
    ) -> ScanData:
        """Assign `motion` and `matches`. `pose` is 4x4, from the cloud's frame to the world.

        If the predicted twist was wrong, the result is the scan that `reingest` returns.
        """

    def reset(self) -> None:
        """Discard the previous scan."""


class NoOdometry:
    """An `Odometry` that treats every scan as unrelated to the previous one."""

    def predict_sweep(self, stamp: float | None, times: np.ndarray | None) -> Sweep | None:
        return None

    def register_scan(
        self, scan: ScanData, pose: np.ndarray | None, reingest: Reingest
    ) -> ScanData:
        is_given = pose is not None
        world_pose = (_IDENTITY if pose is None else pose) @ invert_pose(scan.rays_from_cloud)
        covariance = GIVEN_POSE_COVARIANCE if is_given else compute_lost_covariance(None)
        scan.motion = Motion(world_pose, covariance, is_given, _FIRST_SCAN)
        scan.matches = np.full(len(scan.image.range), -1, np.int32)
        return scan

    def reset(self) -> None:
        pass


class _Step(NamedTuple):
    local_from_rays: np.ndarray
    twist: np.ndarray  # the motion in this period
    is_posed: bool = False  # whether both come from the given poses
    is_mismatch: bool = False  # whether the scan refutes its given pose


class EgoMotionEstimator:
    """An `Odometry` that follows the given poses while they fit the scans, and else registers."""

    _registrar: KeyframeRegistrar
    _local_from_given: np.ndarray  # maps a given pose to the local pose that it predicts
    _world_from_local: np.ndarray  # by the last trusted pose
    # Of the previous scan:
    _given_pose: np.ndarray | None
    _twist: np.ndarray | None
    # Of the current scan:
    _period: float | None
    _predictions: list[tuple[float | None, np.ndarray]]  # possible periods, each with its twist
    _sweep: Sweep | None = None
    _discontinuity: str | None

    def __init__(self) -> None:
        self._logged_warnings: set[str] = set()
        self._world_from_cloud = np.eye(4)  # of the previous scan
        self._covariance: np.ndarray | None = None  # None until a scan defines the world frame
        self.reset()

    def predict_sweep(self, stamp: float | None, times: np.ndarray | None) -> Sweep | None:
        period, twist = self._clock.measure_period(stamp), self._twist
        self._predictions = [] if twist is None else [(period, twist)]
        if period is not None and not 0 <= period <= MAX_SCAN_PERIOD:
            self._discontinuity = self._discontinuity or f"time jumped by {period:+.1f} s"
        elif twist is not None and period and self._period:
            velocity = twist / self._period
            self._predictions = [(t, t * velocity) for t in self._clock.list_periods(period)]
            period, twist = self._predictions[0]
        self._period, self._sweep = period, None
        if not self._discontinuity:
            sweep = parse_sweep(times, stamp and stamp * self._clock.unit, period)
            self._sweep = sweep._replace(twist=twist) if sweep and twist is not None else sweep
        return self._sweep

    def register_scan(
        self, scan: ScanData, pose: np.ndarray | None, reingest: Reingest
    ) -> ScanData:
        cloud_from_rays = invert_pose(scan.rays_from_cloud)
        pose = None if pose is None else pose @ cloud_from_rays
        outcome = self._discontinuity or self._continue_trajectory(scan, pose, reingest)
        warnings = [None if pose is None else self._monitor.fault]
        if isinstance(outcome, str):
            was_tracking = not self._discontinuity and (self._twist is not None or self._period)
            scan = reingest(None) if self._sweep and self._sweep.twist.any() else scan
            self._start_trajectory(scan, pose, self._world_from_cloud @ cloud_from_rays, outcome)
            if was_tracking and not scan.motion.is_given:
                warnings.append(f"The pose is lost, and continues from the last one: {outcome}")
        else:
            scan = outcome
            warnings.insert(0, self._clock.warning)
            if not scan.motion.is_given and self._registrar.unobserved.any():
                warnings.append(_UNCONSTRAINED_WARNING)
        self._given_pose, self._discontinuity = pose, None
        self._world_from_cloud = scan.motion.world_from_rays @ scan.rays_from_cloud
        for warning in filter(None, warnings):
            scan.warnings += (warning,)
            if warning not in self._logged_warnings:
                self._logged_warnings.add(warning)
                logger.warning("%s", warning)
        return scan

    def reset(self) -> None:
        self._clock, self._monitor = ScanClock(), PoseMonitor()
        self._given_pose = self._twist = self._period = None
        self._discontinuity = _FIRST_SCAN

    def _start_trajectory(
        self, scan: ScanData, pose: np.ndarray | None, last_pose: np.ndarray, reason: str
    ) -> None:
        """`last_pose` is the ray frame's if the cloud's frame has not moved since the last scan."""
        if self._twist is not None:  # once for a series of unrelated scans
            logger.info("Temporal state reset: %s", reason)
        world_pose = last_pose if pose is None or self._monitor.fault else pose
        covariance = compute_lost_covariance(self._period)
        if world_pose is pose:
            self._covariance = covariance = GIVEN_POSE_COVARIANCE
        elif self._covariance is not None:
            self._covariance = covariance = self._covariance + covariance
        elif np.count_nonzero(scan.image.range) >= _MIN_ANCHOR_PIXELS:
            self._covariance = covariance = compute_step_covariance(np.zeros((6, 6)))
        self._registrar, self._twist = KeyframeRegistrar(LocalScan(scan, _IDENTITY)), None
        self._world_from_local = world_pose
        self._local_from_given = _IDENTITY if pose is None else invert_pose(pose)
        scan.motion = Motion(world_pose, covariance, world_pose is pose, reason)
        scan.matches = np.full(len(scan.image.range), -1, np.int32)

    def _continue_trajectory(
        self, scan: ScanData, pose: np.ndarray | None, reingest: Reingest
    ) -> ScanData | str:
        """Return the registered scan, or the reason for a discontinuity."""
        previous, is_first = self._registrar.previous, self._twist is None
        step = self._estimate_step(scan, pose)
        local_pose, sweep = step.local_from_rays, self._sweep
        if sweep and not sweep.is_close(step.twist):
            scan = reingest(sweep._replace(twist=step.twist))
        previous_from_current = compute_relative_pose(previous.local_from_rays, local_pose)
        matches = match_pixels(scan.image, previous.scan.image, previous_from_current)
        # Flat ground matches under any planar motion, so only elevated points verify the step.
        elevated = matches.take(find_elevated_pixels(scan, _OVERLAP_STRIDE))
        if len(elevated) >= _MIN_ELEVATED_PIXELS:
            if np.count_nonzero(elevated >= 0) < _MIN_OVERLAP * len(elevated):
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
            if not step.is_posed and (is_keyframe or step.is_mismatch or self._given_pose is None):
                self._local_from_given = local_pose @ invert_pose(pose @ offset)
            if not (step.is_mismatch or self._monitor.fault):
                world_pose, is_given = pose @ offset, True
                if not self._monitor.is_suspect or step.is_posed or is_keyframe:
                    self._world_from_local = world_pose @ invert_pose(local_pose)
        unobserved = self._registrar.unobserved * (not step.is_posed)
        if is_given:
            self._covariance = GIVEN_POSE_COVARIANCE
        else:
            covariance = (
                compute_step_covariance(unobserved)
                if self._covariance is None
                else self._covariance
            )
            self._covariance = unobserved + propagate_covariance(
                covariance, previous_from_current, step.twist
            )
        self._twist, scan.matches = step.twist, matches
        scan.rays_from_cloud = compute_relative_pose(offset, scan.rays_from_cloud)
        scan.motion = Motion(
            *(world_pose, self._covariance, is_given, None, local_pose, previous_from_current),
            *(compute_step_covariance(unobserved), self._period),
        )
        return scan

    def _estimate_step(self, scan: ScanData, pose: np.ndarray | None) -> _Step:
        if pose is None or self._given_pose is None:
            step = self._align_scan(scan, None)
            self._select_period(step.twist)
            return step

        twist = compute_twist(compute_relative_pose(self._given_pose, pose))
        predicted_twist, sweep = self._select_period(twist), self._sweep
        local_pose = self._local_from_given @ pose
        if sweep:
            offset = sweep.compute_offset(twist)
            local_pose = local_pose @ offset
            if predicted_twist is None:
                local_pose = compute_relative_pose(offset, local_pose)
        posed = _Step(local_pose, twist, is_posed=True)
        if not self._monitor.schedule_check(twist, predicted_twist):
            return posed
        step = self._align_scan(scan, local_pose)
        if np.linalg.norm(twist[3:]) > 1 + MAX_SPEED * (self._period or MAX_SCAN_PERIOD):
            step = step._replace(is_mismatch=True)
        was_suspect = self._monitor.is_suspect
        self._monitor.record_check(PoseStep(self._given_pose, pose, step.twist), step.is_mismatch)
        if not (was_suspect or step.is_mismatch):
            return posed
        self._select_period(step.twist)
        return step

    def _select_period(self, twist: np.ndarray) -> np.ndarray | None:
        """Adopt the possible period that predicts `twist` best, and return its prediction."""
        if not self._predictions:
            return None
        period, predicted = self._predictions[0]
        if measure_twist(predicted) > _MIN_TIMING_STEP:
            period, predicted = min(self._predictions, key=lambda p: measure_twist(p[1] - twist))
        if self._sweep and period and self._period:
            sweep, ratio = self._sweep, self._period / period
            self._sweep = sweep._replace(
                duration=sweep.duration * ratio,
                delay=sweep.delay * ratio,
                twist=sweep.twist / ratio,
            )
        self._period = period
        return predicted

    def _align_scan(self, scan: ScanData, given: np.ndarray | None) -> _Step:
        previous, twists = self._registrar.previous.local_from_rays, list[np.ndarray]()
        for _, twist in self._predictions:
            if all(measure_twist(twist - other) > _MAX_PREDICTION_SPREAD for other in twists):
                twists.append(twist)
        predicted = [previous @ integrate_twist(twist) for twist in twists]
        pose, is_mismatch = self._registrar.register_samples(
            sample_surfaces(scan), predicted, given
        )
        twist = compute_twist(compute_relative_pose(previous, pose))
        return _Step(pose, twist, is_mismatch=is_mismatch)
