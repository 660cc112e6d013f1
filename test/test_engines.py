import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from lidarseg_ros import LidarsegError, Segmenter
from lidarseg_ros.inference import gpu
from lidarseg_ros.inference.gpu import select_validated_engine
from lidarseg_ros.inference.onnx_engine import OnnxEngine
from lidarseg_ros.resources import get_resource_path

has_gpu = shutil.which("nvidia-smi") is not None
ENGINES = ["onnx", "torch"]


def create_segmenter(engine, **settings):
    if engine == "torch":
        pytest.importorskip("torch")
    return Segmenter(engine=engine, **settings)


def assert_labels_agree(first, second, scans, share):
    for scan in scans:
        one, other = (segmenter(scan.points, scan.pose) for segmenter in (first, second))
        assert np.mean(one.label == other.label) >= share
        assert np.abs(one.probability - other.probability).mean() < 1 - share


def test_the_shipped_weights_and_model_are_the_same_network(segmenter, simulated):
    exact = create_segmenter("onnx", device="cpu", precision="float32")
    assert_labels_agree(create_segmenter("torch", device="cpu"), exact, simulated[:3], 0.9999)
    exact.reset()
    assert_labels_agree(segmenter, exact, simulated[:3], 0.985)


def test_export_makes_an_int8_model(lidarseg, sequence, simulated, tmp_path):
    onnx = pytest.importorskip("onnx")
    model = tmp_path / "small.onnx"
    lidarseg(
        "export", get_resource_path("models/compact.safetensors"), "-o", model, "--int8", sequence
    )
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(model).graph.node}
    assert_labels_agree(
        Segmenter(model), create_segmenter("onnx", precision="float32"), simulated[:2], 0.98
    )


def test_rounding_errors_cancel_within_a_kernel():
    pytest.importorskip("onnx")
    from lidarseg_ros.inference.precision import round_kernel_weights

    weights = np.random.default_rng(0).normal(size=(4, 8, 3, 3))
    step = np.abs(weights).max(axis=(1, 2, 3), keepdims=True) / 64
    error = (round_kernel_weights(weights) - weights) / step
    np.testing.assert_allclose(error + weights / step, np.round(error + weights / step))
    assert np.abs(error).max() < 1 and np.abs(error.sum(axis=(2, 3))).max() <= 0.5


def test_the_start_up_check_takes_half_precision_and_refuses_a_wrong_engine():
    from lidarseg_ros.inference.precision import convert_to_half_precision

    path = get_resource_path("models/compact.onnx")
    exact, half = OnnxEngine(path, 1), OnnxEngine(path, 1, convert=convert_to_half_precision)

    class StatelessEngine(OnnxEngine):
        def predict_recurrent_logits(self, image, motion):
            return super().predict_pixel_logits(image)

    wrong = StatelessEngine(path, 1)
    assert select_validated_engine(exact, lambda _: half, True) is half
    assert (
        select_validated_engine(exact, lambda reduced: wrong if reduced else exact, True) is exact
    )
    with pytest.raises(LidarsegError, match="differ from the CPU's"):
        select_validated_engine(exact, lambda _: wrong, True)


def test_half_precision_graph_rounds_only_around_convolutions():
    from lidarseg_ros.inference.precision import convert_to_half_precision

    model = convert_to_half_precision(get_resource_path("models/compact.onnx").read_bytes())
    graph = onnx.shape_inference.infer_shapes(onnx.load_from_string(model), strict_mode=True).graph
    half = {
        v.name for v in graph.value_info if v.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    }
    readers = [node for node in graph.node if half & set(node.input)]
    assert {node.op_type for node in readers} == {"Conv", "Relu", "Add", "Resize", "Cast"}
    assert all(node.output[0] in half for node in graph.node if node.op_type == "Conv")
    casts = [node for node in graph.node if node.op_type == "Cast"]
    rounded = {node.output[0] for node in casts} & half
    assert not any(node.input[0] in rounded for node in casts)
    assert "image" not in {node.input[0] for node in casts}


@pytest.mark.gpu
@pytest.mark.skipif(not has_gpu, reason="no NVIDIA GPU")
@pytest.mark.parametrize("engine", [*ENGINES, "tensorrt"])
@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_cuda_agrees_with_the_cpu(engine, precision, simulated):
    if engine != "torch":
        pytest.importorskip("tensorrt" if engine == "tensorrt" else "nvidia.cudnn")
    on_gpu = create_segmenter(engine, precision=precision)
    assert on_gpu.device == "cuda"
    assert_labels_agree(
        on_gpu, create_segmenter("onnx", device="cpu", precision="float32"), simulated, 0.99
    )


@pytest.mark.skipif(has_gpu, reason="there is a GPU")
@pytest.mark.parametrize("engine", ENGINES)
def test_without_gpu_auto_selects_cpu_and_cuda_fails(engine):
    assert create_segmenter(engine).device == "cpu"
    with pytest.raises(LidarsegError, match="CUDA cannot be used: "):
        create_segmenter(engine, device="cuda")


needs_gpu_build = pytest.mark.skipif(
    not getattr(onnxruntime, "cuda_version", None), reason="ONNX Runtime is a CPU build"
)


