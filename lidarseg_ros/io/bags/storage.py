"""The interface of the bag storage formats, and bounded decompression."""

import bz2
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import lz4.frame
import zstandard

from lidarseg_ros.io.limits import MAX_RECORD_BYTES, SizeLimitError

_BLOCK_BYTES = 1 << 22
_DECOMPRESSORS: dict[str, Callable[[BytesIO], Any]] = {
    "bz2": bz2.open,
    "lz4": lz4.frame.open,
    "zstd": lambda file: zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True),
}


class Channel(NamedTuple):
    """A topic with its message type, as a bag stores it."""

    topic: str
    message_type: str  # such as sensor_msgs/msg/PointCloud2
    encoding: str  # cdr or ros1; an MCAP may have others, such as json
    definition: str = ""
    type_hash: str = ""
    qos: str = ""  # as rosbag2 stores it
    latched: bool = False  # ROS 1's only quality of service
    schema: tuple[str, bytes] | None = None  # an MCAP's schema encoding and data, unchanged


Record = tuple[Channel, int, bytes]  # with its log time in nanoseconds
DamageHandler = Callable[[Exception], None]


class Storage(Protocol):
    """One file format."""

    def count_messages(self, path: Path) -> dict[Channel, int]:
        """Read the counts from the file's index. Raises if there is none."""

    def read_records(
        self, path: Path, topics: Collection[str], is_indexed: bool, on_damage: DamageHandler
    ) -> Iterator[Record]:
        """Yield the records of `topics`, or of all if it is empty.

        Without an index, it reads from the start and raises where the file ends. `on_damage` gets
        the error of each part that is skipped.
        """


def to_ros2_type_name(message_type: str) -> str:
    """Insert `/msg/` into a ROS 1 name. Action, service and other names are returned unchanged."""
    return message_type.replace("/", "/msg/") if message_type.count("/") == 1 else message_type


def decompress_data(data: bytes, compression: str, source: object) -> bytes:
    """Decompress up to the size limit. Truncated `data` gives the part that can be decoded."""
    if compression in ("", "none"):
        return data
    if compression not in _DECOMPRESSORS:
        raise ValueError(f"unknown compression {compression[:20]!r}")
    output = BytesIO()
    with _DECOMPRESSORS[compression](BytesIO(data)) as stream, suppress(EOFError):
        while block := stream.read1(_BLOCK_BYTES):
            if output.tell() + len(block) > MAX_RECORD_BYTES:
                raise SizeLimitError(
                    f"{source}: one record decompresses to over the limit of "
                    f"{MAX_RECORD_BYTES:,} bytes"
                )
            output.write(block)
    return output.getvalue()
