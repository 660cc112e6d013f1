"""Executors and prefetching. Compiled kernels release the GIL, so threads run them in parallel."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar
from weakref import WeakSet

T = TypeVar("T")
_PARTITION_COUNT = 6


class InlineExecutor(Executor):
    """Runs each task in the calling thread, during `submit`."""

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        future.set_result(function(*args, **kwargs))
        return future


class BackgroundExecutor(Executor):
    """Runs tasks in order in one thread. A fork waits for them; the child gets its own thread."""

    def __init__(self) -> None:
        self._pools: dict[int, Executor] = defaultdict(lambda: ThreadPoolExecutor(1))
        _background_executors.add(self)

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return self._pools[os.getpid()].submit(function, *args, **kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """End the thread. A later task starts another."""
        if pool := self._pools.pop(os.getpid(), None):
            pool.shutdown(wait, cancel_futures=cancel_futures)


_background_executors: WeakSet[BackgroundExecutor] = WeakSet()


def _finish_background_tasks() -> None:
    """A task that is pending during a fork would never complete in the child."""
    for executor in list(_background_executors):
        executor.shutdown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_finish_background_tasks)


def create_executor(thread_count: int) -> Executor:
    return BackgroundExecutor() if thread_count > 1 else InlineExecutor()


def count_cores() -> int:
    """Return the number of CPU cores that this process may run on."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return count or 1


def run_partitioned(executor: Executor, task: Callable[[int, slice], T], size: int) -> list[T]:
    """Return the results of `task` for consecutive slices of `range(size)`.

    This thread takes slices from the start and `executor`, if it is idle, from the end. The first
    argument of `task` is 0 in the former, and 1 in the latter.
    """
    count = 1 if isinstance(executor, InlineExecutor) else _PARTITION_COUNT
    parts = deque(slice(size * i // count, size * (i + 1) // count) for i in range(count))

    def run_parts(thread_index: int, take_part: Callable[[], slice]) -> list[T]:
        results: list[T] = []
        while True:
            try:
                part = take_part()
            except IndexError:
                return results
            results.append(task(thread_index, part))

    future = executor.submit(run_parts, 1, parts.pop)
    results = run_parts(0, parts.popleft)
    return results if future.cancel() else results + future.result()[::-1]


def prefetch_items(items: Iterable[T], depth: int) -> Iterator[T]:
    """Yield `items`, which a separate thread produces up to `depth` in advance."""
    source = ([item] for item in items)
    with ThreadPoolExecutor(1) as pool:
        pending: deque[Future[list[T]]] = deque(pool.submit(next, source, []) for _ in range(depth))
        try:
            while batch := pending.popleft().result():
                pending.append(pool.submit(next, source, []))
                yield batch[0]
        finally:
            for future in pending:
                future.cancel()
            pool.submit(source.close)  # SQLite allows it only in the thread that opened it
