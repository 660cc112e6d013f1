import shutil

import numpy as np
import onnx
import pytest
import yaml

from lidarseg_ros import LidarsegError, Segmenter
from lidarseg_ros.model.classes import SEMANTIC_KITTI
from lidarseg_ros.resources import get_resource_path
from lidarseg_ros.training.config import TrainingConfig, read_config
from lidarseg_ros.training.held_out import compare_models, split_source

torch = pytest.importorskip("torch")

from lidarseg_ros.networks.serialisation import load_weights  # noqa: E402
from lidarseg_ros.training import run  # noqa: E402
from lidarseg_ros.training.fine_tuning import complete_recipe  # noqa: E402
from lidarseg_ros.training.retention import build_class_map, compute_distillation_loss  # noqa: E402

SHIPPED = get_resource_path("models/compact.safetensors")
TINY = {
    "start_from": "shipped",
    "sources": [{"folders": ["08"]}],
    "batch_size": 2,
    "crop_width": 64,
}
CAR, BUILDING = 10, 50


def test_labelling_only_cars_keeps_the_rest_of_the_model(lidarseg, sequence, simulated, tmp_path):
    for path in sequence.glob("labels/*"):
        labels = np.fromfile(path, "<u4")
        (labels * (labels & 0xFFFF == CAR)).tofile(path)
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(TINY | {"steps": 20}))
    output = tmp_path / "run"
    stdout = lidarseg("train", tmp_path / "recipe.yaml", "--data", sequence.parent, "-o", output)
    assert stdout.splitlines()[-2].split()[0] == "car"
    assert stdout.splitlines()[-1].startswith("mIoU on 1 held-out scan: ")

    old, new = (Segmenter(m, "none", "cpu") for m in (None, output / "model.onnx"))
    assert new.metadata == old.metadata
    assert np.mean(new(simulated[4].points).label == old(simulated[4].points).label) > 0.93
    old_state, new_state = (
        load_weights(path)[0].state_dict() for path in (SHIPPED, output / "model.safetensors")
    )
    changed = {key for key in old_state if not torch.equal(old_state[key], new_state[key])}
    assert changed and not [key for key in changed if "units." in key or "running_" in key]
    shipped_int8, int8, float32 = (
        sum(node.op_type == "QuantizeLinear" for node in onnx.load(path).graph.node)
        for path in (
            SHIPPED.with_name("compact-int8.onnx"),
            output / "model.onnx",
            output / "model-float32.onnx",
        )
    )
    assert int8 == shipped_int8 > float32 == 0


def test_recipe_inherits_only_what_it_does_not_state():
    config = TrainingConfig(**TINY, model={"temperature": 3, "memory": None}, learning_rate=0.1)
    completed = complete_recipe(config, SHIPPED)
    expected = load_weights(SHIPPED)[1].model_copy(update={"temperature": 3, "memory": None})
    assert (completed.model, completed.learning_rate, completed.weight_decay) == (expected, 0.1, 0)


def test_later_runs_are_not_fine_tuning():
    config = complete_recipe(TrainingConfig(**TINY, then={"a": {"start_from": "shipped"}}), SHIPPED)
    assert config.is_fine_tuning and not config.build_later_runs()["a"].is_fine_tuning


@pytest.mark.parametrize("name", ["train", "train_distilled", "thesis"])
def test_full_trainings_are_not_fine_tuning(name):
    assert not read_config(get_resource_path(f"config/{name}.yaml")).is_fine_tuning


def test_new_recurrent_units_need_a_window():
    config = TrainingConfig(**TINY, model={"memory": {"sites": ["input"]}})
    with pytest.raises(LidarsegError, match="need a window"):
        complete_recipe(config, SHIPPED)


def test_run_stored_without_the_key_resumes_as_a_full_training(sequence, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "export_onnx", lambda *arguments: None)
    recipe, whole, stopped = TINY | {"steps": 2, "save_every": 1}, tmp_path / "a", tmp_path / "b"
    save_checkpoint = run.CheckpointCallback.on_train_epoch_end

    def copy_first_checkpoint(*arguments):
        save_checkpoint(*arguments)
        if not stopped.exists():
            shutil.copytree(whole, stopped)

    monkeypatch.setattr(run.CheckpointCallback, "on_train_epoch_end", copy_first_checkpoint)
    run.train(TrainingConfig(**recipe, fine_tune=False), sequence.parent, whole, "cpu")
    settings = stopped / "settings.yaml"
    settings.write_text(settings.read_text().replace("fine_tune: false\n", ""))
    run.train(TrainingConfig(**recipe), sequence.parent, stopped, "cpu")
    expected, actual = ((path / "model.safetensors").read_bytes() for path in (whole, stopped))
    assert actual == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [({}, ["000004"]), ({"validation": ["08"]}, []), ({"fine_tune": False}, [])],
)
def test_last_scans_are_held_out_unless_the_recipe_names_some(sequence, changes, expected):
    config = TrainingConfig(**TINY, **changes)
    training, held_out = split_source(config, config.sources[0], sequence.parent)
    assert [scan.points.stem for scan in held_out] == expected
    assert len(training) == 5 - len(expected) and not set(training) & set(held_out)


def test_held_out_scores_follow_the_label_table(sequence):
    labels = {BUILDING: "car", 40: ["parking", "road"]}
    config = TrainingConfig(**TINY | {"sources": [{"folders": ["08"], "labels": labels}]})
    iou = compare_models(config, sequence.parent, None, None, "cpu").after.compute_iou()
    iou = dict(zip((entry.name for entry in SEMANTIC_KITTI), iou, strict=True))
    assert iou["car"] < 10 and iou["road"] > 80 and np.isnan(iou["building"])


def test_distillation_passes_removed_classes_to_the_added_ones():
    car, bicycle, motorcycle, truck = SEMANTIC_KITTI[:4]
    class_map = build_class_map([car, bicycle], [motorcycle, car, truck])
    assert class_map.tolist() == [[0, 1, 0], [1, 0, 1]]
    reference, same, other = (
        2 * torch.tensor([p]).log() for p in ([0.4, 0.6], [0.1, 0.4, 0.5], [0.1, 0.8, 0.1])
    )
    assert compute_distillation_loss(same, reference, class_map) == pytest.approx(0, abs=1e-6)
    expected = 4 * (0.4 * np.log(0.4 / 0.8) + 0.6 * np.log(0.6 / 0.2))
    assert compute_distillation_loss(other, reference, class_map) == pytest.approx(expected)
