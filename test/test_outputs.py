"""The output policy that all commands share."""

import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from lidarseg_ros import LidarsegError
from lidarseg_ros.cli import app
from lidarseg_ros.io.overwrite import is_own_output
from lidarseg_ros.io.recordings import open_recording
from lidarseg_ros.io.temporary import create_temporary_directory, remove_stale_directories
from lidarseg_ros.resources import get_resource_path

COMMAND = [sys.executable, "-m", "lidarseg_ros"]


def run_command(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_running(process_id):
    try:
        return Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.fixture
def dataset(tmp_path, simulated):
    directory = tmp_path / "08"
    for name in ("velodyne", "labels"):
        (directory / name).mkdir(parents=True)
    simulated[0].points[::4].tofile(directory / "velodyne/000000.bin")
    simulated[0].labels[::4].tofile(directory / "labels/000000.label")
    return directory


@pytest.mark.parametrize(
    ("command", "flag", "name"),
    [
        ("convert", "-o", "a.mcap"),
        ("convert", "-o", "a.db3"),
        ("segment", "-o", "a.mcap"),
        ("render", "-o", "a.png"),
        ("render", "-o", "a.gif"),
        ("stats", "-o", "a.pdf"),
        ("evaluate", "--confusion", "a.png"),
        ("evaluate", "--submission", "a.zip"),
    ],
)
def test_only_own_output_is_replaced_and_only_on_request(dataset, tmp_path, command, flag, name):
    if command == "stats" or flag == "--confusion":
        pytest.importorskip("matplotlib")
    output = tmp_path / name
    arguments = [command, dataset, flag, output]
    output.write_text("user data")
    with pytest.raises(LidarsegError, match="not recognised"):
        run_command(*arguments, "--overwrite")
    assert output.read_text() == "user data"
    output.unlink()
    run_command(*arguments)
    inode = output.stat().st_ino
    with pytest.raises(LidarsegError, match="--overwrite"):
        run_command(*arguments)
    run_command(*arguments, "--overwrite")
    assert output.stat().st_ino != inode
    assert {*tmp_path.iterdir()} == {dataset, output}


@pytest.mark.parametrize("command", ["export", "import"])
def test_model_commands_keep_existing_files(tmp_path, command):
    weights, output = get_resource_path("models/compact.safetensors"), tmp_path / "a.onnx"
    output.write_text("user data")
    with pytest.raises(LidarsegError, match="not recognised"):
        run_command(command, weights, "-o", output, "--overwrite")
    output.write_bytes(get_resource_path("models/compact.onnx").read_bytes())
    with pytest.raises(LidarsegError, match="--overwrite"):
        run_command(command, weights, "-o", output)
    assert is_own_output(weights)


def test_demo_keeps_a_users_image(tmp_path, monkeypatch):
    pytest.importorskip("rclpy")
    monkeypatch.chdir(tmp_path)
    Image.new("P", (8, 8)).save("demo.png")
    with pytest.raises(LidarsegError, match=r"demo\.png: exists and is not recognised"):
        run_command("demo")


def test_train_keeps_a_users_settings_file(dataset, tmp_path):
    pytest.importorskip("lightning")
    recipe = tmp_path / "settings.yaml"
    recipe.write_text("sources: [{folders: ['08']}]\nsteps: 1\n")
    expected = read_tree(tmp_path)
    with pytest.raises(LidarsegError, match=r"settings\.yaml: exists"):
        run_command("train", recipe, "--data", tmp_path, "-o", tmp_path)
    assert read_tree(tmp_path) == expected


def test_overwrite_keeps_ground_truth_inputs_and_other_files(dataset, tmp_path):
    bag = tmp_path / "bag"
    run_command("convert", dataset, "-o", tmp_path / "old")
    (tmp_path / "old").rename(bag)
    (bag / "notes.txt").write_text("user data")
    expected = read_tree(tmp_path)
    with pytest.raises(LidarsegError, match="not recognised"):
        run_command("segment", dataset, "-o", dataset / "labels", "--overwrite")
    with pytest.raises(LidarsegError, match="the input"):
        run_command("convert", bag, "-o", bag, "--overwrite")
    assert read_tree(tmp_path) == expected
    run_command("convert", dataset, "-o", bag, "--overwrite")
    assert (bag / "notes.txt").read_text() == "user data"
    assert len(open_recording(bag)) == 1


@pytest.mark.parametrize(
    "arguments", [("segment", "-o", "a"), ("evaluate", "--submission", "a.zip")]
)
def test_two_scans_never_share_a_label_file(dataset, tmp_path, arguments):
    command, flag, name = arguments
    (dataset / "velodyne/000000.BIN").symlink_to("000000.bin")
    with pytest.raises(LidarsegError, match=r"both be written to 000000\.label"):
        run_command(command, dataset, flag, tmp_path / name)
    assert [*tmp_path.iterdir()] == [dataset]


def test_only_stale_temporary_directories_are_removed(tmp_path):
    stale, unrelated = tmp_path / ".lidarseg-0badf00d-k_3x9qzp", tmp_path / ".lidarseg-notes"
    with create_temporary_directory(tmp_path) as locked:
        stale.mkdir()
        unrelated.mkdir()
        remove_stale_directories(tmp_path)
        assert {*tmp_path.iterdir()} == {locked, unrelated}
    assert [*tmp_path.iterdir()] == [unrelated]


@pytest.mark.parametrize(
    ("command", "name"), [("convert", "a.mcap"), ("convert", "a.db3"), ("segment", "a.label")]
)
def test_write_failure_is_one_line_and_keeps_the_old_output(dataset, tmp_path, command, name):
    arguments = [command, dataset, "-o", tmp_path / name, "--overwrite"]
    run_command(*arguments)
    expected = read_tree(tmp_path)
    # The file size limit makes writes fail as on a full disk.
    result = subprocess.run(
        [*COMMAND, *arguments],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith(f"error: {tmp_path / name}: cannot be written")
    assert read_tree(tmp_path) == expected


def test_sigterm_ends_a_forked_worker_at_once():
    program = """
import os, signal
from lidarseg_ros.cli import install_sigterm_handler
install_sigterm_handler()
if not os.fork():
    signal.raise_signal(signal.SIGTERM)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert int(subprocess.check_output([sys.executable, "-c", program])) == -signal.SIGTERM


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_signal_leaves_no_worker_and_rerun_no_temporary_file(dataset, tmp_path, signal_number):
    links = [dataset / f"velodyne/{index:06}.bin" for index in range(1, 2000)]
    for link in links:
        link.symlink_to("000000.bin")
    output = tmp_path / "out"
    arguments = ["segment", dataset, "-o", output, "--jobs", "1"]
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(
                lambda: any(
                    name.endswith(".label") for *_, names in os.walk(output) for name in names
                )
            )
            children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        finally:
            process.send_signal(signal_number)
        stderr = process.communicate(timeout=20)[1]
    assert children
    wait_until(lambda: not any(map(is_running, children)))
    if signal_number == signal.SIGTERM:
        assert stderr.splitlines()[-1] == "error: terminated by SIGTERM"
        assert process.returncode == 143 and [*output.iterdir()] == []
        return
    assert [path.name[:10] for path in output.iterdir()] == [".lidarseg-"]
    for link in links:
        link.unlink()
    run_command("segment", dataset, "-o", output / "08")
    assert [*output.iterdir()] == [output / "08"]
    assert np.fromfile(output / "08/000000.label", "<u4").any()
