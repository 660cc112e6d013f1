import numpy as np
import pytest

from lidarseg_ros import LidarsegError
from lidarseg_ros.resources import get_resource_path
from lidarseg_ros.training.config import TrainingConfig
from lidarseg_ros.training.sources import ScanPool
from lidarseg_ros.training.targets import get_target_rows
from lidarseg_ros.training.transforms.channels import NormaliseIntensity
from lidarseg_ros.training.transforms.sprite_bank import build_sprite_banks

pytest.importorskip("torch")

from lidarseg_ros.training.builder import build_module
from lidarseg_ros.training.hard_negatives import FalsePositiveMiner

WEIGHTS = get_resource_path("models/compact.safetensors")
CONFIG = TrainingConfig(sources=[{"folders": ["08"]}])
NAMES = np.array([entry.name for entry in CONFIG.model.classes])
PERSON, TRUNK = 30, 71


def test_miner_returns_points_that_the_model_assigns_to_its_classes(sequence):
    scan = ScanPool(CONFIG, sequence.parent).recorded_scans[0].read_instances()[0]
    positives = FalsePositiveMiner(WEIGHTS, ["car"]).find_positives(scan, np.random.default_rng(0))
    names = NAMES[get_target_rows(positives.targets)]
    assert len(names) > 100 and np.mean(names == "car") > 0.7


def test_only_false_positives_become_sprites(sequence):
    miner, normalise = FalsePositiveMiner(WEIGHTS, ["person"]), NormaliseIntensity({0: 0, 1: 1})

    def list_sprite_classes():
        pool = ScanPool(CONFIG, sequence.parent)
        is_ground = pool.targets.build_row_mask({"road", "sidewalk", "terrain"})
        (bank,) = build_sprite_banks(pool, [], is_ground, normalise, miner)
        return [set(NAMES[get_target_rows(sprite.targets)]) for sprite in bank]

    before = list_sprite_classes()
    assert not any("person" in names for names in before)
    for path in sequence.glob("labels/*"):  # every detected person becomes a false positive
        labels = np.fromfile(path, "<u4")
        np.where(labels & 0xFFFF == PERSON, np.uint32(TRUNK), labels).tofile(path)
    counts = [sum("trunk" in names for names in bank) for bank in (before, list_sprite_classes())]
    assert counts[1] >= counts[0] + 3


@pytest.mark.parametrize(
    ("paste", "start", "cause"),
    [
        ([], "shipped", "needs `paste`"),
        ([["car"]], None, "start_from"),
        ([["car"]], "shipped", "has no class 'tram'"),
    ],
)
def test_invalid_recipe_error_names_cause(tmp_path, paste, start, cause):
    config = TrainingConfig(hard_negatives=["tram"], paste=paste)
    with pytest.raises(LidarsegError, match=cause):
        build_module(config, tmp_path, start)
