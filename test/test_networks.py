import zlib

import numpy as np
import pytest

from lidarseg_ros import LidarsegError, Segmenter
from lidarseg_ros.model.metadata import REFINER_NETWORK, ModelMetadata
from lidarseg_ros.training.config import TrainingConfig

torch = pytest.importorskip("torch")

from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from lidarseg_ros.inference.torch_engine import TorchEngine  # noqa: E402
from lidarseg_ros.networks import NETWORKS, build_network  # noqa: E402
from lidarseg_ros.networks.serialisation import export_onnx, save_weights  # noqa: E402
from lidarseg_ros.training.builder import build_module  # noqa: E402

SMALL_OPTIONS = {
    "rangevit": {"window": 32, "hidden": 16},
    "sfcnet": {"width": 8},
    "spsequencenet": {"voxel": 0.4, "width": 8},
    "meteornet": {"voxel": 1.0},
    "randlanet": {"voxel": 0.6},
}
TWENTY_CLASSES = [{"id": n, "name": str(n), "colour": "#000000"} for n in range(1, 21)]


def build_small_metadata(name, **overrides):
    fields = {
        "network": name,
        "options": SMALL_OPTIONS.get(name, {}) | overrides.pop("options", {}),
    }
    return ModelMetadata(**fields, projection={"height": 16, "width": 64}, **overrides)


@pytest.mark.parametrize(
    ("name", "millions", "overrides"),
    [
        ("squeezeseg", 0.915, {}),
        ("squeezesegv2", 0.928, {}),
        ("squeezesegv3-21", 9.247, {}),
        ("squeezesegv3-53", 25.96, {}),
        ("darknet21", 24.71, {}),
        ("darknet53", 50.38, {}),
        ("dblidarnet", 2.83, {"classes": TWENTY_CLASSES[:4]}),
        ("salsanext", 6.711, {}),
        ("cenet", 6.782, {}),
        ("rangevit", 23.65, {}),
        ("rangevit", 27.1, {"options": {"hidden": 256}}),
        ("randlanet", 1.24, {}),
        (REFINER_NETWORK, 0.54, {}),
    ],
)
def test_networks_have_their_published_sizes(name, millions, overrides):
    with torch.device("meta"):
        network = build_network(
            ModelMetadata(**{"network": name, "classes": TWENTY_CLASSES} | overrides)
        )
    assert sum(p.numel() for p in network.parameters()) == pytest.approx(millions * 1e6, rel=0.015)


def test_lean_needs_half_the_operations_of_compact():
    operation_counts = []
    for name in ("lean", "compact"):
        with torch.device("meta"), FlopCounterMode(display=False) as counter:
            build_network(ModelMetadata(network=name))(torch.zeros(1, 6, 64, 512))
        operation_counts.append(counter.get_total_flops())
    assert 0 < operation_counts[0] < 0.5 * operation_counts[1]


def run_training_step(metadata, sequence):
    """Return the network after one backward pass, with non-trivial batch norm statistics."""
    torch.manual_seed(0)
    recipe = {"sources": [{"folders": ["08"]}], "batch_size": 2, "crop_width": 32, "steps": 1}
    window = 2 if metadata.memory else 1
    config = TrainingConfig(model=metadata, window=window, optimiser="adamw", **recipe)
    module = build_module(config, sequence.parent, None)
    module.compute_loss([*map(torch.from_numpy, module.batches[0])]).backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in module.network.parameters())
    return module.network.eval()


# The two networks of 53 layers only repeat the blocks of those of 21.
@pytest.mark.parametrize(
    "name", [n for n in NETWORKS if n not in (REFINER_NETWORK, "compact") and "53" not in n]
)
def test_a_network_trains_and_labels_a_drive_in_each_of_its_engines(
    name, sequence, simulated, tmp_path, monkeypatch
):
    monkeypatch.setattr("lidarseg_ros.networks.vit._DEPTH", 2)
    monkeypatch.setattr("lidarseg_ros.networks.darknet._WIDTHS", (32, 32, 32, 64, 64, 64))
    metadata = build_small_metadata(name)
    network = run_training_step(metadata, sequence)
    save_weights(network, metadata, tmp_path / "model.safetensors")
    segmenter, scans = Segmenter(tmp_path / "model.safetensors"), simulated[:2]
    segmenter.warm_up()
    results = [segmenter(scan.points[::10], scan.pose) for scan in scans]
    assert all(
        r.label.all() and 0 < r.probability.min() <= r.probability.max() <= 1 for r in results
    )
    for degenerate in (np.zeros((0, 4)), np.full((3, 4), np.nan), np.full((1, 4), 5.0)):
        assert (
            segmenter(degenerate).label.astype(bool).tolist()
            == np.isfinite(degenerate[:, 0]).tolist()
        )
    if not network.exportable:
        with pytest.raises(LidarsegError, match="safetensors file as the model"):
            export_onnx(network, metadata, tmp_path / "model.onnx")
        return
    export_onnx(network, metadata, tmp_path / "model.onnx")
    exported = Segmenter(tmp_path / "model.onnx", device="cpu")
    for scan, result in zip(scans, results, strict=True):
        onnx_result = exported(scan.points[::10], scan.pose)
        assert np.mean(onnx_result.label == result.label) > 0.999
        assert np.abs(onnx_result.probability - result.probability).mean() < 1e-4


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("meteornet", {"grouping": "chained-flow", "scans": 3}),
        ("meteornet", {"fusion": "late"}),
        ("spsequencenet", {"global_attention": False}),
        ("spsequencenet", {"local_interpolation": False}),
    ],
)
def test_temporal_networks_depend_on_previous_scans(name, options, sequence, simulated, tmp_path):
    metadata = build_small_metadata(name, options=options, classes="semantickitti-moving")
    save_weights(run_training_step(metadata, sequence), metadata, tmp_path / "m.safetensors")
    engine = TorchEngine(tmp_path / "m.safetensors", "cpu", 1)
    count, scans = 300, engine.reads.scans
    sites = np.zeros((scans, count, 9), np.float32)
    sites[..., :5] = np.random.default_rng(0).uniform(0, 6, (count, 5))
    sites[..., 7] = np.arange(scans)[:, None]
    static_logits = engine.predict_point_logits(
        np.zeros((6, 16, 64), np.float32), sites.reshape(-1, 9)
    )
    sites[1:, :, 1] += 0.7
    moved_logits = engine.predict_point_logits(
        np.zeros((6, 16, 64), np.float32), sites.reshape(-1, 9)
    )
    assert static_logits.shape == (count, 25) and np.abs(static_logits - moved_logits).max() > 0


