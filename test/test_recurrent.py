import numpy as np
import pytest

from lidarseg_ros import LidarsegError, Segmenter
from lidarseg_ros.inference.onnx_engine import OnnxEngine
from lidarseg_ros.model.metadata import ModelMetadata
from lidarseg_ros.training.config import TrainingConfig
from lidarseg_ros.training.sources import ScanPool

torch = pytest.importorskip("torch")

from lidarseg_ros.networks import build_network  # noqa: E402
from lidarseg_ros.networks.recurrent_units import CoupledLstm, Stack  # noqa: E402
from lidarseg_ros.networks.serialisation import export_onnx, save_weights  # noqa: E402
from lidarseg_ros.training.range_dataset import RangeCropDataset  # noqa: E402
from lidarseg_ros.training.sequence_dataset import SequenceDataset  # noqa: E402

UNIT_CONFIGS = [
    ("compact", {"unit": "coupled"}),
    ("compact", {"unit": "stack", "sites": ["input"]}),
    ("squeezesegv2", {"unit": "convlstm", "sites": ["skip1", "bottleneck", "decoder"]}),
    ("squeezesegv2", {"unit": "lstm", "sites": ["bottleneck"], "aligned": False}),
]


def build_random_network(name, memory):
    torch.manual_seed(0)
    metadata = ModelMetadata(network=name, memory=memory, projection={"height": 16, "width": 64})
    network = build_network(metadata).eval().requires_grad_(False)
    for parameter in network.units.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    for variances in (v for key, v in network.units.named_buffers() if "running_var" in key):
        variances.fill_(1)
    return network, metadata


def create_inputs(scans, matched, columns=0):
    images, motion = torch.rand(scans, 6, 16, 64), torch.zeros(scans, 3, 16, 64)
    images[:, 5], motion[:, 0], motion[:, 2] = 1, columns, matched
    return images, motion


@pytest.mark.parametrize("kind", UNIT_CONFIGS)
def test_without_matches_the_units_change_nothing(kind):
    network, _ = build_random_network(*kind)
    image, motion = create_inputs(1, matched=0)
    states = [torch.randn_like(state) for state in network.build_zero_states(1, 16, 64)]
    torch.testing.assert_close(network(image, motion, *states)[0], network.network(image))


@pytest.mark.parametrize("memory", [memory for _, memory in UNIT_CONFIGS[1:3]])
def test_onnx_without_units_equals_the_base_network(tmp_path, memory):
    network, metadata = build_random_network("compact", memory)
    export_onnx(network, metadata, tmp_path / "m.onnx")
    image = create_inputs(1, matched=0)[0]
    logits = OnnxEngine(tmp_path / "m.onnx", 1).predict_pixel_logits(image[0].numpy())
    np.testing.assert_allclose(logits, network.network(image)[0], atol=1e-4)


@pytest.mark.parametrize("kind", UNIT_CONFIGS)
def test_batched_window_equals_sequential_inference(kind):
    network, _ = build_random_network(*kind)
    images, motion = create_inputs(6, matched=1, columns=9)
    window_logits = network(images, motion, *network.build_zero_states(2, 16, 64))[0]
    states = network.build_zero_states(1, 16, 64)
    for index in (1, 3, 5):
        logits, *states = network(images[index, None], motion[index, None], *states)
    torch.testing.assert_close(logits[0], window_logits[5], atol=1e-4, rtol=1e-4)
    assert not torch.allclose(logits, network.network(images[5:]), atol=1e-8, rtol=0)


