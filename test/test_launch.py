import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml
from test_bag_poses import write_fleet_bag

from lidarseg_ros import LidarsegError, Segmenter
from lidarseg_ros.batch.bag_output import write_bag
from lidarseg_ros.io.recordings import open_recording
from lidarseg_ros.outputs.topics import SCAN_TOPICS, resolve_topic
from lidarseg_ros.resources import get_resource_path
from lidarseg_ros.ros.dds import get_localhost_variables, get_profile_variables
from lidarseg_ros.ros.launch_settings import (
    build_play_command,
    describe_arguments,
    is_package_installed,
    parse_arguments,
    reject_misspelt_arguments,
    resolve_cloud_source,
)
from lidarseg_ros.settings import NodeSettings, ReplaySettings, SegmentLaunchSettings

needs_ros = pytest.mark.skipif(not find_spec("ros2launch"), reason="no ros2 launch")


@pytest.fixture
def bag(sequence, tmp_path):
    list(write_bag(open_recording(sequence), tmp_path / "bag"))
    return str(tmp_path / "bag")


def test_only_given_arguments_override_the_parameter_file():
    overrides = {
        "temporal": "none",
        "device": "",
        "threads": "2",
        "sensor_origin": "[0, 0, 1]",
        "x": "y",
    }
    expected = {"temporal": "none", "threads": 2, "sensor_origin": [0.0, 0.0, 1.0]}
    assert parse_arguments(NodeSettings, overrides) == expected
    with pytest.raises(LidarsegError, match="temporal"):
        parse_arguments(NodeSettings, {"temporal": "yes"})


def test_misspelt_name_is_rejected_with_a_suggestion():
    reject_misspelt_arguments(["temporal:=none", "robot_name:=mine"])
    with pytest.raises(LidarsegError, match="'temporl'; the nearest is 'temporal'"):
        reject_misspelt_arguments(["temporl:=none"])
    with pytest.raises(LidarsegError, match="'sensor_hight'; the nearest is 'sensor_height'"):
        Segmenter(sensor_hight=2)


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("vlp16-packets", "velodyne_transform_node"), ("ouster-ros1.mcap", "convert")],
)
def test_unplayable_bag_error_names_a_remedy(data, name, remedy):
    with pytest.raises(LidarsegError, match=remedy):
        resolve_cloud_source(SegmentLaunchSettings(bag=str(data / "recordings" / name)))


def test_the_parameter_file_holds_the_defaults():
    values = yaml.safe_load(get_resource_path("config/params.yaml").read_text())["/**"][
        "ros__parameters"
    ]
    assert NodeSettings(**values) == NodeSettings()


@pytest.mark.parametrize("settings_type", [NodeSettings, ReplaySettings, SegmentLaunchSettings])
def test_every_argument_is_described(settings_type):
    descriptions = {
        argument["name"]: argument["description"] for argument in describe_arguments(settings_type)
    }
    assert descriptions.keys() == settings_type.model_fields.keys()
    for name, field in settings_type.model_fields.items():
        assert field.description, f"{name} has no description"
        assert descriptions[name].startswith(field.description)


def test_the_player_gets_a_path_that_it_can_open(bag):
    (storage_file,) = (path for path in Path(bag).iterdir() if path.suffix != ".yaml")
    assert build_play_command(bag)[3] == bag
    assert build_play_command(str(storage_file))[3] == str(storage_file)
    Path(bag, "metadata.yaml").unlink()
    assert build_play_command(bag)[3] == str(storage_file)


@pytest.mark.parametrize(
    ("files", "argument", "expected"),
    [
        ({"a_0.mcap": "", "a_1.mcap": ""}, "", "no metadata.yaml; run `ros2 bag reindex"),
        ({"a.mcap.zstd": ""}, "a.mcap.zstd", "needs a directory with metadata.yaml"),
        ({"a.cdr": ""}, "a.cdr", "lidarseg convert"),
        ({"a.mcap": "", "metadata.yaml": ""}, "", "metadata.yaml is invalid"),
        (
            {"metadata.yaml": "rosbag2_bagfile_information: {relative_file_paths: [b.db3]}"},
            "",
            "lists b.db3, which is missing",
        ),
    ],
)
def test_a_path_that_the_player_rejects_is_an_error(tmp_path, files, argument, expected):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(LidarsegError, match=expected):
        build_play_command(str(tmp_path / argument))


