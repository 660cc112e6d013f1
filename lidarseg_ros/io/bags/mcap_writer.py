"""An MCAP storage plugin for the `rosbags` writer, whose own stores every schema as a ROS type."""

from collections.abc import Mapping
from pathlib import Path
from typing import cast

from mcap.writer import CompressionType, Writer
from rosbags.interfaces import Connection, ConnectionExtRosbag2, MessageDefinitionFormat


class McapStorage:
    """Writes uncompressed chunks, without checksums, which would cost as much as the rest.

    `schemas` has the encoding and data of the topics whose schema is copied unchanged.
    """

    def __init__(
        self, directory: Path, compression: object, schemas: Mapping[str, tuple[str, bytes]]
    ) -> None:
        self.path, self._schemas = directory / f"{directory.name}.mcap", schemas
        self._file = self.path.open("xb")
        self._writer = Writer(self._file, compression=CompressionType.NONE, enable_crcs=False)
        self._writer.start("ros2")
        self._schema_ids: dict[tuple[str, str, bytes], int] = {}
        self._channel_ids: dict[int, int] = {}

    def add_msgtype(self, connection: Connection) -> None:
        """Schemas are added with their connection."""

    def add_connection(self, connection: Connection, offered_qos_profiles: str) -> None:
        is_idl = connection.msgdef.format == MessageDefinitionFormat.IDL
        default = "ros2idl" if is_idl else "ros2msg", connection.msgdef.data.encode()
        schema = connection.msgtype, *self._schemas.get(connection.topic, default)
        if connection.msgtype and schema not in self._schema_ids:
            self._schema_ids[schema] = self._writer.register_schema(*schema)
        assert isinstance(connection.ext, ConnectionExtRosbag2)
        self._channel_ids[connection.id] = self._writer.register_channel(
            connection.topic,
            connection.ext.serialization_format,
            self._schema_ids.get(schema, 0),
            {"offered_qos_profiles": offered_qos_profiles},
        )

    def write(self, connection: Connection, timestamp: int, data: bytes | memoryview) -> None:
        self._writer.add_message(
            self._channel_ids[connection.id], timestamp, cast(bytes, data), timestamp
        )

    def close(self, version: int, metadata: str) -> None:
        with self._file:
            self._writer.add_metadata("rosbag2", {"serialized_metadata": metadata})
            self._writer.finish()

    def abort(self) -> None:
        self._file.close()
