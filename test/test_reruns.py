"""A batch task run again: what is skipped, refused and replaced."""

import json
import os
import shutil

import pytest

from lidarseg_ros.batch import tasks
from lidarseg_ros.batch.bag_output import write_bag
from lidarseg_ros.batch.tasks import Outcome, Task, run_task
from lidarseg_ros.io.recordings import open_recording
from lidarseg_ros.resources import get_resource_path
from lidarseg_ros.settings import SegmenterSettings


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def run_with_overwrite(task):
    return run_task(task._replace(overwrite=True))


def write_legacy_manifest(task, scan_count):
    """Write the manifest as 0.2.0 did."""
    fields = {"source": str(task.source), "scans": scan_count, "topics": [None, None]}
    task.output.with_suffix(".json").write_text(json.dumps(fields | {"settings": {}}, indent=1))


@pytest.fixture
def task(tmp_path, simulated):
    source = tmp_path / "drive"
    source.mkdir()
    for index in range(2):
        simulated[index].points[::4].tofile(source / f"{index}.bin")
    settings = SegmenterSettings(device="cpu", threads=1)
    return Task(source, tmp_path / "out/drive", settings, (None, None), False)


@pytest.mark.parametrize("text", ['{"source": "my notes"}', "[]", ""])
def test_a_users_json_file_is_never_replaced(task, text):
    task.output.parent.mkdir()
    (path := task.output.with_suffix(".json")).write_text(text)
    assert "drive.json: exists" in run_task(task).error_message
    assert "drive.json: exists" in run_with_overwrite(task).error_message
    assert read_files(task.output.parent) == {path: text.encode()}


@pytest.mark.parametrize("is_legacy", [False, True])
def test_changed_input_is_labelled_again_and_user_files_survive(task, is_legacy):
    assert run_task(task) == Outcome(2)
    if is_legacy:
        write_legacy_manifest(task, 2)
    assert run_task(task) == Outcome(0)
    (task.output / "notes.txt").write_text("user data")
    os.truncate(task.source / "0.bin", 16 * 9001)
    assert "the input changed" in run_task(task).error_message
    (task.source / "1.bin").unlink()
    assert run_with_overwrite(task) == Outcome(1)
    assert {path.name for path in task.output.iterdir()} == {"0.label", "notes.txt"}
    assert (task.output / "0.label").stat().st_size == 4 * 9001
    assert run_task(task) == Outcome(0)


@pytest.mark.parametrize("is_legacy", [False, True])
def test_changed_bag_is_labelled_again(task, tmp_path, is_legacy):
    scan_directory, task = task.source, task._replace(source=tmp_path / "drive.mcap")
    list(write_bag(open_recording(scan_directory), task.source))
    assert run_task(task) == Outcome(2)
    if is_legacy:
        write_legacy_manifest(task, 2)
    assert run_task(task) == Outcome(0)
    os.truncate(scan_directory / "0.bin", 16 * 9001)
    list(write_bag(open_recording(scan_directory), task.source, overwrite=True))
    assert "the input changed" in run_task(task).error_message
    assert run_with_overwrite(task) == Outcome(2)


def test_changed_model_is_detected(task, tmp_path):
    model = shutil.copy(get_resource_path("models/compact.onnx"), tmp_path / "model.onnx")
    task = task._replace(settings=task.settings.model_copy(update={"model": str(model)}))
    assert run_task(task) == Outcome(2)
    old_labels = read_files(task.output)
    shutil.copy(get_resource_path("models/compact-int8.onnx"), model)
    assert "the model changed" in run_task(task).error_message
    assert run_with_overwrite(task) == Outcome(2)
    assert read_files(task.output) != old_labels


def test_missing_or_foreign_label_file_is_reported(task):
    run_task(task)
    (task.output / "1.label").unlink()
    assert "removed or resized" in run_task(task).error_message
    shutil.copy(task.source / "0.bin", task.source / "2.bin")
    (task.output / "2.label").write_text("user data")
    assert "2.label: exists" in run_with_overwrite(task).error_message


def test_failed_overwrite_keeps_the_old_output(task, monkeypatch):
    def raise_error(*arguments):
        raise OSError("injected failure")

    run_task(task)
    expected = read_files(task.output.parent)
    with monkeypatch.context() as patch:
        patch.setattr("lidarseg_ros.batch.job.write_labels", raise_error)
        assert run_with_overwrite(task).error_message == "injected failure"
    assert read_files(task.output.parent) == expected

    os.truncate(task.source / "0.bin", 16 * 9001)
    with monkeypatch.context() as patch:
        patch.setattr(tasks, "commit_output", raise_error)
        assert run_with_overwrite(task).error_message == "injected failure"
    assert run_task(task) == Outcome(2)  # finishes the replacement that was requested
    assert (task.output / "0.label").stat().st_size == 4 * 9001