def test_the_manifest_depends_on_the_mcap_plugin():
    dependencies = ElementTree.parse(get_resource_path("package.xml")).findall("exec_depend")
    assert "rosbag2_storage_mcap" in {dependency.text for dependency in dependencies}


def test_rviz_configuration_shows_the_outputs():
    document = yaml.safe_load(get_resource_path("config/lidarseg.rviz").read_text())
    shown = {
        f"/{entry['Topic']['Value']}" for entry in document["Visualization Manager"]["Displays"]
    }
    assert shown == set(
        map(resolve_topic, SCAN_TOPICS.keys() - {"objects", "tracked_objects", "range_image"})
    )


def test_the_topic_comes_from_the_bag(bag):
    source = resolve_cloud_source(SegmentLaunchSettings(bag=bag))
    assert (source.topic, source.frame) == ("/velodyne_points", "velodyne")
    source = resolve_cloud_source(SegmentLaunchSettings(topic="/a", rviz_frame="b"))
    assert source == ("/a", "b", [])
    with pytest.raises(LidarsegError, match="nowhere"):
        resolve_cloud_source(SegmentLaunchSettings(bag="nowhere", topic="/a"))


@pytest.mark.parametrize(("tf_topic", "expected"), [(None, "/robot2/tf"), ("tf", "tf")])
def test_tf_topics_come_from_the_argument_or_the_bag(tmp_path, tf_topic, expected):
    path = write_fleet_bag(tmp_path / "a.mcap", ["/robot2/points"], ["/robot1", "/robot2"])
    source = resolve_cloud_source(SegmentLaunchSettings(bag=str(path), tf_topic=tf_topic))
    assert source.tf_remappings == [("/tf", expected), ("/tf_static", f"{expected}_static")]


@pytest.mark.parametrize(
    ("environment", "profiles"),
    [
        ({}, {"fastdds.xml"}),
        ({"ROS_DISTRO": "humble", "ROS_LOCALHOST_ONLY": "1"}, {"fastdds_localhost.xml"}),
        ({"ROS_DISTRO": "kilted", "ROS_LOCALHOST_ONLY": "1"}, {"fastdds.xml"}),
        ({"ROS_DISTRO": "humble", "ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST"}, {"fastdds.xml"}),
        ({"FASTDDS_BUILTIN_TRANSPORTS": "LARGE_DATA"}, set()),
        (
            {"ROS_DISTRO": "jazzy", "ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST"},
            {"fastdds_localhost.xml"},
        ),
        ({"FASTRTPS_DEFAULT_PROFILES_FILE": "mine.xml"}, set()),
        ({"FASTDDS_DEFAULT_PROFILES_FILE": "mine.xml"}, set()),
    ],
)
def test_profile_respects_the_environment(environment, profiles):
    assert {path.split("/")[-1] for path in get_profile_variables(environment).values()} == profiles


@pytest.mark.parametrize(
    ("limit", "name"), [(212_992, "fastdds.xml"), (1 << 22, "fastdds_udp.xml")]
)
def test_udp_profile_requires_a_large_buffer_limit(limit, name):
    assert set(get_profile_variables({}, limit).values()) == {
        str(get_resource_path(f"config/{name}"))
    }


@pytest.mark.parametrize(
    ("distribution", "prefix"),
    [("humble", "FASTRTPS"), ("jazzy", "FASTRTPS"), ("kilted", "FASTDDS"), ("lyrical", "FASTDDS")],
)
def test_the_profile_variable_matches_the_distribution(distribution, prefix):
    assert [*get_profile_variables({"ROS_DISTRO": distribution})] == [
        f"{prefix}_DEFAULT_PROFILES_FILE"
    ]


ENVIRONMENT = {**os.environ, **get_localhost_variables(os.environ), "PYTHONUNBUFFERED": "1"}


