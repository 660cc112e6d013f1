"""The bounded queue between the executor and the worker thread. Imports no ROS."""

import math
import threading
import time
from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")
QUEUE_CAPACITY = 6  # absorbs a short stall, such as the sensor estimation
_OVERLOAD_SECONDS = 2.0


class ScanQueue(Generic[T]):
    """A FIFO queue. After an overflow it keeps only the latest item, until the overload ends."""

    def __init__(self) -> None:
        self._items: deque[T] = deque()
        self._condition = threading.Condition()
        self._overloaded_until, self._closed = -math.inf, False

    def put(self, item: T) -> int:
        """Append `item`, and return the number of items dropped."""
        with self._condition:
            now, skipped = time.monotonic(), 0
            if len(self._items) >= (1 if now < self._overloaded_until else QUEUE_CAPACITY):
                skipped, self._overloaded_until = len(self._items), now + _OVERLOAD_SECONDS
                self._items.clear()
            self._items.append(item)
            self._condition.notify()
        return skipped

    def get(self) -> T | None:
        """Block until there is an item. Return None once the queue is closed."""
        with self._condition:
            self._condition.wait_for(lambda: self._items or self._closed)
            return None if self._closed else self._items.popleft()

    def close(self) -> None:
        with self._condition:
            self._closed = True
            self._condition.notify()
