"""An MCAP storage plugin for the `rosbags` writer, whose own stores every schema as a ROS type.

The `mcap` library's writer copies each message into its chunk while it holds the GIL. This one
passes the caller's buffers to the file.
"""

import struct
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from mcap import records
from mcap.data_stream import RecordBuilder
from mcap.opcode import Opcode
from rosbags.interfaces import Connection, ConnectionExtRosbag2, MessageDefinitionFormat

Parts = tuple[bytes | memoryview, ...]  # of one serialised message; each has 1-byte items

_MAGIC = b"\x89MCAP0\r\n"
_CHUNK_BYTES = 1 << 20
_PREFIX_BYTES = 9  # a record's opcode and length
_MESSAGE_HEADER = struct.Struct("<BQHIQQ")  # prefix, channel, sequence, log time, publish time
_CHUNK_HEADER = struct.Struct("<BQQQQIIQ")  # prefix, time span, size, CRC, compression, size


class McapStorage:
    """Writes uncompressed chunks, without checksums, which would cost as much as the rest.

    `schemas` has the encoding and data of the topics whose schema is copied unchanged.
    """

    def __init__(
        self, directory: Path, compression: object, schemas: Mapping[str, tuple[str, bytes]]
    ) -> None:
        self.path, self._copied_schemas = directory / f"{directory.name}.mcap", schemas
        self._file = self.path.open("xb")
        self._file.write(_MAGIC)
        self._write_records([records.Header(profile="ros2", library="lidarseg_ros")])
        self._schemas: dict[tuple[str, str, bytes], records.Schema] = {}
        self._channels: dict[int, records.Channel] = {}  # by connection id
        self._chunk_indexes: list[records.ChunkIndex] = []
        self._message_counts: Counter[int] = Counter()  # by channel id
        self._start_chunk()

    def add_msgtype(self, connection: Connection) -> None:
        """Schemas are added with their connection."""

    def add_connection(self, connection: Connection, offered_qos_profiles: str) -> None:
        is_idl = connection.msgdef.format == MessageDefinitionFormat.IDL
        default = "ros2idl" if is_idl else "ros2msg", connection.msgdef.data.encode()
        encoding, data = self._copied_schemas.get(connection.topic, default)
        key = connection.msgtype, encoding, data
        if connection.msgtype and key not in self._schemas:
            self._schemas[key] = records.Schema(
                id=len(self._schemas) + 1, name=connection.msgtype, encoding=encoding, data=data
            )
            self._write_records([self._schemas[key]])
        assert isinstance(connection.ext, ConnectionExtRosbag2)
        self._channels[connection.id] = records.Channel(
            id=len(self._channels) + 1,
            topic=connection.topic,
            message_encoding=connection.ext.serialization_format,
            schema_id=self._schemas[key].id if connection.msgtype else 0,
            metadata={"offered_qos_profiles": offered_qos_profiles},
        )
        self._write_records([self._channels[connection.id]])

    def write(
        self, connection: Connection, timestamp: int, data: bytes | memoryview | Parts
    ) -> None:
        """`data` is referenced until its chunk is written, so the caller must not modify it."""
        parts = data if isinstance(data, tuple) else (data,)
        channel_id = self._channels[connection.id].id
        size = _MESSAGE_HEADER.size + sum(map(len, parts))
        fields = size - _PREFIX_BYTES, channel_id, 0, timestamp, timestamp
        self._chunk_parts += _MESSAGE_HEADER.pack(Opcode.MESSAGE, *fields), *parts
        self._message_indexes[channel_id].append((timestamp, self._chunk_size))
        self._message_counts[channel_id] += 1
        self._chunk_size += size
        if self._chunk_size > _CHUNK_BYTES:
            self._write_chunk()

    def close(self, version: int, metadata: str) -> None:
        with self._file:
            if self._chunk_size:
                self._write_chunk()
            record = records.Metadata(name="rosbag2", metadata={"serialized_metadata": metadata})
            offset, length = self._write_records([record])
            self._write_records([records.DataEnd(data_section_crc=0)])
            self._write_summary(records.MetadataIndex(offset=offset, length=length, name="rosbag2"))
            self._file.write(_MAGIC)

    def abort(self) -> None:
        self._file.close()

    def _start_chunk(self) -> None:
        self._chunk_parts: list[bytes | memoryview] = []
        # Log time and offset in the chunk, by channel id
        self._message_indexes: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self._chunk_size = 0

    def _write_chunk(self) -> None:
        times = [time for entries in self._message_indexes.values() for time, _ in entries]
        offset, size = self._file.tell(), self._chunk_size
        length = _CHUNK_HEADER.size + size
        fields = length - _PREFIX_BYTES, min(times), max(times), size, 0, 0, size
        self._file.writelines([_CHUNK_HEADER.pack(Opcode.CHUNK, *fields), *self._chunk_parts])
        indexes, index_offsets = RecordBuilder(), {}
        for channel_id, entries in self._message_indexes.items():
            index_offsets[channel_id] = offset + length + indexes.count
            records.MessageIndex(channel_id=channel_id, records=entries).write(indexes)
        self._chunk_indexes.append(
            records.ChunkIndex(
                message_start_time=min(times),
                message_end_time=max(times),
                chunk_start_offset=offset,
                chunk_length=length,
                message_index_offsets=index_offsets,
                message_index_length=self._file.write(indexes.end()),
                compression="",
                compressed_size=size,
                uncompressed_size=size,
            )
        )
        self._start_chunk()

    def _write_summary(self, metadata_index: records.MetadataIndex) -> None:
        chunks = self._chunk_indexes
        statistics = records.Statistics(
            message_count=self._message_counts.total(),
            schema_count=len(self._schemas),
            channel_count=len(self._channels),
            attachment_count=0,
            metadata_count=1,
            chunk_count=len(chunks),
            message_start_time=min((chunk.message_start_time for chunk in chunks), default=0),
            message_end_time=max((chunk.message_end_time for chunk in chunks), default=0),
            channel_message_counts=self._message_counts,
        )
        groups: dict[Opcode, Iterable[records.McapRecord]] = {
            Opcode.SCHEMA: self._schemas.values(),
            Opcode.CHANNEL: self._channels.values(),
            Opcode.STATISTICS: [statistics],
            Opcode.CHUNK_INDEX: chunks,
            Opcode.METADATA_INDEX: [metadata_index],
        }
        summary_start = self._file.tell()
        offsets = [
            records.SummaryOffset(opcode, *self._write_records(group))
            for opcode, group in groups.items()
        ]
        offsets_start = self._write_records(offsets)[0]
        self._write_records([records.Footer(summary_start, offsets_start, summary_crc=0)])

    def _write_records(self, items: Iterable[records.McapRecord]) -> tuple[int, int]:
        """Return their offset in the file, and their length in bytes."""
        builder = RecordBuilder()
        for record in items:
            record.write(builder)
        return self._file.tell(), self._file.write(builder.end())
