import os
import subprocess
import sys
import time

import numpy as np
import pytest
import yaml

from lidarseg_ros import LidarsegError, Segmenter
from lidarseg_ros.model.metadata import ModelMetadata
from lidarseg_ros.resources import get_resource_path
from lidarseg_ros.training.config import TrainingConfig, read_config
from lidarseg_ros.training.sources import ScanPool

torch = pytest.importorskip("torch")

from lidarseg_ros.networks import build_network  # noqa: E402
from lidarseg_ros.networks.serialisation import load_weights, save_weights  # noqa: E402
from lidarseg_ros.training import run  # noqa: E402
from lidarseg_ros.training.losses import compute_lovasz_loss, compute_segmentation_loss  # noqa: E402
from lidarseg_ros.training.muon import orthogonalise_matrix  # noqa: E402

TINY = {"sources": [{"folders": ["08"]}], "batch_size": 2, "crop_width": 64, "save_every": 5}


def build_command(sequence, output, **recipe):
    path = sequence.parent / "recipe.yaml"
    path.write_text(yaml.safe_dump(TINY | recipe))
    return ["train", path, "--data", sequence.parent, "-o", output, "--device", "cpu"]


def test_a_killed_run_resumes_to_the_same_weights(lidarseg, sequence, tmp_path):
    recipe = {"steps": 18, "paste": [["person"]], "simulation": {"scans": 1}}
    uninterrupted, killed = tmp_path / "whole", tmp_path / "killed"
    lidarseg(*build_command(sequence, uninterrupted, **recipe))
    arguments = build_command(sequence, killed, **recipe)
    # The rounding of sums depends on the thread count.
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    process = subprocess.Popen([sys.executable, "-m", "lidarseg_ros", *arguments], env=environment)
    deadline = time.monotonic() + 200
    while not (killed / "resume.ckpt").exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    process.kill()
    process.wait()
    assert torch.load(killed / "resume.ckpt", weights_only=True)["global_step"] < 18
    lidarseg(*arguments)
    assert (killed / "model.safetensors").read_bytes() == (
        uninterrupted / "model.safetensors"
    ).read_bytes()
    assert "the checkpoint has steps=18, the recipe has steps=9" in lidarseg(
        *build_command(sequence, killed, **recipe | {"steps": 9}), fails=True
    )


