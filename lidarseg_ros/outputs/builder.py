"""Builds the output messages of each scan, for the node and for labelled bags."""

import json
import logging
from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from lidarseg_ros.fusion.bayes_filter import SemanticMap
from lidarseg_ros.io.messages import Message, MessageBuilder
from lidarseg_ros.io.pointcloud2 import Layout, append_fields, encode_cloud, select_points
from lidarseg_ros.model.classes import (
    SemanticClass,
    build_colour_table,
    get_class_ids,
    get_group_ids,
)
from lidarseg_ros.outputs.autoware import TrackedObjectsBuilder
from lidarseg_ros.outputs.objects import MarkerBuilder, build_detections, build_label_info
from lidarseg_ros.outputs.obstacle_scan import build_laser_scan, compute_ranges, is_level_at_sensor
from lidarseg_ros.outputs.topics import SCAN_TOPICS
from lidarseg_ros.result import Result
from lidarseg_ros.settings import OutputSettings
from lidarseg_ros.visualisation.range_image import render_range_image

logger = logging.getLogger(__name__)

_FREE_SPACE_TOPICS = {"obstacle_scan", "points_obstacles", "objects", "tracked_objects"}


class BaseFrame(NamedTuple):
    """The vehicle's TF frame."""

    name: str
    pose: np.ndarray  # (4, 4), from that frame to the cloud's


class LabelledScan(NamedTuple):
    """What the messages of one scan are built from."""

    cloud: Message  # the input
    points: np.ndarray  # (N, 4), decoded from it
    result: Result
    world_frame: str | None = None  # of the given poses; None if there have been none
    base: BaseFrame | None = None  # None if the mounting is unknown
    semantic_map: SemanticMap | None = None  # None while no map is due

    def get_world_frame(self) -> str:
        """Return the frame that `result.pose` leads to."""
        return self.world_frame or f"{self.cloud.header.frame_id}_odom"


def build_label_fields(result: Result, colours: np.ndarray) -> dict[str, np.ndarray]:
    """Return the fields that a labelled cloud gains. This declares their names, order and types."""
    fields = {
        "label": result.label,
        "probability": result.probability,
        "rgb": colours.take(result.label, mode="clip").view(np.float32),  # packed, as PCL expects
        "instance": result.instance,
        "moving": result.moving.view(np.uint8),
        "obstacle": result.obstacle.view(np.uint8),
        "track_id": result.track_id,
        "height": result.height,  # 4 bytes last, since sensor_msgs_py rejects trailing padding
    }
    return {name: values for name, values in fields.items() if values is not None}


def build_filter_table(settings: OutputSettings, classes: Sequence[SemanticClass]) -> np.ndarray:
    """Return, by label id, whether a point belongs in `points_filtered`."""
    kept_ids = get_class_ids(settings.keep or [entry.name for entry in classes], classes)
    table = np.zeros(1 << 16, bool)
    table[kept_ids] = True
    table[get_class_ids(settings.remove or [], classes)] = False
    return table