def test_the_conv_lstm_trains_on_squeezesegv3(sequence):
    memory = {"unit": "convlstm", "sites": ["skip1", "skip2", "skip3", "bottleneck"]}
    assert (
        len(
            run_training_step(
                build_small_metadata("squeezesegv3-21", memory=memory), sequence
            ).units
        )
        == 4
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"network": "salsanet"}, "nearest is 'salsanext'"),
        ({"network": "cenet", "options": {"activaton": "SiLU"}}, "nearest is 'activation'"),
        ({"network": "sfcnet", "options": {"width": 10**9}}, "width"),
        ({"network": "darknet21", "projection": {"width": 48}}, "multiple of 32"),
        ({"network": "randlanet", "memory": {}}, "not an encoder"),
    ],
)
def test_invalid_network_config_names_the_cause(fields, cause):
    with pytest.raises(LidarsegError, match=cause):
        build_network(ModelMetadata(**fields))


def create_timm_weights():
    """Random tensors with the names and shapes of timm's vit_small_patch16_224."""
    block_layers = {
        "norm1": (384,),
        "attn.qkv": (1152, 384),
        "attn.proj": (384, 384),
        "norm2": (384,),
        "mlp.fc1": (1536, 384),
        "mlp.fc2": (384, 1536),
    }
    layers = {"patch_embed.proj": (384, 3, 16, 16), "norm": (384,), "head": (1000, 384)}
    layers |= {f"blocks.{n}.{k}": shape for n in range(12) for k, shape in block_layers.items()}
    shapes = {"cls_token": (1, 1, 384), "pos_embed": (1, 197, 384)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    torch.manual_seed(0)
    return {name: torch.rand(shape) for name, shape in shapes.items()}


def test_rangevit_loads_timm_weights_and_can_freeze_its_attention(tmp_path):
    from safetensors.torch import save_file

    from lidarseg_ros.training.transfer import load_pretrained_weights

    weights = create_timm_weights()
    # Two channels of the position embedding hold each patch's row and column.
    weights["pos_embed"][0, 1:, :2] = torch.cartesian_prod(*[torch.arange(14.0)] * 2)
    save_file(weights, tmp_path / "vit.safetensors")
    network = build_network(build_small_metadata("rangevit", options={"frozen_attention": True}))
    load_pretrained_weights(str(tmp_path / "vit.safetensors"), network)

    state = network.vit.state_dict()
    positions = state.pop("pos_embed")[0]
    unused = ("patch_embed.", "head.", "pos_embed")
    expected = {name: tensor for name, tensor in weights.items() if not name.startswith(unused)}
    torch.testing.assert_close(dict(state), expected, rtol=0, atol=0)
    assert torch.equal(positions[0], weights["pos_embed"][0, 0])
    token_centres = [(torch.arange(count) + 0.5) * 14 / count - 0.5 for count in (8, 4)]
    torch.testing.assert_close(positions[1:, :2], torch.cartesian_prod(*token_centres))
    block = network.vit.blocks[3]
    assert block.mlp.fc1.weight.requires_grad and not block.attn.qkv.weight.requires_grad


def test_models_lists_every_network(lidarseg):
    assert {line.split()[0] for line in lidarseg("models").splitlines()} >= set(NETWORKS)


RELEASED_SHAPE_CHECKSUMS = {
    "compact": 0xEC0F0D94,
    "squeezeseg": 0xFC31B9C9,
    "squeezesegv2": 0x7172E1B7,
    "squeezesegv3-21": 0x6B011441,
    "squeezesegv3-53": 0x27DDA846,
    "darknet21": 0x23957A3A,
    "darknet53": 0xE68C37B8,
    "dblidarnet": 0x7A169BC8,
    "salsanext": 0x985D59B1,
    "cenet": 0xCB59455A,
    "rangevit": 0xBB9C25BF,
    "sfcnet": 0x10C1AE0F,
    "randlanet": 0xC4F8747A,
    "spsequencenet": 0x50408E38,
    "meteornet": 0xD2730DA0,
    "segment-fusion": 0xB16F9E52,
}


@pytest.mark.parametrize("name", RELEASED_SHAPE_CHECKSUMS)
def test_state_dict_keys_and_shapes_match_the_release(name):
    """Users hold files with these names and shapes. A network that changes gets a new name."""
    with torch.device("meta"):
        weights = build_network(ModelMetadata(network=name)).state_dict()
    shapes = sorted((key, *tensor.shape) for key, tensor in weights.items())
    assert zlib.crc32(str(shapes).encode()) == RELEASED_SHAPE_CHECKSUMS[name]
