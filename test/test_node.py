"""Real rclpy over real DDS. This process imports no ROS: node and client are subprocesses."""

import os
import pickle
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import layouts
import numpy as np
import pytest
from PIL import Image

from lidarseg_ros import Segmenter
from lidarseg_ros.ros import READY_LOG_PREFIX
from lidarseg_ros.ros.dds import get_localhost_variables

pytestmark = pytest.mark.skipif(not find_spec("rclpy"), reason="no rclpy")
ENVIRONMENT = {**os.environ, **get_localhost_variables(os.environ)}
REMAPS = "-r /tf:=tf -r /tf_static:=tf_static -r /diagnostics:=diagnostics -r /clock:=clock"
NAMESPACE = f"--ros-args -r __ns:=/test_{os.getpid()} {REMAPS}".split()
NODE = [sys.executable, "-m", "lidarseg_ros.ros.node", *NAMESPACE, "-p", "device:=cpu"]
POINT = np.dtype(
    [
        ("xyzi", "<f4", 4),
        ("label", "<u4"),
        ("probability", "<f4"),
        ("rgb", "<u4"),
        ("moving", "u1"),
        ("obstacle", "u1"),
        ("track_id", "<u4"),
        ("height", "<f4"),
    ],
    align=True,
)


def run_with_node(client, arguments, parameters, node_arguments=()):
    """Run the script `client` while a node runs, and return the node's log."""
    settings = [word for value in parameters for word in ("-p", value)]
    node = subprocess.Popen(
        [*NODE, *settings, *node_arguments], env=ENVIRONMENT, stderr=subprocess.PIPE, text=True
    )
    try:
        command = [sys.executable, Path(__file__).with_name(client), *arguments, str(node.pid)]
        subprocess.run([*command, *NAMESPACE], env=ENVIRONMENT, check=True, timeout=300)
        node.send_signal(signal.SIGINT)
        log = node.communicate(timeout=20)[1]
    finally:
        node.kill()
    assert node.returncode == 0 and "Traceback" not in log, log
    return log


def exchange_clouds(scenario, directory, tmp_path, *parameters):
    """Return the labelled clouds, and the node's log."""
    arguments = [scenario, directory, tmp_path / "responses"]
    log = run_with_node("ros_client.py", arguments, ["pose_timeout:=1", *parameters])
    return pickle.loads((tmp_path / "responses").read_bytes()), log


def assert_labelled_as_by_the_api(clouds, scans, segmenter, has_poses):
    colours = {entry.id: int(entry.colour[1:], 16) for entry in segmenter.classes}
    for cloud, scan in zip(clouds, scans, strict=True):
        expected = segmenter(scan.points, scan.pose if has_poses else None, cloud["stamp"])
        size = len(scan.points)
        assert (cloud["frame"], cloud["shape"]) == ("velodyne", (1, size, 40, 40 * size))
        assert cloud["fields"][4:] == [
            ("label", 16, 6, 1),
            ("probability", 20, 7, 1),
            ("rgb", 24, 7, 1),
            ("moving", 28, 2, 1),
            ("obstacle", 29, 2, 1),
            ("track_id", 32, 6, 1),
            ("height", 36, 7, 1),
        ]
        points = np.frombuffer(cloud["data"], POINT)
        np.testing.assert_array_equal(points["xyzi"], scan.points)
        assert np.mean(points["label"] == expected.label) > 0.9995
        assert np.mean(points["obstacle"] == expected.obstacle) > 0.999
        assert np.abs(points["height"] - expected.height).mean() < 0.01
        assert np.mean(points["moving"] == expected.moving) > 0.99
        assert np.mean((points["track_id"] > 0) == (expected.track_id > 0)) > 0.99
        assert np.abs(points["probability"] - expected.probability).mean() < 1e-4
        assert points["rgb"][::99].tolist() == [colours[label] for label in points["label"][::99]]


def assert_odometry(record, scans, world_frame, expected_pose):
    step = np.linalg.inv(scans[-2].pose) @ scans[-1].pose
    expected_velocity = step[:3, 3] / (scans[-1].stamp - scans[-2].stamp)
    assert record["world_frame"] == world_frame and np.linalg.norm(expected_velocity) > 1
    np.testing.assert_allclose(record["pose"], expected_pose, atol=0.15)
    np.testing.assert_allclose(record["velocity"], expected_velocity, atol=0.5)


