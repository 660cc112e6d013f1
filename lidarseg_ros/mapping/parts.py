"""Groups the scans of a drive into parts: sets of scans whose poses share one world frame."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lidarseg_ros.io.scans import Scan
from lidarseg_ros.scan_data import ScanData

_POSE_TOLERANCE = 1e-3
_MAX_SKEW = 0.1  # metres that the sensor may move during a sweep that is not de-skewed
# Clouds are in a fixed frame if the sensor moves through that frame as registration says it does.
_MIN_FIXED_FRAME_TRAVEL, _MAX_FIXED_FRAME_ERROR = 1.0, 0.3  # metres, and a fraction of the travel


class ScanRecord(NamedTuple):
    """What is kept in memory of each scan. The matrices are 4x4 float64, as in `Motion`."""

    number: int  # the scan's index in the recording
    stamp: float
    frame: str
    discontinuity: str | None
    has_times: bool
    is_posed: bool  # whether the scan has a given pose that the pipeline accepted
    world_from_rays: np.ndarray
    local_from_rays: np.ndarray
    rays_from_cloud: np.ndarray

    @classmethod
    def from_scan(cls, number: int, scan: Scan, processed: ScanData) -> "ScanRecord":
        motion = processed.motion
        pose = motion.world_from_rays @ processed.rays_from_cloud
        return cls(
            number,
            scan.stamp,
            scan.frame,
            motion.discontinuity,
            scan.times is not None,
            scan.pose is not None and np.allclose(pose, scan.pose, 0, _POSE_TOLERANCE),
            motion.world_from_rays,
            motion.local_from_rays,
            processed.rays_from_cloud,
        )


class PosedScan(NamedTuple):
    """A scan with its 4x4 poses in the world frame of its part."""

    record: ScanRecord
    world_from_rays: np.ndarray
    pose: np.ndarray  # at the stamp: the cloud frame's, or the ray frame's if the former is fixed
    is_skewed: bool  # de-skewing needs a velocity, which the first scan after a reset lacks


def split_into_parts(records: Sequence[ScanRecord]) -> list[list[PosedScan]]:
    """Return the parts in the order of their first scans.

    All runs with given poses form one part, and so do all runs of clouds in a fixed frame. Any
    other run is a part of its own, in the frame of its first cloud.
    """
    parts: dict[object, list[PosedScan]] = {}
    for run in _split_into_runs(records):
        key: object
        clouds = np.array([record.rays_from_cloud for record in run])
        local = np.array([record.local_from_rays for record in run])
        first_posed = next((i for i, record in enumerate(run) if record.is_posed), None)
        if first_posed is not None:
            key, rays = "posed", np.array([record.world_from_rays for record in run])
            world_from_local = rays[first_posed] @ np.linalg.inv(local[first_posed])
            rays[:first_posed] = world_from_local @ local[:first_posed]
            poses = rays @ clouds
        else:
            key, rays = run[0].number, np.linalg.inv(local[0] @ clouds[0]) @ local
            poses, cloud_from_rays = rays @ clouds, np.linalg.inv(clouds)
            if _is_frame_fixed(cloud_from_rays[:, :3, 3], rays[:, :3, 3]):
                key, rays, poses = ("fixed", run[0].frame), cloud_from_rays, cloud_from_rays
        first_step = np.linalg.norm(local[:2, :3, 3][-1] - local[0, :3, 3])
        is_skewed = run[0].has_times and first_step > _MAX_SKEW
        parts.setdefault(key, []).extend(
            PosedScan(record, rays[i], poses[i], bool(is_skewed and i == 0))
            for i, record in enumerate(run)
        )
    return [sorted(part, key=lambda scan: scan.record.number) for part in parts.values()]


def _split_into_runs(records: Sequence[ScanRecord]) -> list[list[ScanRecord]]:
    """A run is the scans of one frame id from one discontinuity to the next."""
    runs, latest_runs = [], dict[str, list[ScanRecord]]()
    for record in records:
        if record.discontinuity or record.frame not in latest_runs:
            latest_runs[record.frame] = []
            runs.append(latest_runs[record.frame])
        latest_runs[record.frame].append(record)
    return runs


def _is_frame_fixed(cloud_positions: np.ndarray, estimated_positions: np.ndarray) -> bool:
    """Both are (S, 3) positions of the sensor: in each cloud's frame, and in the first one's."""
    travel = np.linalg.norm(cloud_positions - cloud_positions[0], axis=1).max()
    error = np.linalg.norm(cloud_positions - estimated_positions, axis=1).max()
    return bool(travel > _MIN_FIXED_FRAME_TRAVEL and error < _MAX_FIXED_FRAME_ERROR * travel)
