"""The size limit that bounds the memory of every reader."""

from lidarseg_ros.errors import LidarsegError

MAX_RECORD_BYTES = 512 << 20  # one scan, text file, bag message or bag chunk, after decompression


class SizeLimitError(LidarsegError):
    """Input over a stated limit. Unlike damaged data, it is never skipped."""


def check_byte_count(byte_count: int, source: object, limit: int = MAX_RECORD_BYTES) -> None:
    if byte_count > limit:
        raise SizeLimitError(f"{source} has {byte_count:,} bytes, over the limit of {limit:,}")
