"""Spreads the preparation of a dataset over the CPU cores."""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, TypeVar

from lidarseg_ros.runtime.concurrency import count_cores

T = TypeVar("T")
_MIN_PARALLEL_COUNT = 32
_worker_function: Callable[[int], Any]


def map_in_forks(function: Callable[[int], T], items: Sequence[int]) -> list[T]:
    """Return `function` of each item. Forked workers inherit it, so it is never pickled."""
    if len(items) < _MIN_PARALLEL_COUNT:
        return [*map(function, items)]
    first = function(items[0])  # compiles the kernels before the fork
    context = get_context("fork")
    with ProcessPoolExecutor(count_cores(), context, _initialise_worker, (function,)) as executor:
        return [first, *executor.map(_call_worker_function, items[1:], chunksize=4)]


def _initialise_worker(function: Callable[[int], Any]) -> None:
    global _worker_function
    _worker_function = function
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP's thread pool does not survive a fork


def _call_worker_function(item: int) -> Any:
    return _worker_function(item)
