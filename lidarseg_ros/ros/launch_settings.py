"""The logic of the launch files, in plain functions that do not need `launch`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import BaseModel

from lidarseg_ros.errors import LidarsegError, wrap_errors
from lidarseg_ros.io.drivers import CLOUD, get_driver_advice
from lidarseg_ros.io.messages import CLOUD_TOPIC, SENSOR_FRAME
from lidarseg_ros.io.paths import list_bag_files
from lidarseg_ros.resources import get_resource_path
from lidarseg_ros.settings import NodeSettings, ReplaySettings, SegmentLaunchSettings
from lidarseg_ros.validation import find_closest_name, format_unknown_name


class CloudSource(NamedTuple):
    """The input topic, RViz's fixed frame, and the remapping rules of the TF topics."""

    topic: str
    frame: str
    tf_remappings: list[tuple[str, str]]


def is_package_installed(name: str) -> bool:
    """Whether the ament index has the ROS package `name`."""
    from ament_index_python.packages import get_packages_with_prefixes

    return name in get_packages_with_prefixes()


def describe_arguments(settings_type: type[BaseModel]) -> list[dict[str, Any]]:
    """Return keywords of `DeclareLaunchArgument`. Empty is unset: the parameter file applies."""
    return [
        {
            "name": name,
            "default_value": None if field.is_required() else "",
            "description": str(field.description)
            + (
                ""
                if field.is_required() or field.default is None
                else f" Unset is {field.default}."
            ),
        }
        for name, field in settings_type.model_fields.items()
    ]


def reject_misspelt_arguments(command_line: Iterable[str]) -> None:
    """Raise for an unknown name that resembles a known one. Others may be an including file's."""
    settings_types = (NodeSettings, ReplaySettings, SegmentLaunchSettings)
    known = [name for settings_type in settings_types for name in settings_type.model_fields]
    for name in (word.partition(":=")[0] for word in command_line):
        if name not in known and find_closest_name(name, known, 0.8):
            raise LidarsegError(format_unknown_name("launch argument", name, known))


def parse_arguments(settings_type: type[BaseModel], overrides: Mapping[str, str]) -> dict[str, Any]:
    """Return the launch arguments that were set, validated and converted to their types."""
    with wrap_errors("launch arguments"):
        settings = settings_type.model_validate(
            {n: overrides[n] for n in settings_type.model_fields if overrides.get(n)}
        )
    return settings.model_dump(mode="json", exclude_unset=True)


def resolve_cloud_source(options: SegmentLaunchSettings) -> CloudSource:
    """What `options` leave unset comes from the bag, or else is the default."""
    topic, frame, tf_topics = options.topic, SENSOR_FRAME, {}
    if options.bag:
        from lidarseg_ros.io.bags.clouds import select_topic
        from lidarseg_ros.io.bags.namespaces import select_tf_topics
        from lidarseg_ros.io.bags.reader import Bag

        bag = Bag(Path(options.bag).expanduser())
        if any(channel.encoding == "ros1" for channel in bag.counts):
            raise LidarsegError(f"{bag.path}: is from ROS 1; run `lidarseg convert` on it first")
        # A named topic may come from a driver that decodes the bag's packets.
        if topic is None or f"/{topic.lstrip('/')}" in {channel.topic for channel in bag.counts}:
            topic = select_topic(bag, topic)
            if topic not in bag.list_topics(CLOUD):
                advice = get_driver_advice(
                    topic, {c.topic: c.message_type for c in bag.counts}[topic]
                )
                raise LidarsegError(f"{advice}; or run `lidarseg convert` on the bag")
            frame = next((cloud.header.frame_id for cloud in bag.read_messages(topic)), frame)
        tf_topics = select_tf_topics(bag, topic)
    if options.tf_topic:
        tf_topics = {"tf": options.tf_topic, "tf_static": f"{options.tf_topic}_static"}
    remappings = [(f"/{name}", target) for name, target in tf_topics.items()]
    return CloudSource(topic or CLOUD_TOPIC, options.rviz_frame or frame, remappings)


def resolve_parameter_file(options: SegmentLaunchSettings) -> str:
    path = Path(options.params_file or get_resource_path("config/params.yaml")).expanduser()
    if not path.is_file():  # launch itself would only warn, and run with the defaults
        raise LidarsegError(f"{path}: no such parameter file")
    return str(path)


def resolve_playable_bag(path: Path) -> Path:
    """Return the argument for `ros2 bag play`, which supports fewer formats than `Bag`.

    It needs a directory with a valid `metadata.yaml`, or one uncompressed storage file.
    """
    metadata_path = path / "metadata.yaml"
    if metadata_path.is_file():
        with wrap_errors(
            f"{metadata_path} is invalid; delete it", yaml.YAMLError, KeyError, TypeError
        ):
            metadata = yaml.safe_load(metadata_path.read_bytes())["rosbag2_bagfile_information"]
            names = [Path(name).name for name in metadata["relative_file_paths"]]
        if missing := [name for name in names if not (path / name).is_file()]:
            raise LidarsegError(
                f"{metadata_path}: lists {missing[0]}, which is missing; "
                f"run `ros2 bag reindex {path}`"
            )
        return path
    files = list_bag_files(path)
    if not files or any(file.suffix not in (".mcap", ".db3") for file in files):
        raise LidarsegError(
            f"{path}: `ros2 bag play` needs a directory with metadata.yaml, or an .mcap or .db3 "
            "file; pass that, or run `lidarseg convert` on it first"
        )
    if len(files) > 1:
        raise LidarsegError(f"{path}: has no metadata.yaml; run `ros2 bag reindex {path}`")
    return files[0]


def build_play_command(path: str) -> list[str]:
    bag_path = resolve_playable_bag(Path(path).expanduser().absolute())
    return [
        *("ros2", "bag", "play", str(bag_path), "--clock"),
        *("--delay", "2"),  # to discover the node before the first scan
        # The player's clock runs while it fills its queue; with a long one, scans come in a burst.
        *("--read-ahead-queue-size", "30"),
    ]
