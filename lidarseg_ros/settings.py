"""Every setting, declared once. Keywords, flags, ROS parameters and launch arguments follow it."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal, get_args, get_origin

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from pydantic.fields import FieldInfo

from lidarseg_ros.validation import StrictModel

GEOMETRIC_MODEL = "geometric"  # the value of `model` that loads no network
ENGINE_SETTINGS = (
    "model",
    "device",
    "engine",
    "precision",
    "threads",
    "refine",
)  # fixed once a model is loaded


def get_choices(field: FieldInfo) -> tuple[str, ...]:
    return get_args(field.annotation) if get_origin(field.annotation) is Literal else ()


def _split_names(value: object) -> object:
    """Parse `car, person`, `[car, person]`, `10` and lists."""
    names = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    parts = (part.strip(" []'\"") for name in names for part in str(name).split(","))
    return [part for part in parts if part]


def _split_numbers(value: object) -> object:
    """Parse `0 0 1.8`, `0,0,1.8` and `[0, 0, 1.8]`, as they are typed on a command line."""
    return value.strip(" []()").replace(",", " ").split() if isinstance(value, str) else value


def _parse_polygon(value: object) -> object:
    """Parse `[[x, y], ...]`, as Nav2's footprint is written, or a flat list of the numbers."""
    if isinstance(value, str):
        value = re.sub(r"[][(),]", " ", value).split()
    if isinstance(value, Sequence) and all(isinstance(item, str | float | int) for item in value):
        return [value[index : index + 2] for index in range(0, len(value), 2)]
    return value


def _check_area(corners: tuple[tuple[float, float], ...]) -> tuple[tuple[float, float], ...]:
    edges = zip(corners, (*corners[1:], *corners[:1]), strict=True)
    if abs(sum(x * next_y - y * next_x for (x, y), (next_x, next_y) in edges)) < 1e-6:
        raise ValueError("give at least 3 corners in order, as in [[0.4, 0.3], [-0.4, 0.3], ...]")
    return corners


_Coordinate = Annotated[float, Field(ge=-50, le=50)]
Polygon = Annotated[
    tuple[tuple[_Coordinate, _Coordinate], ...],
    Field(max_length=256),
    BeforeValidator(_parse_polygon),
    AfterValidator(_check_area),
]
Names = Annotated[tuple[str, ...], BeforeValidator(_split_names)]
Position = Annotated[tuple[float, float, float], BeforeValidator(_split_numbers)]
Pose = Annotated[tuple[float, float, float, float, float, float], BeforeValidator(_split_numbers)]


class SegmenterSettings(StrictModel):
    """Keywords of `Segmenter`, and flags of the commands."""

    model: str | None = Field(
        None, description="Model file, or geometric for no network; unset is the shipped model."
    )
    temporal: Literal["auto", "none", "bayes", "convlstm"] = Field(
        "auto", description="Fusion of consecutive scans; auto is the best that the model supports."
    )
    deskew: bool = Field(
        True,
        description="Compensate the motion during a sweep if points have times; turn it off if the "
        "driver de-skews already.",
    )
    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="The inference device; auto is CUDA if it works, else the CPU."
    )
    engine: Literal["auto", "onnx", "tensorrt", "torch"] = Field(
        "auto", description="The inference engine; auto is torch for .safetensors, else onnx."
    )
    precision: Literal["auto", "float32"] = Field(
        "auto",
        description="auto runs convolutions in 16 bits on a GPU, and the shipped model's in 8 bits "
        "on a CPU.",
    )
    threads: int | None = Field(
        None, ge=1, le=256, description="CPU threads for the network; unset is one a core, up to 4."
    )
    refine: str | None = Field(
        None,
        description="segment-fusion, or such a model's file: gives each point an instance id, "
        "with one label for each instance; unset does not.",
    )
    sensor_origin: Position | None = Field(
        None,
        description="The rays' origin in the cloud's frame, x y z in metres; unset estimates it.",
    )
    sensor_height: float | None = Field(
        None, gt=0, le=50, description="Metres from the ground to the sensor; unset estimates it."
    )
    fov_down: float | None = Field(
        None,
        ge=-90,
        le=90,
        description="Elevation of the lowest beam in degrees; unset estimates it.",
    )
    fov_up: float | None = Field(
        None,
        ge=-90,
        le=90,
        description="Elevation of the highest beam in degrees; unset estimates it.",
    )
    body_radius: float | None = Field(
        None,
        ge=0,
        le=50,
        description="Points within this many metres, seen from above, are the vehicle and get "
        "label 0; unset detects the vehicle, and 0 keeps every point.",
    )
    footprint: Polygon | None = Field(
        None,
        description="The robot's outline in base_frame, in metres, as in Nav2: [[x, y], ...]. "
        "Points above it get label 0; unset detects the vehicle.",
    )
    max_step: float | None = Field(
        None,
        gt=0,
        le=2,
        description="The highest step, up or down, that is still ground, in metres; unset is a "
        "tenth of the sensor's height, from 0.05 to 0.2.",
    )
    intensity: Literal["auto", "ignore"] = Field(
        "auto", description="auto uses intensities of any scale; ignore labels by shape alone."
    )

    @model_validator(mode="after")
    def _check_fov_order(self) -> "SegmenterSettings":
        if self.fov_up is not None and self.fov_down is not None and self.fov_up <= self.fov_down:
            raise ValueError("fov_up must be above fov_down")
        return self