@contextmanager
def start_launch(log_path, *arguments):
    """Runs `ros2 launch` in its own process group, which is killed on exit."""
    with log_path.open("w") as log_file:
        process = subprocess.Popen(
            ["ros2", "launch", *arguments],
            env=ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_launch(log_path, *arguments):
    """Returns the log of a launch that exits by itself and leaves no process."""
    with start_launch(log_path, "lidarseg_ros", *arguments) as process:
        process.wait(timeout=200)
        with pytest.raises(ProcessLookupError):
            os.killpg(process.pid, 0)
    return log_path.read_text()


def wait_for_log(log_path, text, count=1, timeout=120):
    deadline = time.monotonic() + timeout
    while (log := log_path.read_text()).count(text) < count:
        assert time.monotonic() < deadline, f"{text!r} is not logged {count} times:\n{log}"
        time.sleep(0.1)
    return log


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "launch.log"


@needs_ros
def test_kitti_launch_replays_a_sequence_and_ends(sequence, log_path):
    has_rviz = is_package_installed("rviz2")
    arguments = [f"sequence:={sequence}", f"rviz:={not has_rviz}", "sensor_height:=2"]
    log = run_launch(log_path, "kitti.launch.py", *arguments)
    assert "ERROR" not in log and "Traceback" not in log, log
    assert f"Poses come from {'TF' if find_spec('tf2_ros') else 'odometry'}" in log
    assert "2.00 m above the ground" in log
    assert has_rviz or "rviz2 is not installed" in log


@needs_ros
@pytest.mark.skipif(not find_spec("tf2_ros"), reason="no tf2_ros")
def test_tf_topic_moves_the_replay_and_the_node_to_the_namespace(sequence, log_path):
    arguments = [f"sequence:={sequence}", "rviz:=false", "loop:=true", "namespace:=robot1"]
    command = [sys.executable, Path(__file__).with_name("tf_checks.py"), "check_namespaced_tf"]
    with start_launch(log_path, "lidarseg_ros", "kitti.launch.py", *arguments, "tf_topic:=tf"):
        wait_for_log(log_path, "Poses come from TF")
        subprocess.run([*command, sequence], env=ENVIRONMENT, check=True, timeout=200)


@needs_ros
@pytest.mark.parametrize(
    ("argument", "expected", "process_count"),
    [("rate:=0", "greater than 0", 0), ("model:=missing.onnx", "no such model file", 2)],
)
def test_kitti_launch_ends_after_an_error(sequence, log_path, argument, expected, process_count):
    log = run_launch(log_path, "kitti.launch.py", f"sequence:={sequence}", "rviz:=false", argument)
    assert expected in log and log.count("process started") == process_count


@needs_ros
def test_segment_launch_plays_a_bag_and_ends(bag, log_path):
    log = run_launch(log_path, "segment.launch.py", f"bag:={bag}", "fixed_frame:=absent")
    if not is_package_installed("ros2bag"):
        assert "needs the ROS package ros2bag" in log and "process started" not in log
        pytest.skip("no ros2 bag")
    assert "ERROR" not in log and "Traceback" not in log, log
    assert "Poses come from odometry" in log and "Sensor: 64 beams" in log


@needs_ros
@pytest.mark.parametrize("respawn", [True, False])
def test_a_crash_of_one_lidar_node_leaves_the_other_running(log_path, respawn):
    example = Path(__file__).parents[1] / "examples/two_lidars.launch.py"
    with start_launch(log_path, example, *([] if respawn else ["respawn:=false"])) as process:
        wait_for_log(log_path, "listening to /front/points")
        log = wait_for_log(log_path, "listening to /rear/points")
        assert "[front.lidarseg]" in log and "[rear.lidarseg]" in log
        front_pid, rear_pid = map(int, re.findall(r"started with pid \[(\d+)\]", log))
        os.kill(front_pid, signal.SIGKILL)
        wait_for_log(log_path, "process has died")
        if respawn:
            wait_for_log(log_path, "listening to /front/points", count=2)
        else:
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(timeout=3)
        os.kill(rear_pid, 0)
        assert log_path.read_text().count("process started") == 2 + respawn


@needs_ros
@pytest.mark.skipif(not find_spec("ros2param"), reason="no ros2 param")
def test_ros2_param_dump_loads_as_params_file(tmp_path, log_path):
    namespace = f"dump_{os.getpid()}"

    def dump_parameters(*arguments):
        arguments = ("lidarseg_ros", "segment.launch.py", f"namespace:={namespace}", *arguments)
        command = ["ros2", "param", "dump", "--no-daemon", "--spin-time", "3"]
        with start_launch(log_path, *arguments):
            wait_for_log(log_path, "listening to")
            return subprocess.check_output(
                [*command, f"/{namespace}/lidarseg"], env=ENVIRONMENT, text=True, timeout=60
            )

    dump = dump_parameters("remove:=car,person", "use_sim_time:=true", "sensor_origin:=0,0,1")
    assert "temporal: auto" in dump and "use_sim_time: true" in dump and "null" not in dump
    (tmp_path / "dump.yaml").write_text(dump)
    reloaded = dump_parameters(f"params_file:={tmp_path / 'dump.yaml'}", "temporal:=none")
    assert reloaded == dump.replace("temporal: auto", "temporal: none")
