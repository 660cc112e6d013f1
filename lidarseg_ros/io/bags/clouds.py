"""The clouds of a bag, with their poses and mounting."""

import logging
from collections.abc import Collection, Iterator

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.io import pointcloud2
from lidarseg_ros.io.bags.livox import decode_custom_message
from lidarseg_ros.io.bags.poses import BagPoses
from lidarseg_ros.io.bags.reader import Bag
from lidarseg_ros.io.bags.storage import Channel, Record
from lidarseg_ros.io.bags.velodyne import PacketDecoder
from lidarseg_ros.io.drivers import (
    CLOUD,
    LIVOX_SCANS,
    PACKET_DRIVERS,
    VELODYNE_SCAN,
    get_driver_advice,
)
from lidarseg_ros.io.messages import Message, get_stamp_seconds
from lidarseg_ros.io.scans import Scan

logger = logging.getLogger(__name__)
_MAX_LOGGED_ERRORS = 5


def select_topic(bag: Bag, topic: str | None) -> str:
    """Return `topic`, or else the only PointCloud2 topic, or else the only one of packets."""
    clouds, packets = bag.list_topics(CLOUD), bag.list_topics(VELODYNE_SCAN, *LIVOX_SCANS)
    named = [name for name in clouds + packets if topic and name.lstrip("/") == topic.lstrip("/")]
    if len(candidates := named if topic else clouds or packets) == 1:
        return candidates[0]
    if clouds or packets:
        names = ", ".join(clouds + packets)
        raise LidarsegError(f"{bag.path}: name the topic to label, one of: {names}")
    advice = [
        get_driver_advice(channel.topic, channel.message_type)
        for channel in bag.counts
        if channel.message_type in PACKET_DRIVERS
    ]
    raise LidarsegError("; ".join([f"{bag.path}: has no PointCloud2 topic", *advice[:1]]))


class BagScans:
    """A `Recording` of one topic. A malformed cloud is logged and skipped."""

    def __init__(self, bag: Bag, topic: str | None, odom_topic: str | None) -> None:
        self.bag, self.topic = bag, select_topic(bag, topic)
        self.files, self.data_losses = bag.files, bag.data_losses
        self.is_packet_topic = self.topic not in bag.list_topics(CLOUD)
        self._poses = BagPoses(bag, self.topic, odom_topic)
        self.world_frames = self._poses.world_frames

    def __len__(self) -> int:
        return sum(count for c, count in self.bag.counts.items() if c.topic == self.topic)

    def __iter__(self) -> Iterator[Scan]:
        return (decoded[1] for _, decoded in self.read_records([self.topic]) if decoded)

    def read_records(
        self, topics: Collection[str] = ()
    ) -> Iterator[tuple[Record, tuple[Message, Scan] | None]]:
        """Yield the records of `topics`, or of all, with each valid cloud's message and scan."""
        packet_decoder, cloud_count, errors = PacketDecoder(), 0, []
        for record in self.bag.read_records(topics):
            channel, _, data = record
            decoded = None
            if channel.topic == self.topic:
                try:
                    cloud = self._decode_cloud(channel, data, packet_decoder)
                    decoded = cloud, self._build_scan(cloud, f"{cloud_count:06}")
                except LidarsegError as error:
                    errors.append(str(error))
                    if len(errors) <= _MAX_LOGGED_ERRORS:
                        logger.warning("Cloud %d is skipped: %s", cloud_count, error)
                cloud_count += 1
            yield record, decoded
        if len(errors) == cloud_count:
            cause = errors[0] if errors else "the file is damaged"
            raise LidarsegError(f"{self.bag.path}: no cloud on {self.topic} can be read: {cause}")
        if errors:
            logger.warning("%d of %d clouds were skipped", len(errors), cloud_count)

    def _decode_cloud(self, channel: Channel, data: bytes, decoder: PacketDecoder) -> Message:
        if channel.message_type in LIVOX_SCANS:
            return decode_custom_message(channel, data)
        message = self.bag.decode_message(channel, data)
        return decoder.decode_scan(message) if self.is_packet_topic else message

    def _build_scan(self, cloud: Message, name: str) -> Scan:
        stamp, frame = get_stamp_seconds(cloud), cloud.header.frame_id
        points, ring, times = pointcloud2.decode_cloud(cloud)
        location = self._poses.locate_cloud(frame, stamp)._asdict()
        table = pointcloud2.view_records(cloud) if len(points) else None
        return Scan(
            points, ring, times, stamp=stamp, frame=frame, name=name, table=table, **location
        )
