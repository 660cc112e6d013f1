"""Files written by release 0.2.0 keep their meaning. Never regenerate them with later code.

`release_0_2_0/run` is that release's run of `recipe.yaml`, stopped at step 2 of 4. `labels.npz` is
every 16th of its float32 labels for frames 0 to 4 of sequence 08, by `temporal` mode. Its shipped
model files are read from the git history. The modes with a Bayes filter are not compared, since
the filter is not part of a model. A few labels may differ: the scans' ranges are quantised, so
rounding of 1e-7 m in the ray frame decides which of two equally near points fills a pixel. That
release also fitted the ground plane to all points, not to the range image, which changes 0.2%.
"""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from lidarseg_ros import Segmenter
from lidarseg_ros.io.kitti import read_frames

FIXTURES = Path(__file__).parent / "release_0_2_0"
COMMIT = "dbf51e4"


@pytest.fixture(scope="module")
def released_models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    for name in ("compact.onnx", "compact-int8.onnx", "compact.safetensors"):
        command = ["git", "-C", FIXTURES, "show", f"{COMMIT}:models/{name}"]
        process = subprocess.run(command, capture_output=True)
        if process.returncode:
            pytest.skip(f"the git history does not include {COMMIT}")
        (directory / name).write_bytes(process.stdout)
    return directory


@pytest.mark.parametrize(
    ("name", "temporal", "min_agreement"),
    [
        *(("compact.onnx", mode, 0.997) for mode in ("none", "convlstm")),
        ("compact.safetensors", "convlstm", 0.997),
        ("compact-int8.onnx", "convlstm", 0.96),
    ],
)
def test_released_model_gives_recorded_labels(
    released_models, data, relabelled, monkeypatch, name, temporal, min_agreement
):
    if name.endswith(".safetensors"):
        pytest.importorskip("torch")
    # That release assigned the rows anew in each scan, not only when the vertical view grew.
    monkeypatch.setattr("lidarseg_ros.sensor.calibrator._MAX_VIEW_GROWTH", (-np.inf, -np.inf))
    segmenter = Segmenter(released_models / name, temporal, "cpu")
    frames = read_frames(data / "semantickitti/sequences/08")[:5]
    labels = np.concatenate([segmenter(f.read().points, f.pose, f.stamp).label for f in frames])
    is_unchanged = ~np.concatenate(relabelled)[::16]
    is_equal = labels[::16] == np.load(FIXTURES / "labels.npz")[temporal]
    assert is_unchanged.mean() > 0.97
    assert is_equal[is_unchanged].mean() >= min_agreement


def test_released_run_directory_resumes(tmp_path, simulated):
    torch = pytest.importorskip("torch")
    from lidarseg_ros.training.config import read_config
    from lidarseg_ros.training.run import train

    directory = shutil.copytree(FIXTURES / "run", tmp_path / "run")
    (model,) = train(read_config(FIXTURES / "recipe.yaml"), tmp_path, directory, "cpu")
    before, after = (torch.load(path / "resume.ckpt") for path in (FIXTURES / "run", directory))
    assert (before["global_step"], after["global_step"]) == (2, 4)
    # Two further steps move each weight by at most the learning rate of 0.01, roughly.
    change = (
        after["state_dict"]["network.head.weight"] - before["state_dict"]["network.head.weight"]
    )
    assert 0 < change.abs().max() < 0.02
    assert Segmenter(model, device="cpu")(simulated[0].points[::20]).label.all()
