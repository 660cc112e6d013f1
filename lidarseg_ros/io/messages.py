"""Standard ROS 2 messages, built from the classes of rclpy or of rosbags."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from lidarseg_ros.geometry.poses import build_pose
from lidarseg_ros.geometry.quaternions import compute_quaternion
from lidarseg_ros.io import pointcloud2
from lidarseg_ros.io.tables import build_table

WORLD_FRAME, SENSOR_FRAME, BASE_FRAME = "odom", "velodyne", "base_link"
CLOUD_TOPIC = "/velodyne_points"
UNKNOWN_COVARIANCE = 1e6 * np.eye(6)
_RECORDED_COVARIANCE = np.diag([0.1**2] * 3 + [0.01**2] * 3)  # assumed for a dataset's poses
Message = Any


def to_nanoseconds(stamp: float, first_stamp: float) -> int:
    """Convert seconds. A drive that starts before 1 s is shifted: to TF, 0 means "the latest"."""
    return round((stamp + max(1 - first_stamp, 0)) * 1e9)


def get_stamp_seconds(message: Message) -> float:
    return float(message.header.stamp.sec + message.header.stamp.nanosec * 1e-9)


def to_pose_matrix(position: Message, rotation: Message) -> np.ndarray | None:
    """Return None for an invalid pose, such as the all-zero quaternion of a starting estimator."""
    xyz = [position.x, position.y, position.z]
    xyzw = [rotation.x, rotation.y, rotation.z, rotation.w]
    if not np.isfinite(xyz + xyzw).all() or not 0.5 < np.linalg.norm(xyzw) < 2:
        return None
    return build_pose(xyz, Rotation.from_quat(xyzw))


class MessageBuilder:
    """Sets every field, since rosbags has no defaults. Times are in nanoseconds, and poses 4x4.

    `get_class` maps a name such as "std_msgs/msg/Header" to its class, and `wrap_array` an
    `array.array` to the library's type for a sequence such as `uint8[]`.
    """

    def __init__(self, get_class: Callable[[str], Any], wrap_array: Callable[[Any], Any]) -> None:
        self._get_class = cache(lambda name: get_class(name.replace("/", "/msg/")))
        self.wrap_array = wrap_array

    def build_message(self, type_name: str, /, **fields: Any) -> Message:
        """`type_name` is such as "std_msgs/Header"."""
        return self._get_class(type_name)(**fields)

    def build_cloud(self, points: np.ndarray, time: int) -> Message:
        """Build a cloud in `SENSOR_FRAME` from a structured array, or from (N, 4) `points`."""
        table = points if points.dtype.names else build_table(points)
        return self.build_cloud_from_layout(
            self.build_header(time, SENSOR_FRAME),
            pointcloud2.encode_cloud(table),
            is_dense=all(np.isfinite(table[axis]).all() for axis in "xyz"),
        )

    def build_cloud_from_layout(
        self,
        header: Message,
        layout: pointcloud2.Layout,
        shape: tuple[int, int] | None = None,
        is_bigendian: bool = False,
        is_dense: bool = True,
    ) -> Message:
        """`shape` is the height and width; None is one row."""
        fields, point_step, data = layout
        height, width = shape or (1, len(data) // point_step)
        cloud = self.build_message(
            "sensor_msgs/PointCloud2",
            header=header,
            height=height,
            width=width,
            fields=[self.build_message("sensor_msgs/PointField", **f._asdict()) for f in fields],
            is_bigendian=is_bigendian,
            point_step=point_step,
            row_step=point_step * width % 2**32,
            data=self.wrap_array(data[:0]),
            is_dense=is_dense,
        )
        # rclpy's constructor and its property would each copy the points into the slot `_data`.
        setattr(cloud, "_data" if hasattr(cloud, "_data") else "data", self.wrap_array(data))
        return cloud

    def build_odometry(
        self,
        pose: np.ndarray,
        time: int,
        twist: np.ndarray | None = None,
        frames: tuple[str, str] = (WORLD_FRAME, SENSOR_FRAME),
        pose_covariance: np.ndarray = _RECORDED_COVARIANCE,
        twist_covariance: np.ndarray | None = _RECORDED_COVARIANCE,
    ) -> Message:
        """`twist` is (6,), angular then linear velocity in the child frame; None is unknown."""
        if twist is None or twist_covariance is None:
            twist_covariance = UNKNOWN_COVARIANCE
        angular, linear = np.zeros((2, 3)) if twist is None else twist.reshape(2, 3)
        velocity = self.build_message(
            "geometry_msgs/Twist",
            linear=self.build_xyz("Vector3", linear),
            angular=self.build_xyz("Vector3", angular),
        )
        return self.build_message(
            "nav_msgs/Odometry",
            header=self.build_header(time, frames[0]),
            child_frame_id=frames[1],
            pose=self.build_pose_with_covariance(
                self.build_pose(pose[:3, 3], compute_quaternion(pose)), pose_covariance
            ),
            twist=self.build_message(
                "geometry_msgs/TwistWithCovariance",
                twist=velocity,
                covariance=twist_covariance.flatten(),
            ),
        )

    def build_tf(
        self, pose: np.ndarray, time: int, frames: tuple[str, str] = (WORLD_FRAME, SENSOR_FRAME)
    ) -> Message:
        """`frames` are the parent and the child."""
        transform = self.build_message(
            "geometry_msgs/Transform",
            translation=self.build_xyz("Vector3", pose[:3, 3]),
            rotation=self._build_quaternion(compute_quaternion(pose)),
        )
        stamped = self.build_message(
            "geometry_msgs/TransformStamped",
            header=self.build_header(time, frames[0]),
            child_frame_id=frames[1],
            transform=transform,
        )
        return self.build_message("tf2_msgs/TFMessage", transforms=[stamped])

    def build_pose(self, position: ArrayLike, xyzw: ArrayLike) -> Message:
        return self.build_message(
            "geometry_msgs/Pose",
            position=self.build_xyz("Point", position),
            orientation=self._build_quaternion(xyzw),
        )

    def build_pose_with_covariance(self, pose: Message, covariance: np.ndarray) -> Message:
        return self.build_message(
            "geometry_msgs/PoseWithCovariance", pose=pose, covariance=covariance.flatten()
        )

    def build_xyz(self, type_name: str, values: ArrayLike) -> Message:
        """`type_name` is "Point" or "Vector3"."""
        x, y, z = np.asarray(values, float).tolist()
        return self.build_message(f"geometry_msgs/{type_name}", x=x, y=y, z=z)

    def build_header(self, time: int, frame: str) -> Message:
        return self.build_message("std_msgs/Header", stamp=self.build_time(time), frame_id=frame)

    def build_time(self, time: int) -> Message:
        seconds, nanoseconds = divmod(time, 10**9)
        return self.build_message("builtin_interfaces/Time", sec=seconds, nanosec=nanoseconds)

    def _build_quaternion(self, xyzw: ArrayLike) -> Message:
        x, y, z, w = np.asarray(xyzw, float).tolist()
        return self.build_message("geometry_msgs/Quaternion", x=x, y=y, z=z, w=w)
