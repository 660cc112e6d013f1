"""Model files: `.safetensors` for training and `.onnx` for inference. Both hold the metadata."""

import logging
import warnings
from pathlib import Path

import onnx
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from lidarseg_ros.errors import LidarsegError, wrap_errors
from lidarseg_ros.io.atomic import write_atomically
from lidarseg_ros.model.metadata import REFINER_NETWORK, ModelMetadata
from lidarseg_ros.model.point_input import NEIGHBOUR_COUNT, POINT_COLUMN_COUNT
from lidarseg_ros.networks import build_network, build_zero_inputs, get_base_network
from lidarseg_ros.preprocessing.oversegmentation import ADJACENT_COUNT, SEGMENT_FEATURE_COUNT


def save_weights(network: nn.Module, metadata: ModelMetadata, path: Path) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(tensors, metadata.to_metadata()))


def load_weights(path: Path) -> tuple[nn.Module, ModelMetadata]:
    with wrap_errors(path, SafetensorError, RuntimeError), safe_open(path, "pt") as file:
        metadata = ModelMetadata.from_metadata(file.metadata() or {}, path)
        network = build_network(metadata)
        network.load_state_dict({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    return network.eval(), metadata


def save_model(network: nn.Module, metadata: ModelMetadata, path: Path) -> None:
    (save_weights if path.suffix == ".safetensors" else export_onnx)(network, metadata, path)


def export_onnx(network: nn.Module, metadata: ModelMetadata, path: Path) -> None:
    if path.suffix != ".onnx":
        raise LidarsegError(f"{path}: a model file's name ends in .onnx")
    if not get_base_network(network).exportable:
        raise LidarsegError(
            f"{metadata.network} has no ONNX export: give its .safetensors file as the model"
        )
    inputs, outputs, variable_inputs = _build_onnx_signature(network.cpu().eval(), metadata)
    rows = {0: torch.export.Dim("rows")}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's internal deprecations
        program = torch.onnx.export(
            network,
            tuple(inputs.values()),
            input_names=[*inputs],
            output_names=outputs,
            dynamic_shapes=[rows if name in variable_inputs else None for name in inputs]
            if variable_inputs
            else None,
            opset_version=18,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    graph = model.graph
    # The exporter records local source paths in `metadata_props`.
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        part.ClearField("metadata_props")
    model.ir_version = 8  # the newest that ONNX Runtime builds for older Jetsons load
    onnx.helper.set_model_props(model, metadata.to_metadata())
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())


def _build_onnx_signature(
    network: nn.Module, metadata: ModelMetadata
) -> tuple[dict[str, Tensor], list[str], list[str]]:
    """Return example inputs, the output names, and the names of the variable-length inputs."""
    image, *temporal_inputs = build_zero_inputs(network, metadata)
    if metadata.network == REFINER_NETWORK:
        variable_inputs = {"features": torch.zeros(99, SEGMENT_FEATURE_COUNT)}
        variable_inputs["adjacent"] = torch.zeros(99, ADJACENT_COUNT, dtype=torch.long)
        return variable_inputs, ["embeddings"], [*variable_inputs]
    if get_base_network(network).reads:
        variable_inputs = {"sites": torch.zeros(99, POINT_COLUMN_COUNT)}
        variable_inputs["neighbours"] = torch.zeros(99, NEIGHBOUR_COUNT, dtype=torch.long)
        return {"image": image, **variable_inputs}, ["logits"], [*variable_inputs]
    states = [f"state{index}" for index in range(len(temporal_inputs[1:]))]
    inputs = dict(zip(["image", "motion", *states], [image, *temporal_inputs], strict=False))
    return inputs, ["logits", *(f"next_{name}" for name in states)], []
