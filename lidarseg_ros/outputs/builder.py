"""Builds the output messages of each scan, for the node and for labelled bags."""

import json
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
    get_obstacle_ids,
)
from lidarseg_ros.outputs.objects import MarkerBuilder, build_detections, build_label_info
from lidarseg_ros.outputs.topics import SCAN_TOPICS
from lidarseg_ros.result import Result
from lidarseg_ros.settings import OutputSettings
from lidarseg_ros.visualisation.range_image import render_range_image

_FREE_SPACE_TOPICS = {"points_obstacles", "objects"}


class LabelledScan(NamedTuple):
    """What the messages of one scan are built from."""

    cloud: Message  # the input
    result: Result
    world_frame: str | None = None  # of the given poses; None if there have been none
    semantic_map: SemanticMap | None = None  # None while no map is due


def build_label_fields(result: Result, colours: np.ndarray) -> dict[str, np.ndarray]:
    """Return the fields that a labelled cloud gains. This declares their names, order and types."""
    fields = {
        "label": result.label,
        "probability": result.probability,
        "rgb": colours.take(result.label).view(np.float32),  # packed, as PCL expects
        "instance": result.instance,
        "moving": result.moving.view(np.uint8),
        "track_id": result.track_id,  # last, since sensor_msgs_py rejects trailing padding
    }
    return {name: values for name, values in fields.items() if values is not None}


def build_filter_table(settings: OutputSettings, classes: Sequence[SemanticClass]) -> np.ndarray:
    """Return, by label id, whether a point belongs in `points_filtered`."""
    kept_ids = get_class_ids(settings.keep or [entry.name for entry in classes], classes)
    return _build_id_table({*kept_ids} - {*get_class_ids(settings.remove or [], classes)})


class OutputBuilder:
    """Builds the requested topics and no others. `filter_table` may be replaced between scans."""

    def __init__(
        self, builder: MessageBuilder, classes: Sequence[SemanticClass], settings: OutputSettings
    ) -> None:
        self._builder, self._classes = builder, classes
        self._colours = build_colour_table(classes)
        self._markers = MarkerBuilder(builder, classes)
        self.filter_table = build_filter_table(settings, classes)
        self._obstacle_table = _build_id_table(get_obstacle_ids(classes))
        self._solid_table = _build_id_table(
            {entry.id for entry in classes} - {*get_group_ids("noise", classes)}
        )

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
            "points_labelled": build_labelled_cloud,
            "points_obstacles": lambda: build_subset(self._obstacle_table.take(label)),
            "points_static": lambda: build_subset(self._solid_table.take(label) & ~result.moving),
            "points_filtered": lambda: build_subset(self.filter_table.take(label)),
            "~/odometry": lambda: self._build_odometry(scan),
            "objects": lambda: build_detections(self._builder, header, result.objects),
            "object_markers": lambda: self._markers.build_markers(header, result.objects),
            "range_image": lambda: self._build_range_image(header, result),
            "semantic_map": lambda: self._build_map(scan),
        }
        if result.is_blind:  # a planner takes an empty message for free space, but times out
            topics = {*topics} - _FREE_SPACE_TOPICS
        for topic in SCAN_TOPICS:
            if topic in topics and (message := factories[topic]()) is not None:
                yield topic, message

    def _build_odometry(self, scan: LabelledScan) -> Message | None:
        header, result = scan.cloud.header, scan.result
        frames = scan.world_frame or f"{header.frame_id}_odom", header.frame_id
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
            data=self._builder.wrap_bytes(data),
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


def _build_id_table(label_ids: Collection[int]) -> np.ndarray:
    table = np.zeros(1 << 16, bool)
    table[[*label_ids]] = True
    return table
