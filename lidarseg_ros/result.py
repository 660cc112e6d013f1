"""What `Segmenter` returns for a scan."""

from dataclasses import dataclass

import numpy as np

from lidarseg_ros.geometry.poses import compute_relative_pose, compute_twist
from lidarseg_ros.ground.obstacles import add_other_object
from lidarseg_ros.inference.refinement import number_instances
from lidarseg_ros.model.classes import get_obstacle_ids
from lidarseg_ros.objects.clustering import compute_level_frame
from lidarseg_ros.objects.tracker import TrackedObject, Tracks
from lidarseg_ros.odometry.uncertainty import convert_to_ros_order, transform_covariance
from lidarseg_ros.preprocessing.preprocessor import PreprocessedScan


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


def build_result(scan: PreprocessedScan, tracks: Tracks, seconds: dict[str, float]) -> Result:
    image = scan.projected.image
    labels = tracks.labels
    if labels.instance is not None:  # the ground and tracking stages may have changed labels
        labels = labels._replace(instance=number_instances(labels.instance, labels.label))
    motion, twist = scan.motion, _compute_velocity(scan)
    pose = motion.world_from_rays @ scan.rays_from_cloud
    covariance = transform_covariance(motion.covariance, scan.rays_from_cloud)
    twist_covariance = None
    if twist is not None and motion.period:
        step_covariance = transform_covariance(motion.step_covariance, scan.rays_from_cloud)
        twist_covariance = convert_to_ros_order(step_covariance, np.eye(3)) / motion.period**2
    return Result(
        **labels._asdict(),
        pixels=image.source.reshape(image.grid.height, image.grid.width).copy(),
        seconds=seconds,
        pose=pose,
        obstacle=np.isin(labels.label, get_obstacle_ids(add_other_object(scan.metadata.classes))),
        level_from_cloud=compute_level_frame(scan.projected.ground.up) @ scan.rays_from_cloud,
        moving=tracks.moving,
        track_id=tracks.track_id,
        objects=tracks.objects,
        warnings=scan.warnings,
        is_blind=scan.is_blind,
        pose_covariance=convert_to_ros_order(covariance, pose[:3, :3]),
        is_pose_given=motion.is_given,
        twist_covariance=twist_covariance,
        twist=twist,
    )


def _compute_velocity(scan: PreprocessedScan) -> np.ndarray | None:
    if scan.alignment is None or not scan.motion.period:
        return None
    step = scan.alignment.previous_from_current @ scan.rays_from_cloud
    return compute_twist(compute_relative_pose(scan.rays_from_cloud, step)) / scan.motion.period