def test_state_warp_wraps_around_the_image():
    network, _ = build_random_network("compact", {"sites": ["skip2", "bottleneck"]})
    states = [torch.randn_like(state) for state in network.build_zero_states(1, 16, 64)]
    image, motion = create_inputs(1, matched=1, columns=16)
    moved = network(image, motion, *states)[0]
    motion[:, 0] = 0
    rolled = [state.roll(-state.shape[-1] // 4, -1) for state in states]
    torch.testing.assert_close(moved, network(image, motion, *rolled)[0])


def test_coupled_state_is_bounded_by_its_inputs():
    torch.manual_seed(0)
    unit, state = CoupledLstm(8, 4).requires_grad_(False), torch.zeros(1, 8, 4, 4)
    for parameter in unit.parameters():
        parameter.normal_(0, 3)
    for _ in range(1000):
        output, state = unit(torch.rand(1, 8, 4, 4), state, torch.rand(1, 1, 4, 4))
        assert max((output - 0.5).abs().max(), (state - 0.5).abs().max()) < 0.5001


def test_stack_ignores_slots_that_training_never_filled():
    torch.manual_seed(0)
    unit, confidence = Stack(6, 8), torch.ones(2, 1, 4, 16)
    optimiser = torch.optim.Adam(unit.parameters(), 0.01)
    scan = 30 * torch.rand(2, 6, 4, 16)

    def run_window(scan_count):
        state, residuals = torch.zeros(2, 24, 4, 16), []
        for _ in range(scan_count):
            output, state = unit(scan, state, confidence)
            residuals.append(output - scan)
        return torch.stack(residuals)

    for _ in range(50):
        optimiser.zero_grad()
        (run_window(4) - 1).square().mean().backward()
        optimiser.step()
    in_training = run_window(4)
    unit.eval()
    residuals = run_window(6)
    assert (residuals[3] - 1).abs().mean() < 0.3
    torch.testing.assert_close(residuals[:4], in_training)
    torch.testing.assert_close(residuals[5], residuals[3])


def test_stack_loads_the_batch_norm_of_release_0_2_0():
    torch.manual_seed(0)
    batch_norm, stacked = torch.nn.BatchNorm2d(30), 30 * torch.rand(2, 30, 4, 16)
    for parameter in batch_norm.parameters():
        torch.nn.init.normal_(parameter)
    with_empty_slot = stacked * (torch.arange(30) < 24)[:, None, None]
    for _ in range(320):
        batch_norm(with_empty_slot)
    norm = Stack(6, 8).mix[0]
    norm.load_state_dict(batch_norm.state_dict())
    expected = batch_norm.eval()(with_empty_slot)
    torch.testing.assert_close(norm.eval()(stacked), expected)


def test_onnx_carries_the_state_as_torch_does(tmp_path, simulated):
    network, metadata = build_random_network("compact", {"unit": "convlstm", "sites": ["skip2"]})
    export_onnx(network, metadata, tmp_path / "m.onnx")
    save_weights(network, metadata, tmp_path / "m.safetensors")
    engines = [Segmenter(path, "convlstm", "cpu") for path in tmp_path.iterdir()]
    for scan in simulated:
        first, second = (each(scan.points, scan.pose).probability for each in engines)
        np.testing.assert_allclose(first, second, atol=1e-5)


def test_convlstm_requires_a_temporal_network(tmp_path):
    save_weights(build_network(ModelMetadata()), ModelMetadata(), tmp_path / "m.safetensors")
    with pytest.raises(LidarsegError, match="no recurrent units"):
        Segmenter(tmp_path / "m.safetensors", "convlstm")


@pytest.mark.parametrize(("kind", "window"), [(RangeCropDataset, 1), (SequenceDataset, 4)])
def test_training_crops_cover_all_four_quadrants(sequence, kind, window):
    config = TrainingConfig(window=window, sources=[{"folders": ["08"]}], crop_width=32)
    batches = kind(ScanPool(config, sequence.parent), config)
    images = np.concatenate([batches[step][0] for step in range(2 * window)])
    sides = np.sign(images[:, 1:3].mean(axis=(2, 3)))
    assert len(np.unique(sides, axis=0)) == 4


def test_an_unknown_site_is_named():
    with pytest.raises(LidarsegError, match=r"'skip9'.*bottleneck"):
        build_network(ModelMetadata(memory={"sites": ["skip9"]}))


@pytest.mark.parametrize("source", ["posed", "unposed", "simulated"])
def test_motion_input_links_pixels_of_the_same_class(sequence, source):
    if source == "unposed":
        (sequence / "poses.txt").unlink()
    data = (
        {"simulation": {"scans": 4}}
        if source == "simulated"
        else {"sources": [{"folders": ["08"]}]}
    )
    config = TrainingConfig(window=4, **data)
    _, truth, motion = SequenceDataset(ScanPool(config, sequence.parent), config)[0]
    assert not motion[:2].any()
    sample, row, column = np.nonzero(motion[:, 2])
    column_offset, row_offset = motion[sample, :2, row, column].astype(int).T
    assert len(sample) > 0.4 * (truth[2:] >= 0).sum()
    assert (
        np.mean(
            truth[sample, row, column]
            == truth[sample - 2, row + row_offset, column + column_offset]
        )
        > 0.93
    )
