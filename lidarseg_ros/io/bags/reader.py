"""A bag in any storage format. `metadata.yaml` is never read, so it may be missing."""

import logging
import weakref
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import zstandard

from lidarseg_ros.errors import LidarsegError, wrap_errors
from lidarseg_ros.io.bags import cdr, db3, mcap, ros1
from lidarseg_ros.io.bags.storage import Channel, Record, Storage, decompress_data
from lidarseg_ros.io.bags.translation import TYPES, convert_to_ros2
from lidarseg_ros.io.limits import SizeLimitError
from lidarseg_ros.io.messages import Message
from lidarseg_ros.io.paths import list_bag_files
from lidarseg_ros.io.temporary import create_temporary_directory

logger = logging.getLogger(__name__)
_STORAGES: dict[str, Storage] = {
    ".db3": db3,
    ".mcap": mcap,
    ".bag": ros1,
    ".active": ros1,
    ".cdr": cdr,
}
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


class Bag:
    """The records of one bag file, or of a directory of them.

    The storage libraries' exceptions share no base class, so `Exception` is caught.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.files = path, list_bag_files(path)
        self.counts: Counter[Channel] = Counter()
        self.data_losses: list[str] = []  # damaged parts skipped so far; truncation is not one
        self._temporary_directory: Path | None = None
        self._is_indexed: dict[Path, bool] = {}  # by decompressed file
        if not self.files:
            raise LidarsegError(f"{path}: is not a .mcap, .db3 or .bag, nor a directory of them")
        warnings = [warning for file in self.files if (warning := self._count_messages(file))]
        if not self.counts.total():
            raise LidarsegError(warnings[0] if warnings else f"{path}: contains no message")
        for warning in warnings:
            logger.warning("%s", warning)

    def list_topics(self, *message_types: str) -> list[str]:
        """Return the topics of `message_types` that have messages."""
        channels = (channel for channel, count in self.counts.items() if count)
        return sorted({c.topic for c in channels if c.message_type in message_types})

    def read_records(self, topics: Collection[str] = ()) -> Iterator[Record]:
        """Yield the records of `topics`, or of all, by log time within each file."""
        for file, is_indexed in self._is_indexed.items():
            on_damage = partial(self._report_damage, file)
            storage = _STORAGES[file.suffix.lower()]
            try:
                for channel, time, data in storage.read_records(
                    file, topics, is_indexed, on_damage
                ):
                    if channel.encoding == "cdr" and data.startswith(_ZSTD_MAGIC):
                        data = decompress_data(data, "zstd", file)
                    yield channel, time, data
            except SizeLimitError:
                raise
            except Exception as error:
                if is_indexed:  # a truncated file was reported when the bag was opened
                    on_damage(ValueError(f"the records after that are skipped: {error!r}"))

    def decode_message(self, channel: Channel, data: bytes) -> Message:
        with wrap_errors(channel.topic, Exception):
            channel, translate = convert_to_ros2(channel)
            if channel.encoding != "cdr":
                raise ValueError(f"the encoding {channel.encoding} is neither ros1 nor cdr")
            return TYPES.deserialize_cdr(translate(data), channel.message_type)

    def read_messages(self, topic: str) -> Iterator[Message]:
        """Yield the messages of `topic` that can be decoded."""
        return (message for _, message in self.read_topics([topic]))

    def read_topics(self, topics: Collection[str]) -> Iterator[tuple[str, Message]]:
        """Yield the messages of `topics` that can be decoded, each after its topic."""
        for channel, _, data in self.read_records(topics) if topics else ():
            with suppress(LidarsegError):
                yield channel.topic, self.decode_message(channel, data)

    def _report_damage(self, file: Path, error: Exception) -> None:
        if (line := f"{file}: is damaged; {error}") not in self.data_losses:
            self.data_losses.append(line)
            logger.warning("%s", line)

    def _count_messages(self, file: Path) -> str | None:
        """Add the messages of `file` to `counts`. Returns a warning if it has no index."""
        path = self._decompress_file(file) if file.suffix.lower() == ".zstd" else file
        storage = _STORAGES[path.suffix.lower()]
        with suppress(Exception):
            self.counts.update(storage.count_messages(path))
            self._is_indexed[path] = True
            return None
        counts: Counter[Channel] = Counter()
        warning = f"{file}: contains no message"
        try:
            with wrap_errors(f"{file}: cannot be read", Exception):
                records = storage.read_records(path, (), False, partial(self._report_damage, path))
                counts.update(channel for channel, _, _ in records)
        except SizeLimitError:
            raise
        except LidarsegError as error:
            warning = str(error)
        self.counts.update(counts)
        self._is_indexed[path] = False
        if counts:
            return f"{file}: is truncated or has no index; {counts.total()} messages can be read"
        return warning

    def _decompress_file(self, file: Path) -> Path:
        if self._temporary_directory is None:
            cleanup = ExitStack()
            weakref.finalize(self, cleanup.close)
            self._temporary_directory = cleanup.enter_context(create_temporary_directory())
        path = self._temporary_directory / file.stem
        with (
            wrap_errors(file, zstandard.ZstdError),
            file.open("rb") as source,
            path.open("wb") as destination,
        ):
            zstandard.ZstdDecompressor().copy_stream(source, destination)
        return path
