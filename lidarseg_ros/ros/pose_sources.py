"""The sensor's pose and mounting at a scan's stamp, from TF, odometry and the settings."""

import math
import threading
import time
from dataclasses import dataclass
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
from nav_msgs.msg import Odometry
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from scipy.spatial.transform import Rotation
from sensor_msgs.msg import PointCloud2

from lidarseg_ros.geometry.poses import PoseHistory, build_pose
from lidarseg_ros.io.lidar_frames import list_lidar_frames, select_viewpoint
from lidarseg_ros.io.messages import Message, get_stamp_seconds, to_pose_matrix
from lidarseg_ros.labeller import MAX_FRAME_IDS
from lidarseg_ros.settings import NodeSettings

_POLL_SECONDS = 0.002
_MAX_MISSED_POSES = 5  # consecutive scans without a pose, after which a source counts as silent
_RETRY_INTERVAL_SCANS = 10  # a silent source is waited for only this often
_MIN_TIME_JUMP_SECONDS = 0.5


class SensorLocation(NamedTuple):
    """`pose`, `viewpoint`, `up` and `base` as in `InputScan`, each None if it is unknown."""

    pose: np.ndarray | None = None
    viewpoint: np.ndarray | None = None
    up: np.ndarray | None = None
    base: np.ndarray | None = None
    world_frame: str | None = None  # of the latest pose of this frame id


@dataclass
class _FrameState:
    source: str | None = None
    world_frame: str | None = None
    miss_count: int = 0
    last_stamp: float = -math.inf