def test_odometry_is_awaited_interpolated_and_mounted(sequence, simulated, segmenter, tmp_path):
    clouds, log = exchange_clouds(
        "odometry", sequence, tmp_path, "mounting:=[1.0, 0.2, 1.5, 0.0, 0.0, 1.0]"
    )
    assert_labelled_as_by_the_api(clouds, simulated, segmenter, has_poses=True)
    assert "Poses come from odometry" in log and "Sensor: 64 beams" in log
    assert ("`objects` is off" in log) == (not find_spec("vision_msgs"))
    assert_odometry(clouds[-1], simulated, "odom", simulated[-1].pose)


def test_odometry_of_an_unknown_mounting_is_not_used(sequence, simulated, segmenter, tmp_path):
    clouds, log = exchange_clouds("odometry", sequence, tmp_path)
    assert_labelled_as_by_the_api(clouds, simulated, segmenter, has_poses=False)
    assert "set `mounting`" in log
    expected_pose = np.linalg.inv(simulated[0].pose) @ simulated[-1].pose
    assert_odometry(clouds[-1], simulated, "velodyne_odom", expected_pose)


@pytest.mark.skipif(not find_spec("tf2_ros"), reason="tf2_ros comes only with a ROS installation")
def test_poses_come_from_tf(sequence, simulated, segmenter, tmp_path):
    clouds, log = exchange_clouds("tf", sequence, tmp_path)
    assert_labelled_as_by_the_api(clouds, simulated, segmenter, has_poses=True)
    assert "Poses come from TF" in log
    assert clouds[0]["label"] == np.frombuffer(clouds[0]["data"], POINT)["label"].tolist()


@pytest.mark.skipif(not find_spec("tf2_ros"), reason="tf2_ros comes only with a ROS installation")
def test_static_tf_gives_up_and_viewpoint(tmp_path):
    command = [sys.executable, Path(__file__).with_name("tf_checks.py"), "check_static_tf"]
    subprocess.run([*command, tmp_path, "0", *NAMESPACE], env=ENVIRONMENT, check=True, timeout=300)


def test_reset_service_clears_the_temporal_state(sequence, simulated, segmenter, tmp_path):
    clouds, log = exchange_clouds("reset", sequence, tmp_path)
    for cloud, scan in zip(clouds, simulated, strict=True):
        segmenter.reset()
        assert_labelled_as_by_the_api([cloud], [scan], segmenter, has_poses=False)
    assert "Motion comes from the scans" in log


def test_a_point_network_with_refinement_publishes_instances(sequence, simulated, tmp_path):
    pytest.importorskip("torch")
    from lidarseg_ros.model.metadata import ModelMetadata
    from lidarseg_ros.networks import build_network
    from lidarseg_ros.networks.serialisation import save_weights

    for path in sorted(sequence.glob("velodyne/*.bin"))[2:]:
        path.unlink()
    metadata = ModelMetadata(network="meteornet", options={"voxel": 2})
    save_weights(build_network(metadata), metadata, model := tmp_path / "m.safetensors")
    clouds, _ = exchange_clouds(
        "alone", sequence, tmp_path, f"model:={model}", "refine:=segment-fusion"
    )
    segmenter = Segmenter(model, device="cpu", refine="segment-fusion")
    for cloud, scan in zip(clouds, simulated[:2], strict=True):
        assert cloud["fields"][7] == ("instance", 28, 6, 1)
        words, expected = (
            np.frombuffer(cloud["data"], "<u4").reshape(-1, 11),
            segmenter(scan.points),
        )
        assert np.mean((words[:, 4] == expected.label) & (words[:, 7] == expected.instance)) > 0.99


def test_best_effort_input_is_labelled_and_malformed_clouds_are_dropped_with_a_reason(
    sequence, simulated, segmenter, tmp_path
):
    clouds, log = exchange_clouds("best_effort,malformed", sequence, tmp_path)
    assert_labelled_as_by_the_api(clouds, simulated, segmenter, has_poses=False)
    assert "dropped: the cloud has 144 bytes" in log


def test_every_cloud_of_a_real_drive_is_labelled(data, tmp_path):
    clouds, _ = exchange_clouds("alone", data / "semantickitti/sequences/08", tmp_path)
    assert len(clouds) == 50
    for cloud in clouds:
        labels = np.frombuffer(cloud["data"], POINT)["label"]
        assert labels.all() and 0.05 < np.mean(labels == 40) < 0.6


