"""Clouds from Velodyne packets, which identify their sensor model."""

import numpy as np
import velodyne_decoder

from lidarseg_ros.errors import wrap_errors
from lidarseg_ros.io.bags.writer import BUILD
from lidarseg_ros.io.messages import Message, get_stamp_seconds
from lidarseg_ros.io.tables import pack_fields


class PacketDecoder:
    """Converts each `VelodyneScan` of one sensor to a PointCloud2 with the same header."""

    def __init__(self) -> None:
        self._decoder = velodyne_decoder.ScanDecoder(velodyne_decoder.Config())

    def decode_scan(self, scan: Message) -> Message:
        packets = velodyne_decoder.PacketVector()
        for packet in scan.packets:
            stamp = packet.stamp.sec + packet.stamp.nanosec * 1e-9
            packets.append(velodyne_decoder.VelodynePacket(stamp, packet.data.tolist()))
        with wrap_errors("Velodyne packets", RuntimeError):
            if not scan.packets:
                raise ValueError("the message has no packet")
            reference, points = self._decoder.decode(packets, as_pcl_structs=True)
        table = convert_decoded_points(points, reference.host - get_stamp_seconds(scan))
        cloud = BUILD.build_cloud(table, 0)
        cloud.header = scan.header
        return cloud


def convert_decoded_points(points: np.ndarray, time_offset: float) -> np.ndarray:
    """Return the fields of velodyne_pointcloud, whose `time` is seconds after the cloud's stamp.

    `time_offset` is the decoder's reference time minus that stamp.
    """
    fields = {name: points[name] for name in ("x", "y", "z", "intensity")}
    fields["ring"] = points["ring"].astype(np.uint16)
    fields["time"] = (points["time"].astype(np.float64) + time_offset).astype(np.float32)
    return pack_fields(fields)
