"""What `Segmenter` returns for a scan."""

from dataclasses import dataclass

import numpy as np

from lidarseg_ros.emission.decision import Decisions
from lidarseg_ros.geometry.poses import compute_relative_pose, compute_twist
from lidarseg_ros.inference.refinement import number_instances
from lidarseg_ros.objects.tracked_object import TrackedObject
from lidarseg_ros.odometry.uncertainty import convert_to_ros_order, transform_covariance
from lidarseg_ros.scan_data import ScanData


@dataclass(frozen=True)
class Result:
    """The output for a scan of N points. Per-point arrays are in the input's order."""

    label: np.ndarray  # (N,) uint32 class ids; 0 for invalid points and the ego vehicle
    probability: np.ndarray  # (N,) float32, of that label; 0 where the label is 0
    pixels: np.ndarray  # (H, W) the range image: the index of each pixel's point, or -1
    seconds: dict[str, float]  # by stage
    instance: np.ndarray | None  # (N,) uint32, with `refine`; 0 where the label is 0
    pose: np.ndarray  # (4, 4) float64, from the cloud's frame to the world: given, or estimated
    height: np.ndarray  # (N,) float32, metres above the local ground
    obstacle: np.ndarray  # (N,) bool: what a planner must avoid
    # (4, 4) float64, to the frame at the sensor whose z axis is the ground's normal
    level_from_cloud: np.ndarray
    moving: np.ndarray  # (N,) bool
    track_id: np.ndarray  # (N,) uint32, stable over time; 0 for none
    objects: tuple[TrackedObject, ...]
    warnings: tuple[str, ...]  # faults of the geometry or the poses that hold for this scan
    is_blind: bool  # next to nothing is in view, so the absence of obstacles means nothing
    pose_covariance: np.ndarray  # (6, 6) of x, y, z and the rotations about the world's axes
    is_pose_given: bool  # False if `pose` is estimated, also when a given one was rejected
    twist_covariance: np.ndarray | None  # (6, 6) in ROS's order: linear, then angular
    # (6,) angular (rad/s) and linear (m/s) velocity of the cloud's frame, along its own axes.
    twist: np.ndarray | None = None  # None without stamps, and after a reset

    @property
    def packed_labels(self) -> np.ndarray:
        """(N,) as in a .label file, with any instance id in the upper 16 bits."""
        return self.label if self.instance is None else self.label | self.instance << 16


def build_result(
    scan: ScanData,
    decisions: Decisions,
    objects: tuple[TrackedObject, ...],
    seconds: dict[str, float],
) -> Result:
    motion, rays_from_cloud = scan.motion, scan.rays_from_cloud
    pose = motion.world_from_rays @ rays_from_cloud
    covariance = transform_covariance(motion.covariance, rays_from_cloud)
    twist = twist_covariance = instance = None
    if motion.previous_from_current is not None and motion.period:
        step = compute_relative_pose(
            rays_from_cloud, motion.previous_from_current @ rays_from_cloud
        )
        step_covariance = transform_covariance(motion.step_covariance, rays_from_cloud)
        twist = compute_twist(step) / motion.period
        twist_covariance = convert_to_ros_order(step_covariance, np.eye(3)) / motion.period**2
    if scan.pixel_components is not None:
        instance = number_instances(
            scan.pixel_components[scan.find_point_pixels()], decisions.label
        )
    level_from_cloud = scan.level_from_rays @ rays_from_cloud
    level_from_cloud[2, 3] -= scan.level_from_rays[2, 3]
    return Result(
        **decisions._asdict(),
        pixels=scan.image.source.reshape(scan.image.grid[:2]).copy(),
        seconds=seconds,
        instance=instance,
        pose=pose,
        level_from_cloud=level_from_cloud,
        objects=objects,
        warnings=scan.warnings,
        is_blind=scan.is_blind,
        pose_covariance=convert_to_ros_order(covariance, pose[:3, :3]),
        is_pose_given=motion.is_given,
        twist_covariance=twist_covariance,
        twist=twist,
    )
