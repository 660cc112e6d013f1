"""The known message types, and the conversion of ROS 1 messages to ROS 2's encoding."""

from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from functools import lru_cache
from io import StringIO

from rosbags.convert.converter import generate_message_converter
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from lidarseg_ros.io.bags.storage import Channel
from lidarseg_ros.io.drivers import VELODYNE_SCAN

_VELODYNE_TYPES = get_types_from_msg(
    "builtin_interfaces/Time stamp\nuint8[1206] data", "velodyne_msgs/msg/VelodynePacket"
) | get_types_from_msg(
    "std_msgs/Header header\nvelodyne_msgs/VelodynePacket[] packets", VELODYNE_SCAN
)
TYPES = get_typestore(Stores.ROS2_HUMBLE)
TYPES.register(_VELODYNE_TYPES)
TF_MESSAGE = "tf2_msgs/msg/TFMessage"
_RENAMED_TYPES = {"tf/msg/tfMessage": TF_MESSAGE}


@lru_cache(1000)
def convert_to_ros2(channel: Channel) -> tuple[Channel, Callable[[bytes], bytes | memoryview]]:
    """Return the channel with ROS 2's encoding, and the function that converts its messages."""
    if channel.encoding != "ros1":
        return channel, lambda data: data
    message_type = _RENAMED_TYPES.get(channel.message_type, channel.message_type)
    definition = channel.definition.strip() or _get_standard_ros1_definition(message_type)
    recorded = get_types_from_msg(definition, channel.message_type)
    source, destination = get_typestore(Stores.EMPTY), get_typestore(Stores.EMPTY)
    source.register(recorded | {k: v for k, v in TYPES.fielddefs.items() if "builtin_" in k})
    destination.register(recorded | TYPES.fielddefs)
    with redirect_stdout(StringIO()):  # it prints which types have changed since ROS 1
        convert = generate_message_converter(
            source, destination, channel.message_type, message_type, {}, src_is2=False, dst_is2=True
        )
    converted = Channel(
        channel.topic,
        message_type,
        "cdr",
        destination.generate_msgdef(message_type, ros_version=2)[0],
        destination.hash_rihs01(message_type),
        latched=channel.latched or channel.topic == "/tf_static",
    )
    return converted, convert


def get_definition_and_hash(channel: Channel) -> tuple[str, str]:
    """A new bag needs both, but one from before Iron may have neither."""
    name = channel.message_type
    if channel.definition and channel.type_hash:
        return channel.definition, channel.type_hash
    if not channel.definition and name in TYPES.fielddefs:
        return TYPES.generate_msgdef(name, ros_version=2)[0], TYPES.hash_rihs01(name)
    store, type_hash = get_typestore(Stores.EMPTY), "RIHS01_" + "0" * 64
    with suppress(Exception):  # a definition in IDL, or an incomplete one
        store.register(get_types_from_msg(channel.definition or " ", name))
        type_hash = store.hash_rihs01(name)
    return channel.definition or " ", type_hash


@lru_cache(1000)
def _get_standard_ros1_definition(message_type: str) -> str:
    """For a connection that was recorded without its definition, as bridges and relays do."""
    store = get_typestore(Stores.ROS1_NOETIC)
    store.register(_VELODYNE_TYPES | {TF_MESSAGE: TYPES.fielddefs[TF_MESSAGE]})
    if message_type not in store.fielddefs:
        raise ValueError(f"the bag has no definition of {message_type}")
    return store.generate_msgdef(message_type)[0]