@needs_gpu_build
@pytest.mark.parametrize(
    ("engine", "soname", "remedy"),
    [("onnx", "libcudnn.so.9", "extra `cuda`"), ("tensorrt", "libnvinfer.so.10", "TensorRT 10")],
)
def test_missing_gpu_library_is_named(monkeypatch, capsys, engine, soname, remedy):
    monkeypatch.setattr(gpu, "can_load_library", lambda name: name != soname)
    expected = f"^CUDA cannot be used: cannot load {soname}: .*{remedy}"
    with pytest.raises(LidarsegError, match=expected):
        create_segmenter(engine, device="cuda")
    assert capsys.readouterr().out == ""


@needs_gpu_build
@pytest.mark.skipif(has_gpu, reason="there is a GPU")
@pytest.mark.parametrize("engine", ["onnx", "tensorrt"])
def test_provider_load_failure_is_not_reported_as_a_model_error(monkeypatch, engine):
    """Only the library check is mocked: ONNX Runtime itself fails to load the provider."""
    monkeypatch.setattr(gpu, "can_load_library", lambda _: True)
    with pytest.raises(LidarsegError, match=r"^CUDA cannot be used: .*librar") as error:
        create_segmenter(engine, device="cuda")
    assert "ONNX model" not in str(error.value)


class PicklePayload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("suffix", [".onnx", ".safetensors"])
@pytest.mark.parametrize("kind", ["missing", "empty", "cut", "pickle"])
def test_a_bad_model_file_is_named_and_never_executed(tmp_path, suffix, kind):
    if suffix == ".safetensors":
        pytest.importorskip("torch")
    path, marker_path = tmp_path / f"bad{suffix}", tmp_path / "sprung"
    truncated = get_resource_path(f"models/compact{suffix}").read_bytes()[:100_000]
    if kind != "missing":
        path.write_bytes(
            {"empty": b"", "cut": truncated, "pickle": pickle.dumps(PicklePayload(marker_path))}[
                kind
            ]
        )
    with pytest.raises(LidarsegError, match=f"bad{suffix}") as error:
        Segmenter(path)
    assert "\n" not in str(error.value) and not marker_path.exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (None, "not a lidarseg model"),
        ({"format_version": 99}, "newer"),
        ({"projection": {"width": 1024}}, "differ from the metadata"),
    ],
)
def test_incompatible_metadata_is_rejected(tmp_path, change, cause):
    onnx = pytest.importorskip("onnx")
    model = onnx.load(get_resource_path("models/compact.onnx"))
    fields = json.loads(model.metadata_props[0].value)
    onnx.helper.set_model_props(model, {"lidarseg": json.dumps(fields | change)} if change else {})
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(LidarsegError, match=cause):
        Segmenter(tmp_path / "model.onnx")


def test_baseline_has_published_size():
    torch = pytest.importorskip("torch")
    from torch.utils.flop_counter import FlopCounterMode

    from lidarseg_ros.networks.squeezesegv2 import SqueezeSegV2

    network = SqueezeSegV2(20).eval()
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        assert network(torch.zeros(1, 6, 64, 2048)).shape == (1, 20, 64, 2048)
    assert sum(p.numel() for p in network.parameters()) == pytest.approx(0.93e6, rel=0.01)
    assert counter.get_total_flops() == pytest.approx(26.0e9, rel=0.01)


FORMAT_1 = """{"format_version": 1, "network": "compact",
"classes": [{"id": 7, "name": "low", "colour": "#000000", "also": [8]},
            {"id": 9, "name": "high", "colour": "#ffffff", "also": []}],
"projection": {"height": 64, "width": 512},
"normalisation": {"ground_z": -1.0, "intensity_levels": {"0.0": 0.0, "1.0": 1.0}}}"""


def test_a_model_of_format_1_keeps_its_meaning(tmp_path, simulated):
    """Users hold such files. Never edit this test for a new format; add another."""
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 18]>
        above_zero (float[1, 6, 64, 512] image) => (float[1, 2, 64, 512] logits)
        <float[2, 6, 1, 1] weights = {0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0}>
        { logits = Conv(image, weights) }""")
    onnx.helper.set_model_props(model, {"lidarseg": FORMAT_1})
    onnx.save(model, tmp_path / "old.onnx")
    points = simulated[0].points
    labels = Segmenter(tmp_path / "old.onnx")(points).label
    assert np.mean(labels == np.where(points[:, 2] > 1 - 1.73, 9, 7)) > 0.97


def test_calibration_input_equals_inference_input(data, segmenter):
    from lidarseg_ros.conversion.calibration import generate_calibration_inputs
    from lidarseg_ros.inputs import validate_scan
    from lidarseg_ros.io.recordings import open_recording

    path = data / "odd-inputs/viewpoint.pcd"
    (inputs,) = generate_calibration_inputs(get_resource_path("models/compact.onnx"), [path])
    scan = next(iter(open_recording(path)))
    _, processed = segmenter.process_scan(validate_scan(scan.points, viewpoint=scan.viewpoint))
    np.testing.assert_array_equal(inputs["image"][0], processed.network_input)
