import pytest

from lidarseg_ros.io.drivers import CLOUD, VELODYNE_SCAN
from lidarseg_ros.ros.health import HealthMonitor, InputSource


@pytest.mark.parametrize(
    ("source", "remedy"),
    [
        (InputSource("/p"), "Start the driver"),
        (InputSource("/p", middleware="rmw_zenoh_cpp"), "rmw_zenohd"),
        (InputSource("/p", [VELODYNE_SCAN]), "velodyne_transform_node"),
        (InputSource("/p", ["ouster_sensor_msgs/msg/PacketMsg"]), "os_cloud"),
        (InputSource("/p", other_topics=[("/raw", VELODYNE_SCAN)]), "/raw carries"),
        (InputSource("/p", other_topics=[("/raw", VELODYNE_SCAN), ("/q", CLOUD)]), "one of: /q"),
        (InputSource("/p", [CLOUD]), "Check the sensor"),
        (InputSource("/p", [CLOUD], best_effort=True), "fastdds.xml"),
        (InputSource("/p", [CLOUD], True, middleware="rmw_cyclonedds_cpp"), "cyclonedds.xml"),
    ],
)
def test_input_timeout_names_a_remedy(source, remedy):
    now = [0]
    health = HealthMonitor(lambda: now[0])
    assert health.get_warnings(lambda: source) == []
    now[0] = 4
    (warning,) = health.get_warnings(lambda: source)
    assert warning.startswith("No input") and remedy in warning


def get_loss_warning(middleware):
    health = HealthMonitor()
    health.record_event("lost in transport")
    (warning,) = health.get_warnings(lambda: InputSource("/p", [CLOUD], middleware=middleware))
    return warning


@pytest.mark.parametrize("middleware", ["rmw_zenoh_cpp", "rmw_connextdds"])
def test_other_middleware_gets_no_fast_dds_remedy(middleware):
    warning = get_loss_warning(middleware)
    assert middleware in warning and "fastdds" not in warning and "sysctl" not in warning


@pytest.mark.parametrize(
    ("variable", "value", "expected"),
    [
        ("ROS_DISTRO", "jazzy", "export FASTRTPS_DEFAULT_PROFILES_FILE"),
        ("ROS_DISTRO", "kilted", "export FASTDDS_DEFAULT_PROFILES_FILE"),
        ("FASTDDS_BUILTIN_TRANSPORTS", "UDPv4", "unset FASTDDS_BUILTIN_TRANSPORTS"),
    ],
)
def test_the_fast_dds_remedy_follows_the_environment(monkeypatch, variable, value, expected):
    monkeypatch.setenv(variable, value)
    assert expected in get_loss_warning("rmw_fastrtps_cpp")


def test_warning_expires_and_total_remains():
    now = [0]
    health = HealthMonitor(lambda: now[0])
    health.record_event("skipped", 2)
    assert len(health.get_warnings(lambda: InputSource("/p"))) == 1
    for tick in range(1, 101):
        now[0] = tick / 10 + 0.01 * (tick == 100)
        health.record_event("received")
        health.record_event("labelled", latency=0.03)
    values = health.get_values()
    assert health.get_warnings(lambda: InputSource("/p")) == [] and values["skipped"] == "2"
    assert (values["output Hz"], values["median latency ms"]) == ("10.0", "30")


def test_scan_warnings_are_kept_by_frame_id_and_expire():
    now = [0]
    health = HealthMonitor(lambda: now[0])
    for frame, warnings in [("a", ["old"]), ("a", ["new", "shared"]), ("b", ["shared"]), ("a", [])]:
        health.record_scan_warnings(frame, warnings)
    assert health.get_warnings(lambda: InputSource("/p")) == ["new", "shared"]
    now[0] = 6
    health.record_event("received")
    assert health.get_warnings(lambda: InputSource("/p")) == []