def test_fine_tuning_learns_other_classes(lidarseg, sequence, simulated, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    classes = [
        {"id": 1, "name": "ground", "colour": "#808080", "also": [40, 44, 48, 49, 72]},
        {"id": 2, "name": "wall", "colour": "#ff0000", "also": [50, 51]},
        {"id": 3, "name": "car", "colour": "#0000ff", "also": [10]},
    ]
    recipe = {"steps": 60, "save_every": 30, "start_from": "shipped", "validation": ["08"]}
    lidarseg(*build_command(sequence, tmp_path / "run", model={"classes": classes}, **recipe))
    lidarseg("export", tmp_path / "run/model.safetensors", "-o", tmp_path / "again.onnx")
    labels, float_labels, exported_labels = (
        Segmenter(tmp_path / name)(simulated[0].points).label
        for name in ("run/model.onnx", "run/model-float32.onnx", "again.onnx")
    )
    np.testing.assert_array_equal(exported_labels, float_labels)
    for entry in classes:
        assert (
            np.mean(labels[np.isin(simulated[0].labels & 0xFFFF, entry["also"])] == entry["id"])
            > 0.8
        )
    tags = EventAccumulator(str(tmp_path / "run/curves")).Reload().Tags()
    assert {"loss", "validation mIoU"} <= set(tags["scalars"]) and tags["images"]
    assert b"site-packages" not in (tmp_path / "again.onnx").read_bytes()


def test_compare_trains_later_runs_and_freezes_the_network(lidarseg, sequence, tmp_path):
    memory = {"model": {"memory": {"sites": ["bottleneck"]}}, "freeze": True, "window": 2}
    recipe = {"steps": 2, "start_from": "shipped", "validation": ["08"], "then": {"mine": memory}}
    recipe["fine_tune"] = False
    stdout = lidarseg("compare", *build_command(sequence, tmp_path / "run", **recipe)[1:])
    name, score, *_ = stdout.splitlines()[-1].split()
    assert name == "mine" and float(score) > 20
    first, second = (load_weights(tmp_path / f"run/{n}model.safetensors")[0] for n in ("", "mine/"))
    torch.testing.assert_close(first.state_dict(), second.network.state_dict(), rtol=0, atol=0)
    assert second.units["bottleneck"].forget.weight.any()


@pytest.mark.parametrize("fine_tune", [False, True])
def test_options_are_inherited_from_start_from_and_kept_on_resume(
    sequence, tmp_path, monkeypatch, fine_tune
):
    for name in ("export_onnx", "export_models"):
        monkeypatch.setattr(run, name, lambda *_: None)  # so that the second call resumes
    start = tmp_path / "start.safetensors"
    config = TrainingConfig(**TINY, steps=1, start_from=str(start), fine_tune=fine_tune)
    for width in (8, 24):
        metadata = ModelMetadata(options={"width": width})
        save_weights(build_network(metadata), metadata, start)
        run.train(config, sequence.parent, tmp_path / "run", "cpu")
        assert load_weights(tmp_path / "run/model.safetensors")[1].options == {"width": 8}


@pytest.mark.parametrize("weights", ["compact", "initial/compact"])
def test_stored_run_is_compared_with_its_own_starting_weights(tmp_path, monkeypatch, weights):
    """`initial/compact` is what `shipped` named in version 0.3.0."""
    (tmp_path / "settings.yaml").write_text("{start_from: shipped, fine_tune: true}")
    start = tmp_path / "start_from.safetensors"
    start.write_bytes(get_resource_path(f"models/{weights}.safetensors").read_bytes())
    monkeypatch.setattr(run, "compare_models", lambda config, data, before, *_: before)
    expected = None if weights == "compact" else start
    assert run.compare_with_start(tmp_path, tmp_path, "cpu") == expected


def test_a_bad_label_file_is_found_before_training(sequence):
    (sequence / "labels/000003.label").write_bytes(b"\0" * 8)
    with pytest.raises(LidarsegError, match=r"000003\.label: 2 labels"):
        ScanPool(TrainingConfig(**TINY), sequence.parent)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("stepz: 5", "stepz"),
        ("steps: [", "recipe.yaml"),
        ("!!python/object/apply:exit []", "tag"),
        ("then: {next: {model: {memory: {}}}}", "then.next.*window"),
        ("then: {../next: {}}", "pattern"),
        ("window: 3", "multiple"),
    ],
)
def test_a_bad_recipe_is_named(tmp_path, text, cause):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(LidarsegError, match=cause):
        read_config(tmp_path / "recipe.yaml")


def test_shipped_recipe_matches_shipped_metadata_and_excludes_validation_scans(data):
    config = read_config(get_resource_path("config/train.yaml"))
    shipped = load_weights(get_resource_path("models/compact.safetensors"))[1]
    assert config.build_later_runs()["memory"].model == shipped
    folders = [path for s in config.sources for name in s.folders for path in data.glob(name)]
    assert len(folders) >= 14 and not {"08", "0007"} & {path.name for path in folders}


def test_lovasz_of_certain_predictions_is_one_minus_iou():
    truth, predicted = torch.tensor([0, 0, 0, 1, 1]), torch.tensor([0, 0, 1, 1, 1])
    assert compute_lovasz_loss(50 * torch.eye(3)[predicted], truth) == pytest.approx(1 / 3)


def test_a_coarse_label_is_met_by_any_of_its_classes():
    members = torch.tensor([[1.0, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0]])
    logits = torch.tensor([[0.5, 0.3, 0.2]]).log()
    loss = compute_segmentation_loss(logits, torch.tensor([3]), members, torch.ones(4))
    assert loss == pytest.approx(-np.log(0.8))


@pytest.mark.parametrize("shape", [(16, 90), (90, 16)])
def test_orthogonalised_singular_values_are_near_one(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    values = torch.linalg.svdvals(orthogonalise_matrix(matrix))
    assert values.min() > 0.6 and values.max() < 1.25
