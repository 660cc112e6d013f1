"""Tracked objects as vision_msgs detections and as RViz markers, in the cloud's frame."""

import math
from array import array
from collections.abc import Sequence

import numpy as np

from lidarseg_ros.geometry.quaternions import compute_quaternion
from lidarseg_ros.io.messages import Message, MessageBuilder
from lidarseg_ros.labeller import MAX_FRAME_IDS
from lidarseg_ros.model.classes import SemanticClass
from lidarseg_ros.objects.tracked_object import TrackedObject

_ARROW, _CUBE, _TEXT = 0, 1, 9  # Marker.type
_ADD, _DELETE = 0, 2  # Marker.action
_LIFETIME_SECONDS = 2  # removes a marker whose DELETE was lost
_BOX_OPACITY = 0.35
_ARROW_SCALE = (0.12, 0.35, 0.0)  # metres: shaft diameter, head diameter, default head length
_TEXT_HEIGHT = 0.5  # metres
_MIN_BOX_SIZE = 0.05  # metres; RViz rejects a scale of 0
_ORIGIN, _NO_ROTATION = (0, 0, 0), (0, 0, 0, 1)
_ANGLE_VARIANCES = np.square([0.05, 0.05, 0.2])  # rad², of roll, pitch and yaw; assumed


def compute_pose_covariance(tracked: TrackedObject, rotation: np.ndarray) -> np.ndarray:
    """Return (6, 6) in ROS's order, along the axes that the 3x3 `rotation` maps the cloud's to."""
    covariance, axes = np.zeros((6, 6)), rotation @ tracked.orientation
    covariance[:3, :3] = rotation @ tracked.covariance[:3, :3] @ rotation.T
    covariance[3:, 3:] = axes * _ANGLE_VARIANCES @ axes.T
    return covariance


def build_detections(
    builder: MessageBuilder, header: Message, objects: Sequence[TrackedObject]
) -> Message:
    """Build a vision_msgs/Detection3DArray. `class_id` is the label id as a decimal string."""
    build, detections = builder.build_message, []
    for tracked in objects:
        pose = _build_box_pose(builder, tracked)
        hypothesis = build(
            "vision_msgs/ObjectHypothesis",
            class_id=str(tracked.label),
            score=float(tracked.probability),
        )
        result = build(
            "vision_msgs/ObjectHypothesisWithPose",
            hypothesis=hypothesis,
            pose=builder.build_pose_with_covariance(
                pose, compute_pose_covariance(tracked, np.eye(3))
            ),
        )
        size = builder.build_xyz("Vector3", tracked.size)
        box = build("vision_msgs/BoundingBox3D", center=pose, size=size)
        fields = {"header": header, "results": [result], "bbox": box, "id": str(tracked.id)}
        detections.append(build("vision_msgs/Detection3D", **fields))
    return build("vision_msgs/Detection3DArray", header=header, detections=detections)


def build_label_info(builder: MessageBuilder, classes: Sequence[SemanticClass]) -> Message:
    class_map = [
        builder.build_message("vision_msgs/VisionClass", class_id=entry.id, class_name=entry.name)
        for entry in classes
    ]
    header = builder.build_header(0, "")
    return builder.build_message(
        "vision_msgs/LabelInfo", header=header, class_map=class_map, threshold=0.0
    )


class MarkerBuilder:
    """Builds each object's box and text, an arrow if it moves, and deletes stale markers.

    A marker's `id` is the track id. Its `ns` is "<frame id>/<class name>", with "/text" appended
    for a text, and "/velocity" for an arrow, whose length is the distance covered in one second.
    """

    def __init__(self, builder: MessageBuilder, classes: Sequence[SemanticClass]) -> None:
        self._builder = builder
        self._names = {entry.id: entry.name for entry in classes}
        self._box_colours = {c.id: self._build_colour(c.colour, _BOX_OPACITY) for c in classes}
        self._previous_keys: dict[str, set[tuple[str, int]]] = {}  # ns and id, by frame id
        build, no_bytes = builder.build_message, builder.wrap_array(array("B"))
        header = builder.build_header(0, "")
        self._text_scale = builder.build_xyz("Vector3", (0, 0, _TEXT_HEIGHT))
        self._arrow_fields = {  # also the defaults of the other markers
            "type": _ARROW,
            "action": _ADD,
            "pose": builder.build_pose(_ORIGIN, _NO_ROTATION),
            "scale": builder.build_xyz("Vector3", _ARROW_SCALE),
            "color": self._build_colour("#ffffff", 1.0),
            "lifetime": build("builtin_interfaces/Duration", sec=_LIFETIME_SECONDS, nanosec=0),
            "frame_locked": False,
            "points": [],
            "colors": [],
            "texture_resource": "",
            "texture": build(
                "sensor_msgs/CompressedImage", header=header, format="", data=no_bytes
            ),
            "uv_coordinates": [],
            "text": "",
            "mesh_resource": "",
            "mesh_file": build("visualization_msgs/MeshFile", filename="", data=no_bytes),
            "mesh_use_embedded_materials": False,
        }

    def build_markers(self, header: Message, objects: Sequence[TrackedObject]) -> Message:
        """Build the visualization_msgs/MarkerArray that follows the last one of this frame id."""
        builder, frame = self._builder, header.frame_id
        fields_by_key: dict[tuple[str, int], dict] = {}
        for tracked in objects:
            namespace, marker_id = f"{frame}/{self._names[tracked.label]}", int(tracked.id) % 2**31
            fields_by_key[namespace, marker_id] = {
                "type": _CUBE,
                "pose": _build_box_pose(builder, tracked),
                "scale": builder.build_xyz("Vector3", tracked.size.clip(_MIN_BOX_SIZE)),
                "color": self._box_colours[tracked.label],
            }
            above = tracked.orientation[:, 2] * (tracked.size[2] / 2 + _TEXT_HEIGHT)
            speed = f"\n{math.hypot(*tracked.velocity):.1f}m/s" if tracked.moving else ""
            fields_by_key[f"{namespace}/text", marker_id] = {
                "type": _TEXT,
                "pose": builder.build_pose(tracked.position + above, _NO_ROTATION),
                "scale": self._text_scale,
                "text": self._names[tracked.label] + speed,
            }
            if tracked.moving:
                ends = tracked.position, tracked.position + tracked.velocity
                points = [builder.build_xyz("Point", end) for end in ends]
                fields_by_key[f"{namespace}/velocity", marker_id] = {"points": points}
        stale_keys = self._previous_keys.pop(frame, set()) - fields_by_key.keys()
        self._previous_keys[frame] = set(fields_by_key)
        if len(self._previous_keys) > MAX_FRAME_IDS:
            del self._previous_keys[next(iter(self._previous_keys))]
        fields_by_key |= {key: {"action": _DELETE} for key in sorted(stale_keys)}
        markers = [
            builder.build_message(
                "visualization_msgs/Marker",
                header=header,
                ns=namespace,
                id=marker_id,
                **self._arrow_fields | fields,
            )
            for (namespace, marker_id), fields in fields_by_key.items()
        ]
        return builder.build_message("visualization_msgs/MarkerArray", markers=markers)

    def _build_colour(self, colour: str, opacity: float) -> Message:
        r, g, b = (value / 255 for value in bytes.fromhex(colour[1:]))
        return self._builder.build_message("std_msgs/ColorRGBA", r=r, g=g, b=b, a=opacity)


def _build_box_pose(builder: MessageBuilder, tracked: TrackedObject) -> Message:
    return builder.build_pose(tracked.position, compute_quaternion(tracked.orientation))