class PoseSources:
    """Callbacks run in the executor's thread, and `locate_sensor` in the worker's."""

    def __init__(self, node: Node, settings: NodeSettings) -> None:
        self._node, self._logger, self.settings = node, node.get_logger(), settings
        self._tf = None
        if find_spec("tf2_ros"):
            from lidarseg_ros.ros.tf import Transforms

            self._tf = Transforms(node)
        self._lock = threading.Lock()
        self._history = PoseHistory()
        self._odometry_frames: tuple[str, str] | None = None  # parent and child
        self._states: dict[str, _FrameState] = {}  # by frame id, least recently used first
        self._state = _FrameState()  # of the latest scan
        any_publisher = QoSProfile(depth=100, reliability=ReliabilityPolicy.BEST_EFFORT)
        self._odometry = node.create_subscription(
            Odometry, "odom", self._on_odometry, any_publisher
        )

    def describe_source(self, is_pose_given: bool) -> str:
        """`is_pose_given` is that of the latest scan's result."""
        if self.settings.temporal == "none":
            return "none needed"
        return (is_pose_given and self._state.source) or "the scans"

    def close(self) -> None:
        self._node.destroy_subscription(self._odometry)
        if self._tf:
            self._tf.close()

    def locate_sensor(self, cloud: PointCloud2, arrival_time: float) -> SensorLocation:
        """If a pose source exists, wait until `pose_timeout` after the monotonic `arrival_time`."""
        if not cloud.height * cloud.width:
            return SensorLocation()
        self._select_state(cloud.header.frame_id, get_stamp_seconds(cloud))
        needs_pose = self.settings.temporal != "none"
        pose = self._wait_for_pose(cloud, arrival_time) if needs_pose else None
        viewpoint, up = self._get_viewpoint(cloud.header), self._get_up(cloud.header)
        base = self._get_base(cloud.header)
        return SensorLocation(pose, viewpoint, up, base, self._state.world_frame)

    def _select_state(self, frame: str, stamp: float) -> None:
        self._state = self._states[frame] = self._states.pop(frame, _FrameState())
        if len(self._states) > MAX_FRAME_IDS:
            del self._states[next(iter(self._states))]
        if self._tf and stamp < self._state.last_stamp - _MIN_TIME_JUMP_SECONDS:
            self._tf.clear()  # the buffer rejects transforms older than those that it has
        self._state.last_stamp = stamp

    def _get_up(self, header: Message) -> np.ndarray | None:
        """Return the z axis of the vehicle, or else of the fixed frame, in the cloud's frame."""
        transform = self._get_configured_mounting()
        for reference in (self.settings.base_frame, self.settings.fixed_frame):
            if transform is None:
                transform = self._get_nearest_transform(reference, header.frame_id, header.stamp)
        return None if transform is None else transform[2, :3]

    def _get_base(self, header: Message) -> np.ndarray | None:
        """Return the pose of `base_frame` in the cloud's frame, by TF or else by `mounting`."""
        if header.frame_id == self.settings.base_frame:
            return np.eye(4)
        base = self._get_nearest_transform(header.frame_id, self.settings.base_frame, header.stamp)
        mounting = self._get_configured_mounting()
        return np.linalg.inv(mounting) if base is None and mounting is not None else base

    def _get_viewpoint(self, header: Message) -> np.ndarray | None:
        """Return the LiDAR's pose in the cloud's frame. A merged cloud has no one viewpoint."""
        if not self._tf:
            return None
        frame, sensor_frame = header.frame_id.lstrip("/"), self.settings.sensor_frame
        names = [sensor_frame] if sensor_frame else list_lidar_frames(self._tf.get_parents(), frame)
        return select_viewpoint(self._get_nearest_transform(frame, n, header.stamp) for n in names)

    def _wait_for_pose(self, cloud: PointCloud2, arrival_time: float) -> np.ndarray | None:
        state, frame, fixed_frame = self._state, cloud.header.frame_id, self.settings.fixed_frame
        mounting = self._get_mounting(frame)
        is_own_tf = self.settings.publish_tf and frame != fixed_frame
        is_in_tf = not is_own_tf and self._get_transform(fixed_frame, frame) is not None
        skips_wait = (
            state.miss_count >= _MAX_MISSED_POSES and state.miss_count % _RETRY_INTERVAL_SCANS
        )
        deadline = arrival_time + (0 if skips_wait else self.settings.pose_timeout)
        while True:
            is_late = time.monotonic() >= deadline
            pose = self._get_transform(fixed_frame, frame, cloud.header.stamp) if is_in_tf else None
            if pose is not None:
                return self._accept_pose(pose, "TF", fixed_frame, frame)
            # TF gets the whole timeout while it is the source, so that the two do not alternate.
            awaits_tf = is_in_tf and not is_late and not (state.source or "").startswith("odometry")
            if mounting is not None and not awaits_tf:
                with self._lock:
                    pose = self._history.get_pose(get_stamp_seconds(cloud))
                    frames = self._odometry_frames
                if pose is not None and frames:
                    return self._accept_pose(pose @ mounting, "odometry", frames[0], frame)
            if is_late or not (is_in_tf or mounting is not None):
                self._record_miss(frame, mounting)
                return None
            time.sleep(_POLL_SECONDS)

    def _on_odometry(self, message: Odometry) -> None:
        pose = to_pose_matrix(message.pose.pose.position, message.pose.pose.orientation)
        frames = message.header.frame_id, message.child_frame_id
        with self._lock:
            if frames != self._odometry_frames:
                self._history, self._odometry_frames = PoseHistory(), frames
            if pose is not None:
                self._history.add_pose(get_stamp_seconds(message), pose)

    def _get_transform(
        self, target: str, source: str, stamp: Message | None = None
    ) -> np.ndarray | None:
        return self._tf.get_transform(target, source, stamp) if self._tf else None

    def _get_nearest_transform(self, target: str, source: str, stamp: Message) -> np.ndarray | None:
        transform = self._get_transform(target, source, stamp)
        return self._get_transform(target, source) if transform is None else transform

    def _get_configured_mounting(self) -> np.ndarray | None:
        values = self.settings.mounting
        return build_pose(values[:3], Rotation.from_euler("xyz", values[3:])) if values else None

    def _get_mounting(self, frame: str) -> np.ndarray | None:
        """Return the transform from the cloud's frame to odometry's child frame."""
        if self._odometry_frames is None:
            return None
        if self.settings.mounting:
            return self._get_configured_mounting()
        child_frame = self._odometry_frames[1]
        return np.eye(4) if child_frame in ("", frame) else self._get_transform(child_frame, frame)

    def _accept_pose(
        self, pose: np.ndarray, source_name: str, world_frame: str, frame: str
    ) -> np.ndarray | None:
        state, source = self._state, f"{source_name}, {world_frame} to {frame}"
        previous_source, state.source, state.miss_count = state.source, source, 0
        if source != previous_source:
            self._logger.info(f"Poses come from {source}")
        if previous_source not in (None, source):
            return None  # two sources need not share a world frame, so this scan is registered
        state.world_frame = world_frame
        return pose

    def _record_miss(self, frame: str, mounting: np.ndarray | None) -> None:
        self._state.miss_count += 1
        if self._state.miss_count != _MAX_MISSED_POSES:
            return
        self._state.source = None
        cause = f"neither TF ({self.settings.fixed_frame} to {frame}) nor odometry has their poses"
        if self._odometry_frames and mounting is None:
            cause = (
                f"odometry tracks {self._odometry_frames[1]}, and TF has no transform from it to "
                f"{frame}; publish that transform or set `mounting`"
            )
        self._logger.info(f"Motion comes from the scans: {cause}")
