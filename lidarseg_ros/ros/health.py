"""The node's recent statistics, and warnings with their remedies. Imports no ROS."""

import os
import statistics
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from lidarseg_ros.io.drivers import CLOUD, get_driver_advice
from lidarseg_ros.ros.dds import TRANSPORTS_VARIABLE, get_profile_variable

WINDOW_SECONDS = 5.0  # over which rates are averaged, and a fault is reported
INPUT_TIMEOUT_SECONDS = 3.0
_COUNTED_EVENTS = ("received", "labelled", "skipped", "refused", "lost in transport")
_CONFIG = "$(ros2 pkg prefix --share lidarseg_ros)/config"
_SYSCTL = "run `sudo sysctl -w net.core.rmem_max=33554432` and restart this node"


class InputSource(NamedTuple):
    """The input topic, as the ROS graph describes it."""

    topic: str
    type_names: Iterable[str] = ()  # of its publishers
    best_effort: bool = False
    other_topics: Iterable[tuple[str, str]] = ()  # name and type of other cloud and packet topics
    middleware: str = "rmw_fastrtps_cpp"


class HealthMonitor:
    """Counts events such as "received" and "skipped". Thread-safe; `clock` returns seconds."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._lock = clock, threading.Lock()
        self.totals: Counter[str] = Counter()
        self._recent: deque[tuple[float, str, int, float]] = deque(maxlen=10_000)
        self._started = self._last_input = clock()
        self._cause = ""
        self._scan_warnings: dict[str, tuple[float, Sequence[str]]] = {}  # with a time, by frame id

    def record_event(
        self, event: str, count: int = 1, latency: float = 0.0, cause: str = ""
    ) -> None:
        with self._lock:
            now = self._clock()
            self.totals[event] += count
            self._recent.append((now, event, count, latency))
            self._cause = cause or self._cause
            self._last_input = now if event == "received" else self._last_input

    def record_scan_warnings(self, frame: str, warnings: Sequence[str]) -> None:
        """Report a scan's `warnings` for `WINDOW_SECONDS`, or until `frame` has other ones."""
        if warnings:
            with self._lock:
                self._scan_warnings[frame] = self._clock(), warnings

    def get_values(self) -> dict[str, str]:
        counts, latencies = self._summarise_window()
        span = max(min(self._clock() - self._started, WINDOW_SECONDS), 1e-3)
        return {
            "input Hz": f"{counts['received'] / span:.1f}",
            "output Hz": f"{counts['labelled'] / span:.1f}",
            "median latency ms": f"{1000 * statistics.median(latencies or [0]):.0f}",
            "worst latency ms": f"{1000 * max(latencies, default=0):.0f}",
            **{event: str(self.totals[event]) for event in _COUNTED_EVENTS},
        }

    def get_warnings(self, find_source: Callable[[], InputSource]) -> list[str]:
        """Return warnings with remedies. They have no counts, so one fault keeps one text."""
        counts, warnings = self._summarise_window()[0], []
        if counts["lost in transport"] or self._clock() - self._last_input > INPUT_TIMEOUT_SECONDS:
            source = find_source()  # walks the whole ROS graph
            transport = _get_transport_remedy(source.middleware)
            if counts["lost in transport"]:
                warnings.append(f"Clouds are being lost in transport: {transport}")
            else:
                warnings.append(f"No input: {_explain_timeout(source, transport)}")
        if counts["skipped"]:
            warnings.append(
                "Scans come faster than they are labelled, so some are skipped: free a CPU core, "
                "supply poses, set temporal to none, or lower the sensor's rate"
            )
        if counts["refused"]:
            warnings.append(f"A cloud was dropped: {self._cause}")
        with self._lock:
            start = self._clock() - WINDOW_SECONDS
            self._scan_warnings = {f: e for f, e in self._scan_warnings.items() if e[0] >= start}
            warnings += (text for _, texts in self._scan_warnings.values() for text in texts)
        return list(dict.fromkeys(warnings))

    def _summarise_window(self) -> tuple[Counter[str], list[float]]:
        counts: Counter[str] = Counter()
        with self._lock:
            while self._recent and self._recent[0][0] < self._clock() - WINDOW_SECONDS:
                self._recent.popleft()
            for _, event, count, _ in self._recent:
                counts[event] += count
            return counts, [entry[3] for entry in self._recent if entry[1] == "labelled"]


def _get_transport_remedy(middleware: str) -> str:
    """How to stop the loss of large messages under the RMW implementation `middleware`."""
    if "cyclone" in middleware:
        return f"{_SYSCTL} after `export CYCLONEDDS_URI={_CONFIG}/cyclonedds.xml`"
    if "fastrtps" not in middleware:
        return f"set the driver's QoS to reliable, or enlarge the buffers of {middleware}"
    export = f"export {get_profile_variable(os.environ)}={_CONFIG}/fastdds.xml"
    remedy = f"{_SYSCTL}; or start it and the driver after `{export}`"
    if os.environ.get(TRANSPORTS_VARIABLE):
        return f"unset {TRANSPORTS_VARIABLE}, then {remedy}"
    return remedy


def _explain_timeout(source: InputSource, transport: str) -> str:
    if CLOUD in source.type_names:
        remedy = f"; if it is sending, {transport}" if source.best_effort else ""
        return f"the publisher of {source.topic} is silent. Check the sensor and its driver{remedy}"
    for type_name in source.type_names:
        return get_driver_advice(source.topic, type_name)
    cause = f"nothing publishes {source.topic}"
    if clouds := sorted(topic for topic, type_name in source.other_topics if type_name == CLOUD):
        return f"{cause}. Set `topic`, or remap `points`, to one of: {', '.join(clouds)}"
    for topic, type_name in source.other_topics:
        return f"{cause}. {get_driver_advice(topic, type_name)}"
    router = ", and the router: `ros2 run rmw_zenoh_cpp rmw_zenohd`"
    return f"{cause}. Start the driver or the bag, with the same ROS_DOMAIN_ID" + (
        router if "zenoh" in source.middleware else ""
    )
