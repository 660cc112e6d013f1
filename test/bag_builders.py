"""Small bags for the reader tests, written with the libraries and not with the package."""

import struct

import numpy as np
from mcap.writer import CompressionType
from mcap.writer import Writer as McapWriter
from rosbags import rosbag1

from lidarseg_ros.io.bags.translation import TYPES
from lidarseg_ros.io.bags.writer import BUILD
from lidarseg_ros.io.drivers import CLOUD

POINTS = np.random.default_rng(0).normal(0, 9, (6, 500, 4)).astype(np.float32)


def serialise_cloud(index, encoding="cdr"):
    """Return the stamp in nanoseconds and the bytes of the cloud `POINTS[index]`."""
    time = (10 + index) * 10**8
    data = TYPES.serialize_cdr(BUILD.build_cloud(POINTS[index], time), CLOUD)
    return time, bytes(TYPES.cdr_to_ros1(data, CLOUD) if encoding == "ros1" else data)


def write_mcap(path, indices=range(6), compression="ZSTD", side_channels=(), **options):
    """Each of `side_channels` is a topic, a message encoding, a schema or None, and a message."""
    with path.open("wb") as file:
        options = {"chunk_size": 4000} | options
        writer = McapWriter(file, compression=CompressionType[compression], **options)
        writer.start("ros2")
        definition = TYPES.generate_msgdef(CLOUD, ros_version=2)[0].encode()
        lidar = writer.register_channel(
            "/lidar", "cdr", writer.register_schema(CLOUD, "ros2msg", definition)
        )
        for index in indices:
            time, data = serialise_cloud(index)
            writer.add_message(lidar, time, data, time)
        for topic, encoding, schema, data in side_channels:
            schema_id = writer.register_schema(*schema) if schema else 0
            writer.add_message(writer.register_channel(topic, encoding, schema_id), 1, data, 1)
        writer.finish()
    return path


def write_ros1_bag(path, connections, compression=None):
    """Each of `connections` is a topic, a type, a definition, and its (time, data) records."""
    writer = rosbag1.Writer(path)
    if compression:
        writer.set_compression(writer.CompressionFormat[compression])
    with writer:
        for topic, message_type, definition, records in connections:
            connection = writer.add_connection(topic, message_type, msgdef=definition, md5sum="0")
            for time, data in records:
                writer.write(connection, time, data)
    return path


def build_vlp16_packet(index):
    """Return packet `index` of a VLP-16 at 10 Hz with 75 packets a turn. All ranges are 10 m."""
    returns = struct.pack("<HB", 5000, 7) * 32
    blocks = (struct.pack("<HH", 0xEEFF, (12 * index + i) * 40 % 36000) for i in range(12))
    trailer = struct.pack("<IBB", 1000 + index * 1327, 0x37, 0x22)
    return b"".join(block + returns for block in blocks) + trailer
