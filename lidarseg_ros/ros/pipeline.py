"""The data path of a configured node. The executor only enqueues; a worker thread may block."""

import gc
import threading
import time
from dataclasses import replace

from rclpy.node import Node
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import PointCloud2

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.io import pointcloud2
from lidarseg_ros.io.messages import UNKNOWN_COVARIANCE, get_stamp_seconds
from lidarseg_ros.io.scans import Scan
from lidarseg_ros.labeller import Labeller
from lidarseg_ros.outputs.builder import (
    BaseFrame,
    LabelledScan,
    OutputBuilder,
    RateLimiter,
    build_filter_table,
)
from lidarseg_ros.outputs.obstacle_scan import load_kernel
from lidarseg_ros.outputs.topics import WORLD_TOPICS
from lidarseg_ros.result import Result
from lidarseg_ros.ros import READY_LOG_PREFIX
from lidarseg_ros.ros.health import HealthMonitor
from lidarseg_ros.ros.node_runner import BUILD
from lidarseg_ros.ros.outputs import OutputPublisher, check_tf_support
from lidarseg_ros.ros.pose_sources import PoseSources
from lidarseg_ros.ros.scan_queue import ScanQueue
from lidarseg_ros.ros.subscription import MatchingSubscription
from lidarseg_ros.segmenter import Segmenter
from lidarseg_ros.settings import NodeSettings, get_segmenter_settings


class Pipeline:
    """Subscribes to `points` between `start` and `stop`, and publishes each scan's outputs."""

    def __init__(self, node: Node, settings: NodeSettings) -> None:
        check_tf_support(settings)
        segmenter = Segmenter(**dict(get_segmenter_settings(settings)))
        self._node, self._settings, self._labeller = node, settings, Labeller(segmenter)
        self._builder = OutputBuilder(BUILD, segmenter.classes, settings)
        self._outputs = OutputPublisher(node, self._builder)
        node.get_logger().info("Warming up; the first start after an install also compiles")
        segmenter.warm_up()
        load_kernel()
        gc.collect()
        gc.freeze()  # a full collection of the libraries' objects would take longer than a scan
        self._poses, self._map_limiter = PoseSources(node, settings), RateLimiter()
        self._lock, self._health = threading.Lock(), HealthMonitor()
        self._is_pose_given = self._has_labelled = self._has_restarted = False
        self._input: MatchingSubscription | None = None

    @property
    def active(self) -> bool:
        return self._input is not None

    def start(self) -> None:
        self._health = HealthMonitor()
        self._queue: ScanQueue[tuple[bytes, float]] = ScanQueue(self._on_skipped)
        self._worker = threading.Thread(target=self._run_worker, daemon=True)
        self._worker.start()
        self._input = MatchingSubscription(self._node, self._on_cloud, self._on_lost)
        device = self._labeller.segmenter.device
        self._node.get_logger().info(
            f"{READY_LOG_PREFIX} on {device}: listening to {self._input.topic}"
        )

    def stop(self) -> None:
        if self._input:
            self._input.close()
            self._queue.close()
            self._worker.join()
            self._input = None
            self.reset()

    def close(self) -> None:
        self.stop()
        self._outputs.close()
        self._poses.close()
        gc.unfreeze()

    def reset(self) -> None:
        with self._lock:
            self._labeller.reset()
            self._has_restarted = self._has_labelled

    def apply_settings(self, settings: NodeSettings) -> None:
        """Apply all of `settings` or, on an error, none."""
        check_tf_support(settings)
        build_filter_table(settings, self._labeller.segmenter.classes)  # raises for a wrong name
        with self._lock:
            if self._labeller.apply_settings(get_segmenter_settings(settings)):
                self._has_restarted = self._has_labelled
            self._builder.apply_settings(settings)
            self._settings = self._poses.settings = settings

    def get_report(self) -> tuple[list[str], dict[str, str]]:
        """Return the warnings and the values of the diagnostic status."""
        segmenter = self._labeller.segmenter
        values = self._health.get_values() | {
            "device": segmenter.device,
            "pose source": self._poses.describe_source(self._is_pose_given),
            "sensor": str(segmenter.sensor or "not yet found"),
        }
        return self._health.get_warnings(self._input.describe_source) if self._input else [], values

    def _on_cloud(self, serialised: bytes) -> None:
        self._health.record_event("received")
        arrival_time = time.monotonic()
        self._queue.put((serialised, arrival_time), arrival_time)

    def _on_skipped(self, count: int) -> None:
        self._health.record_event("skipped", count)

    def _on_lost(self, count: int) -> None:
        self._health.record_event("lost in transport", count)

    def _run_worker(self) -> None:
        while item := self._queue.get():
            try:
                self._process_cloud(*item)
            except LidarsegError as error:
                self._health.record_event("refused", cause=str(error))
            except Exception as error:  # one cloud must not terminate the worker
                self._health.record_event("refused", cause=f"a fault of lidarseg_ros: {error!r}")
                self.reset()

    def _process_cloud(self, serialised: bytes, arrival_time: float) -> None:
        start_time = time.monotonic()
        cloud = deserialize_message(serialised, PointCloud2)
        frame, columns = cloud.header.frame_id, pointcloud2.decode_cloud(cloud)
        wait_start_time = time.monotonic()
        pose, viewpoint, up, base, world_frame = self._poses.locate_sensor(cloud, arrival_time)
        pose_wait_seconds = time.monotonic() - wait_start_time
        scan = Scan(
            *columns, pose, get_stamp_seconds(cloud), frame, viewpoint=viewpoint, up=up, base=base
        )
        with self._lock:
            result = self._account_for_restart(self._labeller(scan))
        topics = self._outputs.get_subscribed_topics()
        if frame or len(scan.points):
            self._health.record_scan_warnings(frame, result.warnings)
        else:  # a default-constructed message says nothing about the surroundings
            topics &= {"points_labelled", "points_filtered"}
        settings = self._settings
        base_frame = None if base is None else BaseFrame(settings.base_frame, base)
        labelled = LabelledScan(cloud, scan.points, result, world_frame, base_frame)
        if settings.temporal == "none":
            topics -= WORLD_TOPICS
        elif settings.publish_tf:  # first, since subscribers look it up at the outputs' stamp
            self._outputs.publish_tf(labelled, settings.fixed_frame)
        self._outputs.publish_scan(labelled, topics)
        self._health.record_event("labelled", latency=time.monotonic() - arrival_time)
        if "semantic_map" in topics:
            self._publish_map(labelled)
        # Skipping scans would not shorten the wait for a pose, so that is no load.
        self._queue.record_processing_time(time.monotonic() - start_time - pose_wait_seconds)

    def _account_for_restart(self, result: Result) -> Result:
        """A reset restarts the estimated pose at the origin, within the same published frame."""
        self._is_pose_given, self._has_labelled = result.is_pose_given, True
        self._has_restarted &= not result.is_pose_given
        if not self._has_restarted:
            return result
        return replace(result, pose_covariance=result.pose_covariance + UNKNOWN_COVARIANCE)

    def _publish_map(self, labelled: LabelledScan) -> None:
        if self._map_limiter.try_acquire(time.monotonic(), self._settings.map_period):
            with self._lock:
                labelled = labelled._replace(semantic_map=self._labeller.segmenter.get_map())
            self._outputs.publish_scan(labelled, {"semantic_map"})
