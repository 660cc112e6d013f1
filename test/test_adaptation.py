import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

from lidarseg_ros import LidarsegError, Segmenter
from lidarseg_ros.cli import app
from lidarseg_ros.io.recordings import open_recording
from lidarseg_ros.io.scans import Scan, read_scan
from lidarseg_ros.labeller import Labeller
from lidarseg_ros.model.classes import NUSCENES, SEMANTIC_KITTI

pytest.importorskip("torch")

from lidarseg_ros.adaptation import run
from lidarseg_ros.adaptation.dataset import write_dataset
from lidarseg_ros.adaptation.user_labels import read_user_labels
from lidarseg_ros.training.sources import ScanPool
from lidarseg_ros.training.targets import NOISY_FLAG, get_target_rows

ROAD, BUILDING, NUSCENES_ROAD = 40, 50, 24


def run_adapt(*arguments):
    return CliRunner().invoke(app, ["adapt", "--device", "cpu", *map(str, arguments)])


def write_test_dataset(sequence, segmenter, label_files, classes):
    path, recording = sequence.parent / "scans", open_recording(sequence)
    write_dataset(recording, Labeller(segmenter), label_files, classes, path, lambda s, _: s)
    return path


def test_user_labels_override_hindsight_and_the_last_are_held_out(sequence, simulated, segmenter):
    label_files = {index: sequence / f"labels/{index:06}.label" for index in (1, 3)}
    for index, path in label_files.items():
        np.where(simulated[index].labels == BUILDING, 11, 2).astype("<u4").tofile(path)
    dataset = write_test_dataset(sequence, segmenter, label_files, SEMANTIC_KITTI)
    subsets = {int(path.stem): path.parts[-4] for path in dataset.glob("*/*/labels/*")}
    assert subsets == {1: "labelled", 3: "held_out"} | dict.fromkeys((0, 2, 4), "hindsight")
    assert set(np.fromfile(dataset / "held_out/00/labels/000003.label", "<u4")) == {0, 11}

    recipe = run.build_recipe("shipped", dataset, 1)
    targets = ScanPool(recipe, dataset).recorded_scans[-1].read_scan().targets
    rows, truth = get_target_rows(targets), simulated[1].labels
    np.testing.assert_array_equal(targets & NOISY_FLAG == 0, truth == BUILDING)
    assert (rows[truth == BUILDING] == 1).all()
    assert np.mean(rows[truth == ROAD] == [c.id for c in SEMANTIC_KITTI].index(ROAD)) > 0.8


def test_teacher_classes_are_matched_by_name(sequence, simulated, segmenter):
    dataset = write_test_dataset(sequence, segmenter, {}, NUSCENES)
    labels = np.fromfile(dataset / "hindsight/00/labels/000000.label", "<u4")
    assert np.mean(labels[simulated[0].labels == ROAD] == NUSCENES_ROAD) > 0.8
    assert np.mean(labels[simulated[0].labels == BUILDING] == 0) > 0.8


def test_label_file_may_omit_non_finite_points(tmp_path):
    scan = Scan(np.float32([[1, 0, 0, 0], [np.nan, 0, 0, 0], [2, 0, 0, 0]]), None, None, None, 0)
    path = tmp_path / "000000.label"
    np.uint32([ROAD, BUILDING]).tofile(path)
    assert read_user_labels(path, scan, SEMANTIC_KITTI).tolist() == [ROAD, 0, BUILDING]
    np.uint32([ROAD]).tofile(path)
    with pytest.raises(LidarsegError, match="1 labels for 2 points"):
        read_user_labels(path, scan, SEMANTIC_KITTI)


def test_run_resumes_and_publishes_only_a_model_that_is_not_worse(sequence, tmp_path, monkeypatch):
    output = tmp_path / "run"
    arguments = [sequence, "-o", output, "--steps", 3]

    def label_held_out_scan(model):
        points = read_scan(output / "scans/held_out/00/velodyne/000004.bin")
        labels = Segmenter(model, "none", "cpu")(points).label
        labels.tofile(output / "scans/held_out/00/labels/000004.label")

    with monkeypatch.context() as patch:
        patch.setattr(run, "train", lambda *arguments: 1 / 0)
        assert isinstance(run_adapt(*arguments).exception, ZeroDivisionError)
    label_held_out_scan(None)  # so the starting model scores 100, unless labelling is repeated
    result = run_adapt(*arguments)
    assert result.exit_code == 1 and "worse on your held-out labels" in str(result.exception)
    assert "100.0 before" in result.stdout and not [*output.glob("model*")]

    label_held_out_scan(output / "training/model.onnx")
    result = run_adapt(*arguments)
    assert result.exit_code == 0 and "100.0 after" in result.stdout
    assert (output / "model.onnx").read_bytes() == (output / "training/model.onnx").read_bytes()

    shutil.copy(sequence / "labels/000001.label", sequence / "labels/000000.label")
    assert "differs in labels" in str(run_adapt(*arguments).exception)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-o", "dataset"], "is not a run of adapt"),
        (["-o", "run", "--model", "model.onnx"], "needs trainable weights"),
        (["-o", "run", "--teacher", "missing.onnx"], "missing.onnx"),
        (["-o", "run", "--labels", "missing"], "no .label file"),
        (["-o", "run", "--labels", "."], "the input has no scan 000009"),
    ],
)
def test_bad_argument_is_named_before_anything_is_written(
    sequence, tmp_path, monkeypatch, arguments, cause
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "000009.label").touch()
    files = sorted(tmp_path.rglob("*"))
    error = run_adapt(sequence, *arguments).exception
    assert isinstance(error, LidarsegError) and cause in str(error)
    assert sorted(tmp_path.rglob("*")) == files
