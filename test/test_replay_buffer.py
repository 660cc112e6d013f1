import pytest

from lidarseg_ros.model.metadata import INPUT_CHANNELS
from lidarseg_ros.training.config import ReplayConfig, TrainingConfig

torch = pytest.importorskip("torch")

from lidarseg_ros.training import run  # noqa: E402
from lidarseg_ros.training.module import TrainingModule  # noqa: E402
from lidarseg_ros.training.replay import ReplayBuffer  # noqa: E402

BATCH_SIZE, WIDTH, CROP_WIDTH, REUSE, BATCH_CAPACITY = 4, 32, 8, 3, 2


def build_batch(index):
    """All channels hold 1 + column + WIDTH * `index`, and so do the targets."""
    targets = (1 + torch.arange(WIDTH) + WIDTH * index).expand(BATCH_SIZE, 2, WIDTH)
    return targets[:, None].expand(-1, len(INPUT_CHANNELS), -1, -1).float(), targets


def generate_crops(*epochs, seed=0):
    """Return the crops of all steps of `epochs`, and the indices of the loaded batches."""
    config, loaded = ReplayConfig(reuse=REUSE, size=BATCH_CAPACITY * BATCH_SIZE), []
    buffer = ReplayBuffer(config, BATCH_SIZE, CROP_WIDTH)

    def load_batches(indices):
        loaded.extend(indices)
        return map(build_batch, indices)

    batches = (buffer.generate_batches(steps, load_batches, seed, "cpu") for steps in epochs)
    return [crops for epoch in batches for crops in epoch], loaded


def test_each_batch_is_loaded_once_and_only_the_latest_are_sampled():
    crops, loaded = generate_crops(range(7), range(7, 8), range(8, 30))
    assert loaded == list(range(10))
    ages = {
        step // REUSE - index
        for step, (_, targets) in enumerate(crops)
        for index in ((targets - 1) // WIDTH).unique().tolist()
    }
    assert ages == set(range(BATCH_CAPACITY))


def test_crops_wrap_around_and_mirrored_ones_negate_y():
    images, targets = map(torch.cat, zip(*generate_crops(range(20))[0], strict=True))
    assert images.shape[1:] == (len(INPUT_CHANNELS), 2, CROP_WIDTH)
    signs = (targets.diff() + 1) % WIDTH - 1
    assert set(signs.unique().tolist()) == {-1, 1} and (targets.diff().abs() > 1).any()
    expected = targets[:, None].repeat(1, len(INPUT_CHANNELS), 1, 1)
    expected[:, INPUT_CHANNELS.index("y")] *= signs[..., :1]
    assert torch.equal(images, expected.float())


@pytest.mark.parametrize("first_step", [1, 3, 10, 17])
def test_crops_depend_only_on_seed_and_step(first_step):
    expected = generate_crops(range(20))[0][first_step:]
    torch.testing.assert_close(generate_crops(range(first_step, 20))[0], expected)
    other_crops, _ = generate_crops(range(first_step, 20), seed=1)
    assert not torch.equal(other_crops[0][1], expected[0][1])


def test_interrupted_run_resumes_to_the_same_weights(sequence, tmp_path, monkeypatch):
    config = TrainingConfig(
        model={"network": "lean", "projection": {"height": 16, "width": 64}},
        sources=[{"folders": ["08"]}],
        replay={"reuse": 2, "size": 4},
        **{"steps": 8, "save_every": 5, "batch_size": 2, "crop_width": 32},
    )
    monkeypatch.setattr(run, "export_onnx", lambda *_: None)
    run.train(config, sequence.parent, tmp_path / "whole", "cpu")

    def interrupt_training(module, *_):
        if module.global_step == 6:
            raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(TrainingModule, "on_train_batch_start", interrupt_training)
        run.train(config, sequence.parent, tmp_path / "resumed", "cpu")
    assert torch.load(tmp_path / "resumed/resume.ckpt")["global_step"] == 5
    run.train(config, sequence.parent, tmp_path / "resumed", "cpu")
    whole, resumed = (tmp_path / name / "model.safetensors" for name in ("whole", "resumed"))
    assert whole.read_bytes() == resumed.read_bytes()


@pytest.mark.parametrize("changes", [{"window": 2}, {"start_from": "shipped"}])
def test_replay_is_rejected_with_windows_and_fine_tuning(changes):
    with pytest.raises(ValueError, match="replay"):
        TrainingConfig(replay={}, **changes)
