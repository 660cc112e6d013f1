"""The bounded queue between the executor and the worker thread. Imports no ROS."""

import math
import threading
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from typing import Generic, TypeVar

T = TypeVar("T")
QUEUE_CAPACITY = 6  # absorbs a short stall, such as the sensor estimation
_ARRIVAL_WINDOW = 13  # scans over which the input period is averaged
_JITTER_PERIODS = 0.25


class ScanQueue(Generic[T]):
    """A FIFO queue that returns only its newest item during an overload. Times are in seconds.

    The lag is the accumulated excess of the processing times over the input period. A stall is
    one large excess, and its backlog is kept. An overload is an overflow, or a lag that the largest
    single excess does not explain; it ends when the lag is 0. `on_skip` gets each count of dropped
    items.
    """

    def __init__(self, on_skip: Callable[[int], None]) -> None:
        self._on_skip, self._condition = on_skip, threading.Condition()
        self._items: deque[T] = deque()
        self._arrival_times: deque[float] = deque(maxlen=_ARRIVAL_WINDOW)
        self._lag = self._largest_excess = 0.0
        self._is_overloaded = self._is_closed = False

    def put(self, item: T, arrival_time: float) -> None:
        with self._condition:
            self._items.append(item)
            self._arrival_times.append(arrival_time)
            self._is_overloaded |= len(self._items) > QUEUE_CAPACITY
            self._drop_stale_items()
            self._condition.notify()

    def get(self) -> T | None:
        """Block until there is an item. Return None once the queue is closed."""
        with self._condition:
            self._condition.wait_for(lambda: self._items or self._is_closed)
            return None if self._is_closed else self._items.popleft()

    def record_processing_time(self, seconds: float) -> None:
        """Record the duration of the work on the latest item from `get`."""
        with self._condition:
            period = self._estimate_period()
            self._lag += seconds - period
            self._largest_excess = max(self._largest_excess, seconds - period)
            if self._lag <= 0:
                self._lag, self._largest_excess, self._is_overloaded = 0.0, 0.0, False
            elif self._is_overloaded or self._lag > self._largest_excess + _JITTER_PERIODS * period:
                self._lag, self._is_overloaded = min(self._lag, period), True
            self._drop_stale_items()

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify()

    def _estimate_period(self) -> float:
        """Return the mean interval without the longest one, which may be a pause of the input."""
        intervals = sorted(end - start for start, end in pairwise(self._arrival_times))
        intervals = intervals[:-1] or intervals
        return sum(intervals) / len(intervals) if intervals else math.inf

    def _drop_stale_items(self) -> None:
        if self._is_overloaded and len(self._items) > 1:
            self._on_skip(len(self._items) - 1)
            self._items = deque([self._items[-1]])
