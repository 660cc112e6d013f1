"""glibc's allocator settings. Only our own processes call this, never the library API."""

import ctypes

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def configure_allocator(trim_threshold: int = 64 << 20) -> None:
    """Keep `trim_threshold` bytes of freed memory, so that scans do not page-fault on it again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_TRIM_THRESHOLD, trim_threshold)
        mallopt(_MMAP_THRESHOLD, 32 << 20)
        mallopt(_ARENA_MAX, 1)
