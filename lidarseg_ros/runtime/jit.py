"""The numba options that all per-point kernels are compiled with, and the compiler's progress."""

import gc
import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar, cast

import numba
from numba.core import event
from numba.extending import register_jitable

F = TypeVar("F", bound=Callable[..., object])

_OPTIONS: dict[str, Any] = {
    # All fastmath flags would remove the tests for NaN and infinity.
    "fastmath": {"contract", "arcp", "nsz"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}
_PROGRESS_INTERVAL = 3.0  # seconds between log lines
_logger = logging.getLogger(__name__)


def kernel(function: F) -> F:
    """Compile `function` with a disk cache, to run without the GIL.

    It cannot allocate memory: without numba's reference counting, it compiles faster.
    """
    return _compile_with_cache(function, allocates=False)


def allocating_kernel(function: F) -> F:
    """Like `kernel`, for a function that creates arrays or uses containers."""
    return _compile_with_cache(function, allocates=True)


def _compile_with_cache(function: F, allocates: bool) -> F:
    options: dict[str, Any] = {**_OPTIONS, "nogil": True, "_nrt": allocates}
    dispatcher = numba.njit(**options)(function)
    try:
        dispatcher.enable_caching()
    except RuntimeError:  # neither the package's directory nor the user's cache is writable
        _warn_about_missing_cache()
    else:  # numba checks only the kernel's own file, but it compiles in helpers from other files
        # It compares the version before it unpickles the index, whose types may no longer exist.
        index = dispatcher._cache._cache_file
        index._version = index._version, compute_package_digest()
    return cast(F, dispatcher)


@cache
def compute_package_digest() -> str:
    """Return a hash of all of the package's source files."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def needs_compilation(function: Any) -> bool:
    """Return whether the `kernel` `function` is neither loaded nor in a usable disk cache."""
    is_cacheable = function.stats.cache_path is not None
    return is_cacheable and not (function.signatures or function._cache._cache_file._load_index())


def inner_kernel(function: F) -> F:
    """Compile a function that kernels call, once for all call sites, without a wrapper.

    LLVM inlines it. Unlike numba's own inlining, that leaves no reference counting of array
    arguments in the calling loop, which would prevent vectorisation.
    """
    return cast(F, register_jitable(forceinline=True, **_OPTIONS)(function))


@cache
def _warn_about_missing_cache() -> None:
    _logger.warning(
        "No cache directory is writable, so every start compiles the kernels: "
        "set NUMBA_CACHE_DIR to a writable directory"
    )


class _ProgressListener(event.Listener):
    def __init__(self) -> None:
        self._kernel_count, self._log_time = 0, monotonic()

    def on_start(self, compilation: event.Event) -> None:
        if monotonic() - self._log_time > _PROGRESS_INTERVAL:
            _logger.info("Compiling kernels: %d done", self._kernel_count)
            self._log_time = monotonic()

    def on_end(self, compilation: event.Event) -> None:
        self._kernel_count += compilation.data["dispatcher"].stats.cache_path is not None


@contextmanager
def report_compilation() -> Iterator[None]:
    """Log the compiler's progress. Garbage collection, a tenth of its time, is paused."""
    _logger.info("Compiling kernels that are not in the cache")
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with event.install_listener("numba:compile", _ProgressListener()):
            yield
    finally:
        if was_collecting:
            gc.enable()
