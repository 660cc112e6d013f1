"""The message types of a labelled bag. rosbags has all but vision_msgs, whose fields are here."""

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

# Not the readers' store: a ROS 1 bag's own vision_msgs must keep their recorded definitions.
OUTPUT_TYPES = get_typestore(Stores.ROS2_HUMBLE)
for _name, _fields in _VISION_FIELDS.items():
    OUTPUT_TYPES.register(get_types_from_msg("\n".join(_fields), f"vision_msgs/msg/{_name}"))
OUTPUT_BUILDER = MessageBuilder(
    OUTPUT_TYPES.types.__getitem__, lambda data: np.frombuffer(data, np.uint8)
)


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
