"""Environment variables that select a Fast DDS profile for large clouds. Imports no ROS."""

from collections.abc import Mapping
from importlib.metadata import distributions
from pathlib import Path

from lidarseg_ros.resources import get_resource_path

PROFILE_VARIABLES = ("FASTRTPS_DEFAULT_PROFILES_FILE", "FASTDDS_DEFAULT_PROFILES_FILE")
TRANSPORTS_VARIABLE = "FASTDDS_BUILTIN_TRANSPORTS"
_MIN_UDP_BUFFER_BYTES = 4 << 20
_DEFAULT_PROFILE_NAMES = ("DEFAULT_FASTRTPS_PROFILES.xml", "DEFAULT_FASTDDS_PROFILES.xml")


def get_udp_buffer_limit() -> int:
    """Return `net.core.rmem_max` in bytes, or 0 if it is unknown."""
    limit = Path("/proc/sys/net/core/rmem_max")
    return int(limit.read_text()) if limit.exists() else 0


def get_ros_distribution(environment: Mapping[str, str]) -> str:
    """`ROS_DISTRO`. The PyPI wheels do not set it; their rclpy 9 is Kilted's."""
    if name := environment.get("ROS_DISTRO"):
        return name
    major_versions = (int(wheel.version.split(".")[0]) for wheel in distributions(name="ros-rclpy"))
    return "kilted" if next(major_versions, 0) >= 9 else "jazzy"


def get_profile_variable(environment: Mapping[str, str]) -> str:
    """The variable that names a Fast DDS profile. Kilted renamed it, and warns of the old name."""
    old_name, new_name = PROFILE_VARIABLES
    return new_name if get_ros_distribution(environment) >= "kilted" else old_name


def _is_localhost_only(environment: Mapping[str, str]) -> bool:
    """Whether discovery is restricted to loopback by a variable that this distribution reads."""
    distribution = get_ros_distribution(environment)  # the names are in alphabetical order
    if distribution < "kilted" and environment.get("ROS_LOCALHOST_ONLY") == "1":
        return True
    return (
        distribution > "humble"
        and environment.get("ROS_AUTOMATIC_DISCOVERY_RANGE") in ("LOCALHOST", "OFF")
        and not environment.get("ROS_STATIC_PEERS")
    )


def get_profile_variables(environment: Mapping[str, str], udp_buffer: int = 0) -> dict[str, str]:
    """Return the variables that apply a shipped profile; none if the user has configured one.

    Shared memory is sized by the publisher, but a UDP buffer by the subscriber. To receive from
    an unconfigured driver, pass `get_udp_buffer_limit()` as `udp_buffer`: 4 MiB selects UDP.
    """
    # Our profiles set useBuiltinTransports to false, which disables TRANSPORTS_VARIABLE.
    if any(environment.get(name) for name in (*PROFILE_VARIABLES, TRANSPORTS_VARIABLE)):
        return {}
    if any(Path(name).exists() for name in _DEFAULT_PROFILE_NAMES):
        return {}
    # A profile's own UDP transport would bypass a restriction to localhost.
    local = _is_localhost_only(environment)
    profile = get_resource_path(
        f"config/fastdds{'_localhost' * local}{'_udp' * (udp_buffer >= _MIN_UDP_BUFFER_BYTES)}.xml"
    )
    return {get_profile_variable(environment): str(profile)}


def get_localhost_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that restrict DDS to loopback, for the demo, benchmarks and tests."""
    local = {"ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST", "ROS_STATIC_PEERS": ""}
    if environment.get("ROS_DISTRO") == "humble":
        local["ROS_LOCALHOST_ONLY"] = "1"
    return local | {
        get_profile_variable(environment): str(get_resource_path("config/fastdds_localhost.xml"))
    }
