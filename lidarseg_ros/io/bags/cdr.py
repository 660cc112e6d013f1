"""A `.cdr` file: one serialised PointCloud2, as a recording of one message."""

from collections.abc import Collection, Iterator
from pathlib import Path

from lidarseg_ros.io.bags.storage import Channel, DamageHandler, Record
from lidarseg_ros.io.drivers import CLOUD
from lidarseg_ros.io.limits import check_byte_count

_CHANNEL = Channel("/points", CLOUD, "cdr")


def count_messages(path: Path) -> dict[Channel, int]:
    return {_CHANNEL: 1}


def read_records(
    path: Path, topics: Collection[str], is_indexed: bool, on_damage: DamageHandler
) -> Iterator[Record]:
    if not topics or _CHANNEL.topic in topics:
        check_byte_count(path.stat().st_size, path)
        yield _CHANNEL, 0, path.read_bytes()
