import numpy as np
import pytest
import yaml

from lidarseg_ros import LidarsegError
from lidarseg_ros.resources import get_resource_path
from lidarseg_ros.training.config import TrainingConfig, read_config

BASE = {
    "model": {"network": "compact", "options": {"width": 8}, "temperature": 1.5},
    "augmentation": {"snow": 0.5},
    "steps": 7,
    "seed": 3,
}


def write_recipe(path, **recipe):
    path.parent.mkdir(exist_ok=True)
    path.write_text(yaml.safe_dump(recipe))
    return path


def test_extends_replaces_keys_and_is_relative_to_each_file(tmp_path):
    write_recipe(tmp_path / "bases/first.yaml", **BASE)
    write_recipe(tmp_path / "bases/second.yaml", extends="first.yaml", steps=9)
    changes = {"model": {"temperature": 2}, "augmentation": {"rain": 0.1}}
    path = write_recipe(tmp_path / "recipe.yaml", extends="bases/second.yaml", **changes)
    changes["model"] = BASE["model"] | changes["model"]
    assert read_config(path) == TrainingConfig(**BASE | changes | {"steps": 9})


def test_extends_drops_options_of_another_network(tmp_path):
    write_recipe(tmp_path / "base.yaml", **BASE)
    path = write_recipe(tmp_path / "recipe.yaml", extends="base.yaml", model={"network": "lean"})
    model = read_config(path).model
    assert (model.network, model.options, model.temperature) == ("lean", {}, 1.5)


@pytest.mark.parametrize(
    ("base", "cause"),
    [("cycle.yaml", "extends itself"), ("missing.yaml", "missing.yaml"), (5, "recipe.yaml")],
)
def test_invalid_extends_error_names_cause(tmp_path, base, cause):
    write_recipe(tmp_path / "cycle.yaml", extends="recipe.yaml")
    with pytest.raises(LidarsegError, match=cause):
        read_config(write_recipe(tmp_path / "recipe.yaml", extends=base))


@pytest.mark.parametrize("name", ["train_lean", "train_distilled"])
def test_recipe_excludes_validation_scans(data, name):
    config = read_config(get_resource_path(f"config/{name}.yaml"))
    paths = [path for s in config.sources for pattern in s.folders for path in data.glob(pattern)]
    assert len(paths) >= 14 and not {"08", "0007"} & {path.name for path in paths}


@pytest.mark.parametrize(
    ("decay_share", "expected"),
    [(1, [0.5, 0.2, 0.001]), (0.4, [1, 0.5, 0.0025]), (0, [1, 1, 1])],
)
def test_learning_rate_decays_linearly_over_decay_share(decay_share, expected):
    pytest.importorskip("torch")
    from lidarseg_ros.training.module import compute_rate_factor

    config = TrainingConfig(steps=1000, decay_share=decay_share)
    factors = [compute_rate_factor(config, step) for step in (0, 500, 800, 999)]
    np.testing.assert_allclose(factors, [1 / 30, *expected])