def get_segmenter_settings(settings: SegmenterSettings) -> SegmenterSettings:
    """Return `settings` without the fields that a subclass adds."""
    return SegmenterSettings(**settings.model_dump(include=set(SegmenterSettings.model_fields)))


class OutputSettings(StrictModel):
    """What the output topics hold, in the node and in a labelled bag."""

    keep: Names | None = Field(
        None,
        description="Classes in points_filtered, by name, id or group (ground, vehicles, people, "
        "noise); unset is all.",
    )
    remove: Names | None = Field(None, description="Classes left out of points_filtered.")
    max_obstacle_height: float | None = Field(
        None,
        gt=0,
        le=1000,
        description="Metres above the local ground up to which obstacles are in points_obstacles "
        "and obstacle_scan: the robot's height plus a margin; unset is no limit.",
    )
    map_period: float = Field(
        2.0, ge=0, le=3600, description="Minimum seconds between two messages on semantic_map."
    )


class BagSettings(OutputSettings):
    """What `lidarseg segment` adds to a bag."""

    outputs: Names | None = Field(
        None,
        description="Topics to write beside points_labelled, or all; unset is odometry, objects, "
        "object_markers and semantic_map.",
    )


class NodeSettings(OutputSettings, SegmenterSettings):
    """Parameters of `segment_node`."""

    fixed_frame: str = Field("odom", description="The world-fixed TF frame of the poses.")
    base_frame: str = Field("base_link", description="The vehicle's TF frame, whose z axis is up.")
    sensor_frame: str | None = Field(
        None,
        description="The LiDAR's TF frame, if the clouds are in another frame; unset takes the "
        "only LiDAR in TF, or else estimates the rays' origin from the scans.",
    )
    pose_timeout: float = Field(
        0.1, ge=0, le=1, description="Seconds that a scan waits for its pose, at most."
    )
    mounting: Pose | None = Field(
        None,
        description="The cloud's frame in odometry's child frame, x y z roll pitch yaw in metres "
        "and radians; unset takes it from TF.",
    )
    publish_tf: bool = Field(
        False,
        description="Publish the odometry as TF, from fixed_frame to base_frame. TF is then no "
        "source of poses, and no other node may publish that transform.",
    )
    autostart: bool = Field(
        True, description="Configure and activate at start-up, without a lifecycle manager."
    )


class ReplaySettings(StrictModel):
    """Parameters of `replay_node`."""

    sequence: str = Field(description="A KITTI odometry, SemanticKITTI or KITTI raw directory.")
    rate: float = Field(1.0, gt=0, description="Speed of the replay; 1 is as recorded.")
    loop: bool = Field(False, description="Start again at the end.")


class SegmentLaunchSettings(StrictModel):
    """Launch arguments that are not node parameters."""

    topic: str | None = Field(
        None,
        description="The PointCloud2 topic; unset is the bag's only one, else /velodyne_points.",
    )
    odom_topic: str = Field("odom", description="The nav_msgs/Odometry topic.")
    tf_topic: str | None = Field(
        None,
        description="The TF topic, such as tf for the one in namespace; static transforms are on "
        "that name plus _static. Unset is that of the bag's clouds, else /tf.",
    )
    namespace: str | None = Field(
        None, description="Of the node and its topics: one for each LiDAR."
    )
    bag: str | None = Field(None, description="A rosbag2 to play once the node is ready.")
    respawn: bool = Field(False, description="Restart the node 2 s after it exits.")
    rviz: bool = Field(False, description="Start RViz, if it is installed.")
    rviz_frame: str | None = Field(
        None, description="RViz's fixed frame; unset is that of the bag's clouds, else velodyne."
    )
    params_file: str | None = Field(
        None, description="Parameters of the node, which launch arguments override."
    )
    use_sim_time: bool = Field(
        False, description="Follow /clock; always so with a bag or a replay."
    )