def test_every_layout_is_labelled_and_bad_clouds_are_counted(segmenter, tmp_path):
    cases = layouts.build_cases()
    sent = [
        (layouts.serialise_cloud(case.cloud), case.clean is not None) for case in cases.values()
    ]
    (tmp_path / "sent").write_bytes(pickle.dumps(sent))
    run_with_node("ros_checks.py", ["check_layouts", tmp_path], [])
    layouts.assert_cases_labelled(
        cases, pickle.loads((tmp_path / "responses").read_bytes()), segmenter
    )


@pytest.mark.parametrize(
    ("check", "parameter", "expected_log"),
    [
        ("lifecycle", "autostart:=false", "Transition 4 is invalid in state 'unconfigured'"),
        ("outputs_and_parameters", "remove:=road", "Sensor: 16 beams"),
        ("diagnostics", "use_sim_time:=true", "No input: nothing publishes"),
        ("lost_in_transport", "wheel_base:=2", "no parameter 'wheel_base'"),
    ],
)
def test_ros_interfaces(tmp_path, check, parameter, expected_log):
    assert expected_log in run_with_node("ros_checks.py", [f"check_{check}", tmp_path], [parameter])


def test_dumped_parameters_load_as_a_parameter_file(tmp_path):
    path, arguments = tmp_path / "parameters.yaml", ["dump_parameters", tmp_path]
    run_with_node("ros_checks.py", arguments, ["autostart:=false", "remove:=[car, person]"])
    dump = path.read_text()
    assert "null" not in dump and "threads: ''" in dump and "- person" in dump
    run_with_node("ros_checks.py", arguments, [], ["--params-file", path])
    assert path.read_text() == dump


def test_null_in_a_parameter_file_is_unset(tmp_path):
    path = tmp_path / "null.yaml"
    path.write_text("/**:\n  ros__parameters: {model: null, threads: ~, keep: null}\n")
    log = run_with_node(
        "ros_checks.py", ["wait_until_active", tmp_path], [], ["--params-file", path]
    )
    assert READY_LOG_PREFIX in log


@pytest.mark.parametrize(
    ("parameter", "cause"),
    [
        ("model:=gone.onnx", "gone.onnx: no such model file"),
        ("fixed_fram:=map", "the nearest is 'fixed_frame'"),
        ("pose_timeout:=5.0", "less than or equal to 1"),
        ("keep:=cars", "the nearest is 'car'"),
    ],
)
def test_invalid_parameter_exits_with_one_line(parameter, cause):
    process = subprocess.run(
        [*NODE, "-p", parameter], env=ENVIRONMENT, capture_output=True, text=True, timeout=99
    )
    (line,) = process.stderr.splitlines()
    assert process.returncode == 1 and line.startswith("error: ") and cause in line


def test_sigkill_of_the_demo_leaves_no_node_and_no_directory(tmp_path):
    command = [sys.executable, "-m", "lidarseg_ros", "demo", "--scans", "3", "--rate", "0.1"]
    with subprocess.Popen(
        [*command, "--sensor", "vlp16"],
        cwd=tmp_path,
        env=ENVIRONMENT | {"TMPDIR": str(tmp_path)},
        stderr=subprocess.PIPE,
        text=True,
    ) as demo:
        try:
            assert any(READY_LOG_PREFIX in line for line in demo.stderr)
        finally:
            demo.kill()
        demo.communicate(timeout=60)  # the node shares the pipe, which closes when it exits
    assert [path for path in tmp_path.iterdir() if path.is_dir()] == []


def test_the_demo(lidarseg_process, tmp_path):
    image_path = tmp_path / "demo.png"
    arguments = "--scans", 3, "--sensor", "vlp16", "--rate", 1  # a busy CPU skips scans at 10 Hz
    stdout = lidarseg_process("demo", *arguments, "-o", image_path)
    assert "3 of 3 came back" in stdout
    assert len(Image.open(image_path).getcolors()) > 10


@pytest.mark.skipif(not find_spec("tf2_ros"), reason="tf2_ros comes only with a ROS installation")
def test_odometry_is_published_as_tf(tmp_path):
    log = run_with_node("tf_checks.py", ["check_published_tf", tmp_path], ["publish_tf:=true"])
    assert "Poses come from" not in log
