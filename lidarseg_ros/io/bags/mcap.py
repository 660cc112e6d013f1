"""MCAP files, read chunk by chunk, so that a damaged chunk loses only its own messages."""

import heapq
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from mcap import records
from mcap.reader import SeekingReader
from mcap.stream_reader import StreamReader, breakup_chunk
from mcap.summary import Summary

from lidarseg_ros.io.bags.storage import (
    Channel,
    DamageHandler,
    Record,
    decompress_data,
    to_ros2_type_name,
)
from lidarseg_ros.io.limits import MAX_RECORD_BYTES, SizeLimitError, check_byte_count

# MCAP records, after a lower bound in nanoseconds on their log times and on all later ones.
_Batch = tuple[int, Iterable[records.McapRecord]]
_SORT_BUFFER_BYTES = 1 << 27
_RECORD_OVERHEAD_BYTES = 300  # of one buffered message


def count_messages(path: Path) -> dict[Channel, int]:
    with path.open("rb") as file:
        summary = _read_summary(file)
    assert summary.statistics
    counts: Counter[Channel] = Counter()
    for key, channel in summary.channels.items():
        converted = _convert_channel(channel, summary.schemas.get(channel.schema_id))
        counts[converted] += summary.statistics.channel_message_counts.get(key, 0)
    return counts


def read_records(
    path: Path, topics: Collection[str], is_indexed: bool, on_damage: DamageHandler
) -> Iterator[Record]:
    with path.open("rb") as file:
        summary = _read_summary(file) if is_indexed else None
        file.seek(0)
        batches = (
            _read_indexed_chunks(file, summary, topics, on_damage)
            if summary and summary.chunk_indexes
            else _read_sequentially(file, on_damage)
        )
        yield from _sort_messages(batches, topics)


def _read_summary(file: BinaryIO) -> Summary:
    summary = SeekingReader(file).get_summary()
    if not (summary and summary.statistics and summary.channels):
        raise ValueError("the file has no summary")
    return summary


def _read_indexed_chunks(
    file: BinaryIO, summary: Summary, topics: Collection[str], on_damage: DamageHandler
) -> Iterator[_Batch]:
    yield 0, [*summary.schemas.values(), *summary.channels.values()]
    keys = {key for key, c in summary.channels.items() if not topics or c.topic in topics}
    for index in summary.chunk_indexes:
        check_byte_count(index.uncompressed_size, f"{file.name}: one decompressed chunk")
    for index in sorted(summary.chunk_indexes, key=lambda index: index.message_start_time):
        if not keys or (index.message_index_offsets and not keys & {*index.message_index_offsets}):
            continue
        try:
            file.seek(index.chunk_start_offset)
            stream = StreamReader(file, True, True, record_size_limit=index.chunk_length)
            chunk = next(stream.records)
            if not isinstance(chunk, records.Chunk):
                raise ValueError("the record is not a chunk")
            contents = _unpack_chunk(chunk, file.name)
        except SizeLimitError:
            raise
        except Exception as error:  # the decompressors' exceptions share no base class
            on_damage(_describe_damage(index.message_start_time, error))
            continue
        yield index.message_start_time, contents


def _read_sequentially(file: BinaryIO, on_damage: DamageHandler) -> Iterator[_Batch]:
    stream = StreamReader(file, emit_chunks=True, record_size_limit=MAX_RECORD_BYTES)
    file_size = Path(file.name).stat().st_size
    for record in stream.records:
        if file.tell() == file_size and not isinstance(record, records.Footer):
            # The library returns a truncated last record as if it were complete.
            if isinstance(record, records.Chunk):
                yield 0, _unpack_chunk(record, file.name)
        elif not isinstance(record, records.Chunk):
            yield 0, [record]
        else:
            check_byte_count(record.uncompressed_size, f"{file.name}: one decompressed chunk")
            try:
                yield 0, _unpack_chunk(record, file.name)
            except SizeLimitError:
                raise
            except Exception as error:
                on_damage(_describe_damage(record.message_start_time, error))


def _unpack_chunk(chunk: records.Chunk, source: object) -> list[records.McapRecord]:
    data = decompress_data(chunk.data, chunk.compression, source)
    if len(data) != chunk.uncompressed_size:
        raise ValueError(f"it has {len(data)} of {chunk.uncompressed_size} bytes")
    if chunk.uncompressed_crc and chunk.uncompressed_crc != zlib.crc32(data):
        raise ValueError("its checksum differs")
    return breakup_chunk(replace(chunk, compression="", data=data))


def _describe_damage(start_time: int, error: Exception) -> ValueError:
    return ValueError(
        f"the chunk at {start_time / 1e9:.3f} s is skipped: {str(error) or repr(error)}"
    )


def _sort_messages(batches: Iterable[_Batch], topics: Collection[str]) -> Iterator[Record]:
    """Yield the messages by log time. Disorder that exceeds the buffer is passed on."""
    schemas: dict[int, records.Schema] = {}
    channels: dict[int, Channel] = {}
    heap: list[tuple[int, int, Record]] = []
    buffered_bytes = message_count = 0
    failure = None
    try:
        for min_time, contents in batches:
            while heap and (heap[0][0] <= min_time or buffered_bytes > _SORT_BUFFER_BYTES):
                buffered_bytes -= len(heap[0][2][2]) + _RECORD_OVERHEAD_BYTES
                yield heapq.heappop(heap)[2]
            for item in contents:
                if isinstance(item, records.Schema):
                    schemas[item.id] = item
                elif isinstance(item, records.Channel) and (not topics or item.topic in topics):
                    channels[item.id] = _convert_channel(item, schemas.get(item.schema_id))
                elif isinstance(item, records.Message) and item.channel_id in channels:
                    record = channels[item.channel_id], item.log_time, item.data
                    heapq.heappush(
                        heap, (item.log_time, message_count := message_count + 1, record)
                    )
                    buffered_bytes += len(item.data) + _RECORD_OVERHEAD_BYTES
    except Exception as error:  # a truncated file: the buffered messages are still valid
        failure = error
    while heap:
        yield heapq.heappop(heap)[2]
    if failure:
        raise failure


def _convert_channel(channel: records.Channel, schema: records.Schema | None) -> Channel:
    name, encoding = schema.name if schema else "", channel.message_encoding or "cdr"
    return Channel(
        channel.topic,
        to_ros2_type_name(name) if encoding in ("ros1", "cdr") else name,
        encoding,
        schema.data.decode(errors="replace") if schema else "",
        channel.metadata.get("topic_type_hash", ""),
        channel.metadata.get("offered_qos_profiles", ""),
        channel.metadata.get("latching") == "1",
        (schema.encoding, schema.data) if schema else None,
    )
