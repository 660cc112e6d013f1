import pytest

from lidarseg_ros import LidarsegError
from lidarseg_ros.model.metadata import ModelMetadata

torch = pytest.importorskip("torch")

from lidarseg_ros.networks import build_network  # noqa: E402
from lidarseg_ros.networks.compact import SurfaceUNet  # noqa: E402
from lidarseg_ros.networks.serialisation import save_weights  # noqa: E402
from lidarseg_ros.training.pruning import prune_network  # noqa: E402
from lidarseg_ros.training.transfer import load_initial_weights  # noqa: E402


def test_pruning_of_unused_channels_keeps_the_logits():
    torch.manual_seed(0)
    source = SurfaceUNet(3, [16] * 5, (1, 1, 1, 1)).eval()
    target = SurfaceUNet(3, [8] * 5, (1, 1, 1, 2)).eval()
    for norm in source.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            for values in (norm.weight.data, norm.bias.data, norm.running_var):
                values.uniform_(1, 2)
            norm.weight.data[::2] = norm.bias.data[::2] = 0
    prune_network(source, target)
    images = torch.rand(2, 6, 16, 32)
    torch.testing.assert_close(target(images), source(images), rtol=1e-4, atol=1e-4)


def test_wider_target_is_rejected():
    source, target = (SurfaceUNet(3, [width] * 5, (1, 1, 1, 1)) for width in (8, 16))
    with pytest.raises(LidarsegError, match="cannot prune"):
        prune_network(source, target)


def test_lean_starts_from_channels_of_compact(tmp_path):
    compact, lean = (ModelMetadata(network=name) for name in ("compact", "lean"))
    source, target = build_network(compact), build_network(lean)
    save_weights(source, compact, tmp_path / "compact.safetensors")
    load_initial_weights(str(tmp_path / "compact.safetensors"), target, lean)
    is_copy = (target.stem[0].weight[:, None] == source.stem[0].weight).flatten(2).all(dim=2)
    assert is_copy.any(dim=1).all() and is_copy.any(dim=0).sum() == 16
    assert torch.equal(target.head.bias, source.head.bias)
