"""ROS 1's `.bag` files."""

from collections import Counter
from collections.abc import Collection, Iterator
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

from rosbags.interfaces import Connection
from rosbags.rosbag1.reader import Reader, decompressors

from lidarseg_ros.io.bags.storage import (
    Channel,
    DamageHandler,
    Record,
    decompress_data,
    to_ros2_type_name,
)
from lidarseg_ros.io.limits import MAX_RECORD_BYTES

_MAGIC = b"#ROSBAG V2.0\n"
_MESSAGE, _CHUNK, _CONNECTION = b"\2", b"\5", b"\7"


def count_messages(path: Path) -> dict[Channel, int]:
    counts: Counter[Channel] = Counter()
    with Reader(path) as reader:
        for connection in reader.connections:
            counts[_convert_connection(connection)] += connection.msgcount
    return counts


def read_records(
    path: Path, topics: Collection[str], is_indexed: bool, on_damage: DamageHandler
) -> Iterator[Record]:
    if is_indexed:
        with Reader(path) as reader:
            _limit_decompression(reader, path)
            if selected := [c for c in reader.connections if not topics or c.topic in topics]:
                for connection, time, data in reader.messages(selected):
                    yield _convert_connection(connection), time, data
        return
    with path.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise ValueError("not a ROS 1 bag")
        for record in _read_sequentially(file, {}, path):
            if not topics or record[0].topic in topics:
                yield record


def _limit_decompression(reader: Reader, path: Path) -> None:
    bounded = {
        function: partial(decompress_data, compression=name, source=path)
        for name, function in decompressors.items()
    }
    reader.chunks = {
        offset: chunk._replace(decompressor=bounded[chunk.decompressor])
        for offset, chunk in reader.chunks.items()
    }


def _convert_connection(connection: Connection) -> Channel:
    latched = bool(getattr(connection.ext, "latching", False))
    return Channel(
        connection.topic, connection.msgtype, "ros1", connection.msgdef.data, latched=latched
    )


def _read_sequentially(
    file: BinaryIO, channels: dict[bytes, Channel], path: Path
) -> Iterator[Record]:
    """`rosbags` needs the index at the end of the file."""
    while header := _parse_fields(_read_block(file)[0]):
        data, is_complete = _read_block(file)
        if header[b"op"] == _CHUNK:
            contents = decompress_data(data, header[b"compression"].decode(), path)
            yield from _read_sequentially(BytesIO(contents), channels, path)
        elif header[b"op"] == _CONNECTION and is_complete:
            fields = {key: value.decode() for key, value in _parse_fields(data).items()}
            channels[header[b"conn"]] = Channel(
                header[b"topic"].decode(),
                to_ros2_type_name(fields[b"type"]),
                "ros1",
                fields.get(b"message_definition", ""),
                latched=fields.get(b"latching") == "1",
            )
        elif header[b"op"] == _MESSAGE and is_complete:
            nanoseconds, seconds = divmod(int.from_bytes(header[b"time"], "little"), 1 << 32)
            yield channels[header[b"conn"]], seconds * 10**9 + nanoseconds, data


def _read_block(file: BinaryIO) -> tuple[bytes, bool]:
    """Return a length-prefixed block, and whether it is complete."""
    size = int.from_bytes(file.read(4), "little")
    data = file.read(min(size, MAX_RECORD_BYTES))
    return data, 0 < size == len(data)


def _parse_fields(block: bytes) -> dict[bytes, bytes]:
    file = BytesIO(block)
    return dict(field.partition(b"=")[::2] for field in iter(lambda: _read_block(file)[0], b""))
