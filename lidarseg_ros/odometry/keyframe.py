"""Registration of a stream of scans against a keyframe, which drifts less than scan to scan."""

from typing import NamedTuple

import numpy as np

from lidarseg_ros.geometry.poses import compute_relative_pose, compute_twist, measure_twist
from lidarseg_ros.odometry.global_search import search_pose, select_hypothesis
from lidarseg_ros.odometry.registration import (
    Registration,
    evaluate_pose,
    is_better_pose,
    refine_pose,
)
from lidarseg_ros.odometry.surfaces import SurfaceSamples
from lidarseg_ros.scan_data import ScanData

_MAX_KEYFRAME_DISTANCE = 6.0  # in units of `SurfaceSamples.voxel_size`
_MIN_RELATIVE_INLIER_RATIO = 0.7  # of the best against this keyframe, or of the last scan's
_SEARCH_INTERVAL = 64  # registrations; a global search recovers from a lock onto moving traffic
_MAX_YAW, _MAX_RECOVERY_YAW = 24, 72  # degrees that a search covers; the latter after a poor fit
# A given pose may be off by this many metres, plus this fraction of its distance from the keyframe.
_POSE_TOLERANCE, _RELATIVE_POSE_TOLERANCE = 0.15, 0.04


class LocalScan(NamedTuple):
    """A scan with its 4x4 pose in the local frame."""

    scan: ScanData
    local_from_rays: np.ndarray


class KeyframeRegistrar:
    """Holds the previous scan and the keyframe. All poses are 4x4, in the local frame."""

    def __init__(self, first: LocalScan) -> None:
        self.previous = self._keyframe = first
        self._registration_count = 0
        self._inlier_ratio = self._best_inlier_ratio = 0.0
        self._voxel_size = 0.5
        self.unobserved = np.zeros((6, 6))  # of the last `Registration`

    def register_samples(
        self, samples: SurfaceSamples, predicted: list[np.ndarray], given: np.ndarray | None
    ) -> tuple[np.ndarray, bool]:
        """Return the samples' pose, and whether they refute the `given` one.

        The search is global if none of the `predicted` poses nor `given` leads to a good fit.
        """
        keyframe, origin = self._keyframe.scan, self._keyframe.local_from_rays
        self._registration_count += 1
        if not predicted:
            result = self._confirm_pose(samples, given) or self._search_globally(samples, _MAX_YAW)
        else:
            result, *others = (
                refine_pose(samples, keyframe, compute_relative_pose(origin, pose))
                for pose in predicted
            )
            for other in others:
                result = select_hypothesis(samples, result, other)
            is_poor = result.inlier_ratio < _MIN_RELATIVE_INLIER_RATIO * self._inlier_ratio
            if is_poor or self._registration_count % _SEARCH_INTERVAL == 4:
                candidate = self._search_globally(
                    samples, _MAX_RECOVERY_YAW if is_poor else _MAX_YAW
                )
                result = candidate if is_better_pose(samples, result, candidate, 0.0) else result
        self._inlier_ratio, self._voxel_size = result.inlier_ratio, samples.voxel_size
        self.unobserved = result.unobserved
        self._best_inlier_ratio = max(self._best_inlier_ratio, self._inlier_ratio)
        pose = origin @ result.target_from_source
        left, _, right = np.linalg.svd(pose[:3, :3])
        pose[:3, :3] = left @ right  # rounding errors must not accumulate
        if given is None:
            return pose, False
        current = evaluate_pose(samples, keyframe, compute_relative_pose(origin, given))
        distance = float(np.linalg.norm(result.target_from_source[:3, 3]))
        tolerance = _POSE_TOLERANCE + _RELATIVE_POSE_TOLERANCE * distance
        return pose, is_better_pose(samples, current, result, tolerance)

    def add_scan(self, current: LocalScan, force_keyframe: bool) -> bool:
        """Make `current` the previous scan. Return whether it has become the keyframe too."""
        self.previous = current
        offset = compute_relative_pose(self._keyframe.local_from_rays, current.local_from_rays)
        distance = measure_twist(compute_twist(offset), 20 * self._voxel_size)
        is_keyframe = (
            force_keyframe
            or distance > _MAX_KEYFRAME_DISTANCE * self._voxel_size
            or self._inlier_ratio < _MIN_RELATIVE_INLIER_RATIO * self._best_inlier_ratio
        )
        if is_keyframe:
            self._keyframe, self._best_inlier_ratio = current, 0.0
        return is_keyframe

    def _confirm_pose(
        self, samples: SurfaceSamples, given: np.ndarray | None
    ) -> Registration | None:
        """Refine `given`; return it if ICP barely moves it and it clearly beats a standstill."""
        if given is None:
            return None
        keyframe, origin = self._keyframe.scan, self._keyframe.local_from_rays
        initial = compute_relative_pose(origin, given)
        result = refine_pose(samples, keyframe, initial)
        correction = compute_twist(compute_relative_pose(initial, result.target_from_source))
        if measure_twist(correction) > _POSE_TOLERANCE:
            return None
        standstill = evaluate_pose(samples, keyframe, np.eye(4))
        return result if is_better_pose(samples, standstill, result, 0.0) else None

    def _search_globally(self, samples: SurfaceSamples, max_yaw: int) -> Registration:
        result = search_pose(samples, self.previous.scan, max_yaw)
        if self.previous is self._keyframe:
            return result
        pose = self.previous.local_from_rays @ result.target_from_source
        pose = compute_relative_pose(self._keyframe.local_from_rays, pose)
        return refine_pose(samples, self._keyframe.scan, pose)
