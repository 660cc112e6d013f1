"""Writes a new rosbag2."""

import logging
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from rosbags.convert.converter import LATCH
from rosbags.interfaces import Connection
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.rosbag2.metadata import parse_qos

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.io.atomic import commit_output, stage_output
from lidarseg_ros.io.bags.mcap_writer import McapStorage, Parts
from lidarseg_ros.io.bags.storage import Channel
from lidarseg_ros.io.bags.translation import TYPES, convert_to_ros2, get_definition_and_hash
from lidarseg_ros.io.messages import Message, MessageBuilder
from lidarseg_ros.io.overwrite import SIGNATURE, check_output, check_replaceable, is_own_output
from lidarseg_ros.io.paths import list_bag_files

logger = logging.getLogger(__name__)
BUILD = MessageBuilder(TYPES.types.__getitem__, np.asarray)


class BagWriter:
    """Adds new and copied messages to a bag. Times are log times in nanoseconds."""

    def __init__(self, writer: Writer, schemas: dict[str, tuple[str, bytes]]) -> None:
        self._writer, self._schemas = writer, schemas
        self._accepts_parts = isinstance(writer.storage, McapStorage)
        self._connections: dict[tuple[str, str], Connection] = {}
        self._failed_topics: set[str] = set()

    def write(self, topic: str, time: int, message: Message) -> None:
        key = topic, message.__msgtype__
        if key not in self._connections:
            self._connections[key] = self._writer.add_connection(*key, typestore=TYPES)
        self._writer.write(self._connections[key], time, TYPES.serialize_cdr(message, key[1]))

    def copy_record(self, channel: Channel, time: int, data: bytes) -> None:
        """A ROS 1 message is converted, or else skipped with one warning for its topic."""
        try:
            channel, translate = convert_to_ros2(channel)
            converted = translate(data)
        except Exception as error:  # generated converters raise any type
            if channel.topic not in self._failed_topics:
                self._failed_topics.add(channel.topic)
                logger.warning("%s cannot be copied: %s", channel.topic, str(error) or repr(error))
            return
        self.write_parts(channel, time, (converted,))

    def write_parts(self, channel: Channel, time: int, parts: Parts) -> None:
        """Write one ROS 2 message, the concatenation of `parts`, which must stay unmodified."""
        key = channel.topic, channel.message_type
        if key not in self._connections:
            definition, type_hash = get_definition_and_hash(channel)
            if channel.schema and (channel.schema[1] or channel.encoding != "cdr"):
                self._schemas[channel.topic] = channel.schema
            self._connections[key] = self._writer.add_connection(
                *key,
                msgdef=definition,
                rihs01=type_hash,
                serialization_format=channel.encoding,
                offered_qos_profiles=LATCH if channel.latched else _parse_qos(channel),
            )
        data: Any = parts
        if not self._accepts_parts:
            data = parts[0] if len(parts) == 1 else b"".join(parts)
        self._writer.write(self._connections[key], time, data)


@contextmanager
def create_bag(path: Path, overwrite: bool = False) -> Iterator[BagWriter]:
    """Write one `.mcap` or `.db3` file, or else a directory with SQLite storage, for Humble."""
    check_output(path, overwrite)
    suffix = path.suffix.lower()
    if suffix == ".bag":
        raise LidarsegError(f"{path}: the output is a ROS 2 bag: name a directory, .mcap or .db3")
    storage = StoragePlugin.MCAP if suffix == ".mcap" else StoragePlugin.SQLITE3
    is_single_file = suffix in (".mcap", ".db3")
    with stage_output(path) as temporary_path:
        directory = temporary_path.with_name("bag") if is_single_file else temporary_path
        writer = Writer(directory, version=8, storage_plugin=storage)
        schemas: dict[str, tuple[str, bytes]] = {}
        mcap_plugin: Any = partial(McapStorage, schemas=schemas)
        writer.STORAGE_PLUGINS = {**Writer.STORAGE_PLUGINS, StoragePlugin.MCAP: mcap_plugin}
        try:
            with writer:
                writer.set_custom_data("generator", SIGNATURE)
                yield BagWriter(writer, schemas)
        except sqlite3.Error as error:  # how SQLite reports a full disk
            raise LidarsegError(f"{path}: cannot be written: {error}") from error
        check_replaceable([path], overwrite)  # another process may have written it since
        if is_single_file:
            commit_output(next(directory.glob(f"*{suffix}")), path)
        else:
            check_replaceable([path / file.name for file in directory.iterdir()], overwrite)
            commit_output(directory, path, [*filter(is_own_output, list_bag_files(path))])


def _parse_qos(channel: Channel) -> list:
    try:
        return list(parse_qos(channel.qos))
    except Exception as error:  # of the YAML parser, or of a missing key
        logger.warning("%s: its QoS profile cannot be copied: %r", channel.topic, error)
        return []
