"""The message types of a labelled bag. rosbags has most, and the others' fields are here."""

import struct
from dataclasses import replace
from functools import cache

import numpy as np
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from lidarseg_ros.io.bags.mcap_writer import Parts
from lidarseg_ros.io.bags.storage import Channel
from lidarseg_ros.io.drivers import CLOUD
from lidarseg_ros.io.messages import Message, MessageBuilder

_VISION_FIELDS = {  # of version 4, as in Humble and later
    "ObjectHypothesis": ["string class_id", "float64 score"],
    "ObjectHypothesisWithPose": [
        "ObjectHypothesis hypothesis",
        "geometry_msgs/PoseWithCovariance pose",
    ],
    "BoundingBox3D": ["geometry_msgs/Pose center", "geometry_msgs/Vector3 size"],
    "Detection3D": [
        "std_msgs/Header header",
        "ObjectHypothesisWithPose[] results",
        "BoundingBox3D bbox",
        "string id",
    ],
    "Detection3DArray": ["std_msgs/Header header", "Detection3D[] detections"],
    "VisionClass": ["uint16 class_id", "string class_name"],
    "LabelInfo": ["std_msgs/Header header", "VisionClass[] class_map", "float32 threshold"],
}
_AUTOWARE_FIELDS = {
    "ObjectClassification": ["uint8 label", "float32 probability"],
    "Shape": ["uint8 type", "geometry_msgs/Polygon footprint", "geometry_msgs/Vector3 dimensions"],
    "TrackedObjectKinematics": [
        "geometry_msgs/PoseWithCovariance pose_with_covariance",
        "geometry_msgs/TwistWithCovariance twist_with_covariance",
        "geometry_msgs/AccelWithCovariance acceleration_with_covariance",
        "uint8 orientation_availability",
        "bool is_stationary",
    ],
    "TrackedObject": [
        "unique_identifier_msgs/UUID object_id",
        "float32 existence_probability",
        "ObjectClassification[] classification",
        "TrackedObjectKinematics kinematics",
        "Shape shape",
    ],
    "TrackedObjects": ["std_msgs/Header header", "TrackedObject[] objects"],
}
_PACKAGES = {"vision_msgs": _VISION_FIELDS, "autoware_perception_msgs": _AUTOWARE_FIELDS}

# Not the readers' store: a ROS 1 bag's own vision_msgs must keep their recorded definitions.
OUTPUT_TYPES = get_typestore(Stores.ROS2_HUMBLE)
OUTPUT_TYPES.register(
    {
        type_name: definition
        for package, types in _PACKAGES.items()
        for name, fields in types.items()
        for type_name, definition in get_types_from_msg(
            "\n".join(fields), f"{package}/msg/{name}"
        ).items()
    }
)
OUTPUT_BUILDER = MessageBuilder(OUTPUT_TYPES.types.__getitem__, np.asarray)


@cache
def create_channel(topic: str, type_name: str, is_latched: bool) -> Channel:
    definition = OUTPUT_TYPES.generate_msgdef(type_name, ros_version=2)[0]
    digest = OUTPUT_TYPES.hash_rihs01(type_name)
    return Channel(topic, type_name, "cdr", definition, digest, latched=is_latched)


def serialise_message(message: Message) -> Parts:
    """Return `message` in CDR. A cloud's points are one of the parts, and are not copied."""
    if message.__msgtype__ != CLOUD:
        return (OUTPUT_TYPES.serialize_cdr(message, message.__msgtype__),)
    empty = replace(message, data=message.data[:0])
    # It ends with the uint32 length of `data`, and `is_dense`.
    encoded = OUTPUT_TYPES.serialize_cdr(empty, CLOUD, little_endian=True)
    length = struct.pack("<I", len(message.data))
    return encoded[:-5], length, memoryview(message.data), encoded[-1:]
