"""Plays scans through a real `segment_node` in another process: the demo, and its benchmark."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.signals import SignalHandlerOptions
from sensor_msgs.msg import PointCloud2

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.io import pointcloud2
from lidarseg_ros.io.messages import get_stamp_seconds, to_nanoseconds
from lidarseg_ros.ros.dds import get_localhost_variables
from lidarseg_ros.ros.node_runner import BUILD
from lidarseg_ros.ros.replay import ScanPublisher
from lidarseg_ros.settings import SegmenterSettings

_START_TIMEOUT_SECONDS = 300.0  # the first start compiles


@dataclass
class RoundTrip:
    """The measurements of one playback."""

    latencies: list[float]  # seconds, one for each cloud returned
    rate: float  # of returned clouds, per second
    peak_bytes: int  # of the node's resident memory
    cores: float  # that the node kept busy
    start_seconds: float  # from starting its process to its first output
    points: np.ndarray  # of the last cloud returned
    labels: np.ndarray


def play_through_node(
    scans: Sequence[tuple[np.ndarray, np.ndarray | None]],
    count: int,
    rate: float,
    settings: SegmenterSettings,
) -> RoundTrip:
    """Publish `count` clouds at `rate`, cycling through `scans` (points and pose)."""
    os.environ.update(get_localhost_variables(os.environ))
    namespace = f"/lidarseg_{os.getpid()}"  # separate from any robot on this computer
    rclpy.init(args=[], signal_handler_options=SignalHandlerOptions.NO)
    try:
        with start_node_process(namespace, settings) as process:
            return _Probe(namespace, process).run(scans, count, rate)
    finally:
        rclpy.try_shutdown()


@contextmanager
def start_node_process(
    namespace: str, settings: SegmenterSettings, environment: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen]:
    """Run `segment_node` in a child process, which also exits if this one is killed."""
    command = [sys.executable, "-m", "lidarseg_ros.ros.child_node"]
    command += ["--ros-args", "-r", f"__ns:={namespace}"]
    for name, value in settings.model_dump(mode="json", exclude_none=True).items():
        command += ["-p", f"{name}:={json.dumps(value, ensure_ascii=False)}"]  # JSON is YAML
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()


def read_memory_bytes(process: subprocess.Popen, key: str) -> int:
    """Return the resident memory: the current for `key` "VmRSS", the peak for "VmHWM"."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split(f"{key}:")[1].split()[0]) * 1024


def read_cpu_seconds(process: subprocess.Popen) -> float:
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


class _Probe:
    def __init__(self, namespace: str, process: subprocess.Popen) -> None:
        self._process, self._start_time = process, time.monotonic()
        self._node = rclpy.create_node("probe", namespace=namespace)
        self._executor = SingleThreadedExecutor()
        self._executor.add_node(self._node)
        self._scans = ScanPublisher(self._node, with_tf=False)
        self._node.create_subscription(PointCloud2, "points_labelled", self._on_cloud, 10)
        self._sent_at: dict[float, float] = {}
        self._received_at: dict[float, float] = {}
        self._last: PointCloud2 | None = None

    def run(
        self, scans: Sequence[tuple[np.ndarray, np.ndarray | None]], count: int, rate: float
    ) -> RoundTrip:
        self._connect(rate)
        start, start_cpu_seconds = time.monotonic(), read_cpu_seconds(self._process)
        for index in range(count):
            lap, position = divmod(index, len(scans))
            points, pose = scans[position]
            stamp = to_nanoseconds(index / rate + 2 * lap, -10)  # the gap resets the temporal state
            cloud = BUILD.build_cloud(points, stamp)
            self._spin(start + index / rate - time.monotonic())
            self._scans.publish_pose(pose, stamp)
            self._sent_at[get_stamp_seconds(cloud)] = time.monotonic()
            self._scans.clouds.publish(cloud)
        self._spin(5, until=lambda: len(self._received_at) == count)
        cores = (read_cpu_seconds(self._process) - start_cpu_seconds) / (time.monotonic() - start)
        return self._summarise(cores, start - self._start_time)

    def _connect(self, rate: float) -> None:
        """Wait for discovery, which is complete when an empty cloud makes the round trip.

        These clouds have the playback's `rate`, since the node judges its load by its input's.
        """
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while self._last is None or not self._scans.odometry.get_subscription_count():
            if time.monotonic() > deadline:
                raise LidarsegError(f"the node published nothing in {_START_TIMEOUT_SECONDS:.0f} s")
            self._scans.clouds.publish(PointCloud2())
            self._spin(1 / rate)

    def _spin(self, seconds: float, until: Callable[[], bool] = lambda: False) -> None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0 and not until():
            if self._process.poll() is not None:
                raise LidarsegError("the node exited; its error is above")
            self._executor.spin_once(timeout_sec=min(left, 0.1))

    def _on_cloud(self, cloud: PointCloud2) -> None:
        if get_stamp_seconds(cloud) in self._sent_at:
            self._received_at[get_stamp_seconds(cloud)] = time.monotonic()
        self._last = cloud

    def _summarise(self, cores: float, start_seconds: float) -> RoundTrip:
        times = list(self._received_at.values())
        if not times:
            raise LidarsegError("the node returned no cloud")
        return RoundTrip(
            latencies=[at - self._sent_at[stamp] for stamp, at in self._received_at.items()],
            rate=(len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else 0.0,
            peak_bytes=read_memory_bytes(self._process, "VmHWM"),
            cores=cores,
            start_seconds=start_seconds,
            points=pointcloud2.decode_cloud(self._last)[0],
            labels=pointcloud2.view_records(self._last)["label"][0],
        )
