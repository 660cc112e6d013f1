import pytest

from lidarseg_ros.cli.compare import get_experiment_key
from lidarseg_ros.evaluation.comparison import RunMetrics, evaluate_run, format_seed_statistics
from lidarseg_ros.io.datasets import find_labelled_scans
from lidarseg_ros.model.metadata import ModelMetadata
from lidarseg_ros.model.point_input import AGE
from lidarseg_ros.resources import get_resource_path
from lidarseg_ros.training.config import read_config


def group_run_names(recipe_name):
    recipe, groups = read_config(get_resource_path(f"config/{recipe_name}.yaml")), {}
    for name, config in {"": recipe, **recipe.build_later_runs()}.items():
        groups.setdefault(get_experiment_key(config, not name), []).append(name)
    return [names for names in groups.values() if len(names) > 1]


def test_runs_that_differ_only_in_their_seed_are_grouped():
    units = ("stack", "lstm", "convlstm")
    assert group_run_names("thesis") == [[f"{unit}-{seed}" for seed in (1, 2, 3)] for unit in units]
    assert group_run_names("ablation")[0] == ["", "another-seed"]


def test_seed_statistics_are_the_mean_and_sample_standard_deviation():
    runs = [
        RunMetrics(name, "a", (value,) * 5) for name, value in zip("xyz", (1, 3, 5), strict=True)
    ]
    (row,) = format_seed_statistics([*runs, RunMetrics("single", "b", (9,) * 5)])
    assert row[:4] == ["x, y, z", "3.0 ± 2.0", "3.0 ± 2.0", "3.000 ± 2.000"]


def test_temporal_point_network_gets_its_history_without_the_filter(
    sequence, tmp_path, monkeypatch
):
    pytest.importorskip("torch")
    from lidarseg_ros.inference.torch_engine import TorchEngine
    from lidarseg_ros.networks import build_network
    from lidarseg_ros.networks.serialisation import save_weights

    metadata = ModelMetadata(network="spsequencenet", options={"voxel": 1.0, "width": 8})
    save_weights(build_network(metadata), metadata, tmp_path / "m.safetensors")
    inputs, predict = [], TorchEngine.predict_point_logits

    def record_input(engine, image, rows):
        inputs.append(rows)
        return predict(engine, image, rows)

    monkeypatch.setattr(TorchEngine, "predict_point_logits", record_input)
    scans = find_labelled_scans(sequence)[:2]
    assert list(evaluate_run(tmp_path / "m.safetensors", scans, None, "cpu", False)) == [""]
    first, second = ([int((rows[:, AGE] == age).sum()) for age in (0, 1)] for rows in inputs)
    assert second[1] == first[0] != second[0]
