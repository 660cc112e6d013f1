"""Updates of temporal state that run outside a scan's latency."""

from collections.abc import Callable
from concurrent.futures import Executor


class PendingUpdate:
    """At most one task, which `finish` must complete before the state is read."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._is_deferred = executor, False
        self._complete: Callable[[], None] | None = None

    @property
    def is_pending(self) -> bool:
        """Whether a task was scheduled since the last `finish` or `discard`."""
        return self._complete is not None

    def schedule(self, task: Callable[[], None], is_deferred: bool) -> None:
        """Start `task` on the executor or, with `is_deferred`, leave it for `finish` to run.

        In a series of unrelated scans, deferred tasks are discarded at no cost.
        """
        self._is_deferred = is_deferred
        self._complete = task if is_deferred else self._executor.submit(task).result

    def finish(self) -> None:
        complete, self._complete = self._complete, None
        if complete:
            complete()

    def discard(self) -> None:
        """Drop a deferred task, or wait for a started one."""
        if self._is_deferred:
            self._complete = None
        self.finish()
