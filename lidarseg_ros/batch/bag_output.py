"""Writes a recording as a new rosbag2: converted, or with the node's outputs added."""

import logging
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import NamedTuple

from lidarseg_ros.batch.bag_types import OUTPUT_BUILDER, create_channel, serialise_message
from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.io.bags.clouds import BagScans
from lidarseg_ros.io.bags.writer import BagWriter, create_bag
from lidarseg_ros.io.messages import CLOUD_TOPIC, WORLD_FRAME, Message, to_nanoseconds
from lidarseg_ros.io.overwrite import check_output
from lidarseg_ros.io.recordings import Recording
from lidarseg_ros.io.scans import Scan
from lidarseg_ros.io.tables import build_table
from lidarseg_ros.labeller import Labeller
from lidarseg_ros.outputs.builder import BaseFrame, LabelledScan, OutputBuilder, RateLimiter
from lidarseg_ros.outputs.replay import attach_twists, build_base_pose, build_mounting
from lidarseg_ros.outputs.topics import (
    LATCHED_TOPICS,
    WORLD_TOPICS,
    resolve_topic,
    select_bag_topics,
)
from lidarseg_ros.runtime.concurrency import prefetch_items
from lidarseg_ros.settings import BagSettings

logger = logging.getLogger(__name__)

_PREFETCH_DEPTH = 6  # messages


class _Entry(NamedTuple):
    """An input message, with its cloud and scan if it is one to label."""

    write: Callable[[BagWriter], None]
    time: int  # nanoseconds
    decoded: tuple[Message, Scan] | None = None


def write_bag(
    recording: Recording,
    path: Path,
    labeller: Labeller | None = None,
    overwrite: bool = False,
    settings: BagSettings | None = None,
) -> Iterator[Scan]:
    """Yield each scan once it is written. The bag appears at `path` after the last one."""
    entries, input_topics, adds_clouds = _convert_scans(recording), set(), False
    world_frames: Mapping[str, str] = {}
    if isinstance(recording, BagScans):
        entries, source = _copy_records(recording), recording.bag
        input_topics = {channel.topic for channel in source.counts}
        world_frames = recording.world_frames
        adds_clouds = recording.is_packet_topic and not labeller
        added_topic = resolve_topic("points_labelled") if labeller else CLOUD_TOPIC
        if (labeller or adds_clouds) and added_topic in input_topics:
            raise LidarsegError(f"{source.path}: has {added_topic} already")
        check_output(path, overwrite, [source.path])
        if source.path.resolve() in path.resolve().parents:
            raise LidarsegError(f"{path}: is inside the recording; choose another output path")
    outputs = labeller and _BagOutputs(
        labeller, settings or BagSettings(), input_topics, world_frames
    )
    # Reading, labelling and writing run in three threads.
    labelled_entries = (
        (
            entry,
            outputs.label_cloud(*entry.decoded, entry.time) if outputs and entry.decoded else None,
        )
        for entry in prefetch_items(entries, _PREFETCH_DEPTH)
    )
    with create_bag(path, overwrite) as writer:
        for (write, time, decoded), labelled in prefetch_items(labelled_entries, _PREFETCH_DEPTH):
            write(writer)
            if outputs and labelled:
                outputs.write_scan(writer, time, labelled)
            if decoded and adds_clouds:
                _write_message(CLOUD_TOPIC, time, decoded[0], writer)
            if decoded:
                yield decoded[1]


class _BagOutputs:
    """Labels clouds in one thread, and writes their outputs in another.

    `world_frames` names the frame of the given poses, by the cloud's frame id.
    """

    def __init__(
        self,
        labeller: Labeller,
        settings: BagSettings,
        input_topics: set[str],
        world_frames: Mapping[str, str],
    ) -> None:
        self._labeller, self._map_period = labeller, settings.map_period
        self._builder = OutputBuilder(OUTPUT_BUILDER, labeller.segmenter.classes, settings)
        self._topics = select_bag_topics(settings)
        if labeller.segmenter.settings.temporal == "none":
            self._topics -= WORLD_TOPICS
        for topic in sorted(self._topics):
            if resolve_topic(topic) in input_topics:
                logger.warning("%s is not written: the input has that topic", resolve_topic(topic))
                self._topics.remove(topic)
        self._pending_latched = sorted(self._topics & LATCHED_TOPICS.keys())
        self._map_limiter, self._world_frames = RateLimiter(), world_frames
        self._posed_frames: set[str] = set()

    def label_cloud(self, cloud: Message, scan: Scan, time: int) -> LabelledScan:
        result, semantic_map = self._labeller(scan), None
        if scan.pose is not None:
            self._posed_frames.add(scan.frame)
        world_frame = None
        if scan.frame in self._posed_frames:
            world_frame = self._world_frames.get(scan.frame.lstrip("/"), WORLD_FRAME)
        if "semantic_map" in self._topics and self._map_limiter.try_acquire(
            time * 1e-9, self._map_period
        ):
            semantic_map = self._labeller.segmenter.get_map()
        base = None if scan.base is None else BaseFrame(scan.base_frame, scan.base)
        return LabelledScan(cloud, scan.points, result, world_frame, base, semantic_map)

    def write_scan(self, writer: BagWriter, time: int, scan: LabelledScan) -> None:
        while self._pending_latched:
            topic = self._pending_latched.pop()
            message = self._builder.build_latched_message(topic)
            _write_message(resolve_topic(topic), time, message, writer, is_latched=True)
        for topic, message in self._builder.build_messages(scan, self._topics):
            _write_message(resolve_topic(topic), time, message, writer)


def _write_message(
    topic: str, time: int, message: Message, writer: BagWriter, is_latched: bool = False
) -> None:
    channel = create_channel(topic, message.__msgtype__, is_latched)
    writer.write_parts(channel, time, serialise_message(message))


def _copy_records(recording: BagScans) -> Iterator[_Entry]:
    for record, decoded in recording.read_records():
        yield _Entry(methodcaller("copy_record", *record), record[1], decoded)


def _convert_scans(recording: Recording) -> Iterator[_Entry]:
    first_stamp, has_base_link, builder = None, False, OUTPUT_BUILDER
    for scan, twist in attach_twists(recording):
        first_stamp = scan.stamp if first_stamp is None else first_stamp
        time = to_nanoseconds(scan.stamp, first_stamp)
        if scan.pose is not None:
            messages = {
                "/tf": build_base_pose(builder, scan.pose, time),
                "/odom": builder.build_odometry(scan.pose, time, twist),
            }
            if not has_base_link:
                messages["/tf_static"], has_base_link = build_mounting(builder, time), True
            for topic, message in messages.items():
                is_latched = topic == "/tf_static"
                yield _Entry(
                    partial(_write_message, topic, time, message, is_latched=is_latched), time
                )
        cloud = builder.build_cloud(build_table(scan.points, scan.ring, scan.times), time)
        yield _Entry(partial(_write_message, CLOUD_TOPIC, time, cloud), time, (cloud, scan))
