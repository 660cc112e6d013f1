"""Tracked objects as autoware_perception_msgs/TrackedObjects, in the world frame."""

import hashlib
from collections.abc import Sequence

import numpy as np

from lidarseg_ros.geometry.quaternions import compute_quaternion
from lidarseg_ros.io.messages import UNKNOWN_COVARIANCE, Message, MessageBuilder
from lidarseg_ros.model.classes import SemanticClass
from lidarseg_ros.objects.tracked_object import TrackedObject
from lidarseg_ros.outputs.objects import compute_pose_covariance

_LABELS = {  # ObjectClassification.label by class name; any other class is 0, unknown
    "car": 1,
    "truck": 2,
    "other-vehicle": 2,
    "construction-vehicle": 2,
    "bus": 3,
    "trailer": 4,
    "motorcycle": 5,
    "motorcyclist": 5,
    "bicycle": 6,
    "bicyclist": 6,
    "person": 7,
}
_SIGN_UNKNOWN, _AVAILABLE = 1, 2  # TrackedObjectKinematics.orientation_availability
_BOUNDING_BOX = 0  # Shape.type
_ANGULAR_VELOCITY_VARIANCE = 0.5**2  # (rad/s)²; the motion model assumes no turn


class TrackedObjectsBuilder:
    """An object's UUID is a hash of the cloud's frame id, then its track id in 4 bytes."""

    def __init__(self, builder: MessageBuilder, classes: Sequence[SemanticClass]) -> None:
        self._builder = builder
        self._labels = {c.id: _LABELS.get(c.name.removeprefix("moving-"), 0) for c in classes}
        build, zero = builder.build_message, builder.build_xyz("Vector3", (0, 0, 0))
        self._zero_vector, self._no_footprint = zero, build("geometry_msgs/Polygon", points=[])
        self._unknown_acceleration = build(
            "geometry_msgs/AccelWithCovariance",
            accel=build("geometry_msgs/Accel", linear=zero, angular=zero),
            covariance=UNKNOWN_COVARIANCE.flatten(),
        )

    def build_objects(
        self,
        header: Message,
        cloud_frame: str,
        world_from_cloud: np.ndarray,
        objects: Sequence[TrackedObject],
    ) -> Message:
        """`header` names the world frame, and `objects` are in the cloud's."""
        build, messages = self._builder.build_message, []
        uuid_prefix = hashlib.sha256(cloud_frame.encode()).digest()[:12]
        for tracked in objects:
            uuid = np.frombuffer(bytearray(uuid_prefix + tracked.id.to_bytes(4, "big")), np.uint8)
            classification = build(
                "autoware_perception_msgs/ObjectClassification",
                label=self._labels[tracked.label],
                probability=float(tracked.probability),
            )
            shape = build(
                "autoware_perception_msgs/Shape",
                type=_BOUNDING_BOX,
                footprint=self._no_footprint,
                dimensions=self._builder.build_xyz("Vector3", tracked.size),
            )
            message = build(
                "autoware_perception_msgs/TrackedObject",
                object_id=build("unique_identifier_msgs/UUID", uuid=uuid),
                existence_probability=1.0,  # only confirmed tracks are reported
                classification=[classification],
                kinematics=self._build_kinematics(tracked, world_from_cloud),
                shape=shape,
            )
            messages.append(message)
        return build("autoware_perception_msgs/TrackedObjects", header=header, objects=messages)

    def _build_kinematics(self, tracked: TrackedObject, world_from_cloud: np.ndarray) -> Message:
        """The pose is in the world frame, and the twist in the object's own."""
        builder, rotation, axes = self._builder, world_from_cloud[:3, :3], tracked.orientation
        pose = builder.build_pose(
            rotation @ tracked.position + world_from_cloud[:3, 3],
            compute_quaternion(rotation @ axes),
        )
        twist = builder.build_message(
            "geometry_msgs/Twist",
            linear=builder.build_xyz("Vector3", tracked.velocity @ axes),
            angular=self._zero_vector,
        )
        twist_covariance = _ANGULAR_VELOCITY_VARIANCE * np.eye(6)
        twist_covariance[:3, :3] = axes.T @ tracked.covariance[3:, 3:] @ axes
        return builder.build_message(
            "autoware_perception_msgs/TrackedObjectKinematics",
            pose_with_covariance=builder.build_pose_with_covariance(
                pose, compute_pose_covariance(tracked, rotation)
            ),
            twist_with_covariance=builder.build_message(
                "geometry_msgs/TwistWithCovariance",
                twist=twist,
                covariance=twist_covariance.ravel(),
            ),
            acceleration_with_covariance=self._unknown_acceleration,
            orientation_availability=_AVAILABLE if tracked.moving else _SIGN_UNKNOWN,
            is_stationary=not tracked.moving,
        )
