"""Clouds from Livox's `CustomMsg`. Generic deserialisation would build an object for each point."""

import struct

import numpy as np

from lidarseg_ros.errors import wrap_errors
from lidarseg_ros.inputs import check_point_count
from lidarseg_ros.io.bags.storage import Channel
from lidarseg_ros.io.bags.writer import BUILD
from lidarseg_ros.io.messages import Message
from lidarseg_ros.io.tables import pack_fields

_POINT = np.dtype(
    [
        ("offset_time", "<u4"),  # nanoseconds after the message's timebase
        *((axis, "<f4") for axis in "xyz"),
        *((name, "u1") for name in ("reflectivity", "tag", "line")),
    ]
)
_PREFIX = struct.Struct("<4xIII")  # ROS 1's seq or CDR's encapsulation; stamp; length of frame_id
_BODY = struct.Struct("<Q8xI")  # timebase; point_num, lidar_id and rsvd; length of points


def decode_custom_message(channel: Channel, data: bytes) -> Message:
    """Return a PointCloud2 with the fields that the driver publishes with `xfer_format` 0."""
    with wrap_errors(channel.topic, struct.error, TypeError):
        seconds, nanoseconds, frame_length = _PREFIX.unpack_from(data)
        offset = _PREFIX.size + frame_length
        frame = data[_PREFIX.size : offset].rstrip(b"\0").decode()
        stride = _POINT.itemsize
        if channel.encoding == "cdr":  # values are aligned, counting from byte 4
            offset, stride = offset + (4 - offset) % 8, stride + 1
        timebase, point_count = _BODY.unpack_from(data, offset)
        check_point_count(point_count)
        points = np.ndarray(point_count, _POINT, data, offset + _BODY.size, (stride,))
    fields = {axis: points[axis] for axis in "xyz"}
    fields["intensity"] = points["reflectivity"].astype(np.float32)
    fields |= {"tag": points["tag"], "line": points["line"]}
    fields["timestamp"] = points["offset_time"] + np.float64(timebase)
    cloud = BUILD.build_cloud(pack_fields(fields), seconds * 10**9 + nanoseconds)
    cloud.header.frame_id = frame
    return cloud