class OutputBuilder:
    """Builds the requested topics and no others."""

    def __init__(
        self, builder: MessageBuilder, classes: Sequence[SemanticClass], settings: OutputSettings
    ) -> None:
        self._builder, self._classes = builder, classes
        self._colours = build_colour_table(classes)
        self._markers = MarkerBuilder(builder, classes)
        self._tracked_objects = TrackedObjectsBuilder(builder, classes)
        self._has_warned_of_tilt = False
        self.apply_settings(settings)
        self._noise_ids = get_group_ids("noise", classes)

    def apply_settings(self, settings: OutputSettings) -> None:
        """Apply `settings` from the next message on. On an error nothing changes."""
        self._filter_table = build_filter_table(settings, self._classes)
        self._max_obstacle_height = settings.max_obstacle_height

    def build_latched_message(self, topic: str) -> Message:
        """`topic` is one of `LATCHED_TOPICS`."""
        if topic == "label_info":
            return build_label_info(self._builder, self._classes)
        legend = [entry.model_dump(include={"id", "name", "colour"}) for entry in self._classes]
        return self._builder.build_message("std_msgs/String", data=json.dumps(legend))

    def build_messages(
        self, scan: LabelledScan, topics: Collection[str]
    ) -> Iterator[tuple[str, Message]]:
        """Yield each of `topics` that `scan` has a message for, with that message."""
        cloud, result, header = scan.cloud, scan.result, scan.cloud.header
        label = result.label

        @cache
        def get_layout() -> Layout:
            return append_fields(cloud, build_label_fields(result, self._colours))

        @cache
        def get_obstacle_mask() -> np.ndarray:
            limit = self._max_obstacle_height
            return result.obstacle & ~(result.height > limit) if limit else result.obstacle

        def build_labelled_cloud() -> Message:
            return self._builder.build_cloud_from_layout(
                header,
                get_layout(),
                (cloud.height, cloud.width),
                cloud.is_bigendian,
                cloud.is_dense,
            )

        def build_subset(mask: np.ndarray) -> Message:
            layout = select_points(get_layout(), mask)
            return self._builder.build_cloud_from_layout(header, layout, None, cloud.is_bigendian)

        factories: dict[str, Callable[[], Message | None]] = {
            "obstacle_scan": lambda: self._build_obstacle_scan(scan, get_obstacle_mask()),
            "points_labelled": build_labelled_cloud,
            "points_obstacles": lambda: build_subset(get_obstacle_mask()),
            "points_static": lambda: build_subset(self._find_solid_points(label) & ~result.moving),
            "points_filtered": lambda: build_subset(self._filter_table.take(label)),
            "~/odometry": lambda: self._build_odometry(scan),
            "objects": lambda: build_detections(self._builder, header, result.objects),
            "tracked_objects": lambda: self._tracked_objects.build_objects(
                self._replace_frame(header, scan.get_world_frame()),
                header.frame_id,
                result.pose,
                result.objects,
            ),
            "object_markers": lambda: self._markers.build_markers(header, result.objects),
            "range_image": lambda: self._build_range_image(header, result),
            "semantic_map": lambda: self._build_map(scan),
        }
        if result.is_blind:  # a planner takes an empty message for free space, but times out
            topics = {*topics} - _FREE_SPACE_TOPICS
        for topic in SCAN_TOPICS:
            if topic in topics and (message := factories[topic]()) is not None:
                yield topic, message

    def _build_obstacle_scan(self, scan: LabelledScan, is_obstacle: np.ndarray) -> Message | None:
        """It is in the vehicle's frame, or else in the cloud's if that is level."""
        header, result = scan.cloud.header, scan.result
        if scan.base is None and not is_level_at_sensor(result.level_from_cloud):
            if not self._has_warned_of_tilt:
                logger.warning(
                    "obstacle_scan is withheld: the frame %s is tilted or far from the sensor, "
                    "and TF does not connect it to the vehicle's base frame",
                    header.frame_id,
                )
            self._has_warned_of_tilt = True
            return None
        frame, pose = scan.base or (header.frame_id, np.eye(4))
        is_ground = self._find_solid_points(result.label) & ~result.obstacle
        ranges = compute_ranges(scan.points, np.linalg.inv(pose), is_obstacle, is_ground)
        return build_laser_scan(self._builder, self._replace_frame(header, frame), ranges)

    def _find_solid_points(self, label: np.ndarray) -> np.ndarray:
        """Return the mask of the valid points that are not noise."""
        return np.logical_and.reduce([label != label_id for label_id in (0, *self._noise_ids)])

    def _replace_frame(self, header: Message, frame: str) -> Message:
        return self._builder.build_message("std_msgs/Header", stamp=header.stamp, frame_id=frame)

    def _build_odometry(self, scan: LabelledScan) -> Message | None:
        header, result = scan.cloud.header, scan.result
        frames = scan.get_world_frame(), header.frame_id
        if not result.label.any() or frames[0] == frames[1]:
            return None
        message = self._builder.build_odometry(
            result.pose, 0, result.twist, frames, result.pose_covariance, result.twist_covariance
        )
        message.header.stamp = header.stamp
        return message

    def _build_range_image(self, header: Message, result: Result) -> Message:
        pixels = render_range_image(result.pixels, self._colours.take(result.label)).astype(">u4")
        height, width = pixels.shape
        data = array("B", pixels.view(np.uint8).reshape(-1, 4)[:, 1:].tobytes())
        return self._builder.build_message(
            "sensor_msgs/Image",
            header=header,
            height=height,
            width=width,
            encoding="rgb8",
            is_bigendian=0,
            step=3 * width,
            data=self._builder.wrap_array(data),
        )

    def _build_map(self, scan: LabelledScan) -> Message | None:
        """The map is in the cloud's frame, which needs no TF and keeps float32 exact enough."""
        if scan.semantic_map is None:
            return None
        points, label, probability = scan.semantic_map[:3]
        cloud_from_world = np.linalg.inv(scan.result.pose)
        # Not a matrix product: BLAS would start threads that compete with the engine's.
        xyz = np.einsum("ij,nj->in", cloud_from_world[:3, :3], points) + cloud_from_world[:3, 3:]
        table = np.rec.fromarrays(
            [*xyz.astype(np.float32), label, probability, self._colours.take(label).view("f4")],
            names=["x", "y", "z", "label", "probability", "rgb"],
        )
        return self._builder.build_cloud_from_layout(scan.cloud.header, encode_cloud(table))


class RateLimiter:
    """Lets an event pass at most once in a period, or after time has jumped backwards."""

    def __init__(self) -> None:
        self._last_time = -np.inf

    def try_acquire(self, time: float, period: float) -> bool:
        """Both are in seconds."""
        if 0 <= time - self._last_time < period - 1e-6:
            return False
        self._last_time = time
        return True
