"""ONNX models whose convolutions take fewer bits: 8 for CPUs, 16 for GPUs.

All else stays float32: half precision would lose a kerb's step at 30 m.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx.helper import make_node
from onnx.numpy_helper import from_array, to_array
from onnxruntime import quantization

from lidarseg_ros.io.atomic import write_atomically

_WEIGHT_LEVELS = 64  # of a weight, either side of 0: without VNNI, 127 would saturate the sums
CalibrationInputs = Iterator[dict[str, np.ndarray]]


class _InputReader(quantization.CalibrationDataReader):
    def __init__(self, inputs: CalibrationInputs) -> None:
        self._inputs = inputs

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._inputs, None)


def _find_convolution_nodes(graph: onnx.GraphProto) -> list[str]:
    """Include the Add nodes between convolutions, or each would cost two type conversions."""
    consumers = defaultdict(set)
    for node in graph.node:
        for name in node.input:
            consumers[name].add(node.op_type)
    return [
        node.name
        for node in graph.node
        if node.op_type in ("Conv", "Relu")
        or (node.op_type == "Add" and consumers[node.output[0]] in ({"Conv"}, {"Relu"}))
    ]


def convert_to_half_precision(serialised: bytes) -> bytes:
    """Run the convolutions, and the nodes between them, in float16; cast only at their borders."""
    model = onnx.load_from_string(serialised)
    graph = model.graph
    half_nodes = {*_find_convolution_nodes(graph), *(n.name for n in graph.node if _is_nearest(n))}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    float_reads = {tensor.name for tensor in graph.output}
    float_reads.update(name for n in graph.node if n.name not in half_nodes for name in n.input)
    nodes: list[onnx.NodeProto] = []
    converted: set[str] = set()  # the tensors that have a float16 version
    for node in graph.node:
        if node.name not in half_nodes:
            nodes.append(node)
            continue
        for index, name in enumerate(node.input[:1] if _is_nearest(node) else node.input):
            node.input[index] = half_name = f"{name}_half"
            if name in constants.keys() - converted:
                graph.initializer.append(
                    from_array(to_array(constants[name]).astype("f2"), half_name)
                )
            elif name not in converted:
                nodes.append(make_node("Cast", [name], [half_name], to=onnx.TensorProto.FLOAT16))
            converted.add(name)
        converted.add(output := node.output[0])
        node.output[0] = f"{output}_half"
        nodes.append(node)
        if output in float_reads:
            nodes.append(make_node("Cast", node.output, [output], to=onnx.TensorProto.FLOAT))
    _replace_nodes(graph, nodes)
    return model.SerializeToString()


def _is_nearest(node: onnx.NodeProto) -> bool:
    """Return whether `node` is a Resize that only copies values."""
    return any(a.name == "mode" and a.s == b"nearest" for a in node.attribute)


def _replace_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    """Make `nodes` the graph's, and remove the initializers that they do not read."""
    graph.ClearField("node")
    graph.node.extend(nodes)
    used = {name for node in nodes for name in node.input}
    for unused in [tensor for tensor in graph.initializer if tensor.name not in used]:
        graph.initializer.remove(unused)


def quantise_model(source: Path, inputs: CalibrationInputs, path: Path) -> None:
    """Write `source` as an int8 model to `path`, with activation ranges measured on `inputs`."""
    model = onnx.load(source)
    quantised_nodes = _replace_resize_nodes(model.graph) + _find_convolution_nodes(model.graph)
    kernels = {node.input[1] for node in model.graph.node if node.op_type == "Conv"}
    for tensor in (tensor for tensor in model.graph.initializer if tensor.name in kernels):
        tensor.CopyFrom(from_array(round_kernel_weights(to_array(tensor)), tensor.name))
    logging.disable(logging.WARNING)  # the quantiser's advice does not apply
    try:
        with write_atomically(path) as temporary_path:
            quantization.quantize_static(
                model,
                temporary_path,
                _InputReader(inputs),
                per_channel=True,
                reduce_range=True,  # to `_WEIGHT_LEVELS`
                activation_type=quantization.QuantType.QUInt8,
                nodes_to_quantize=quantised_nodes,
                extra_options={"CalibMovingAverage": True},
            )
    finally:
        logging.disable(logging.NOTSET)


def round_kernel_weights(weights: np.ndarray) -> np.ndarray:
    """Round to `_WEIGHT_LEVELS` per output so that a kernel's errors cancel (Guo et al., 2022).

    Neighbouring pixels are correlated, so errors that do not cancel bias a whole channel.
    """
    taps = weights[0, 0].size
    kernels = weights.reshape(len(weights), -1, taps if taps > 1 else weights.shape[1])
    step = np.maximum(np.abs(kernels).max(axis=(1, 2), keepdims=True), 1e-12) / _WEIGHT_LEVELS
    rounded = np.round(kernels / step)
    error = kernels / step - rounded
    residual = np.round(error.sum(axis=2, keepdims=True))
    rank = (-error * np.sign(residual)).argsort(axis=2).argsort(axis=2)
    return ((rounded + np.sign(residual) * (rank < np.abs(residual))) * step).reshape(weights.shape)


def _replace_resize_nodes(graph: onnx.GraphProto) -> list[str]:
    """Replace Resize, which copies int8 values one by one, by Gather. Returns the new nodes."""
    sizes = {v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in graph.value_info}
    nodes, added = [], []
    for node in graph.node:
        input_shape, output_shape = (
            sizes.get(tensors[0], []) for tensors in (node.input or [""], node.output)
        )
        is_doubled = input_shape and output_shape[2:] == [2 * size for size in input_shape[2:]]
        if not (_is_nearest(node) and is_doubled):
            nodes.append(node)
            continue
        names = [f"{node.name}_{part}" for part in ("last", "wide", "tall", "columns", "rows")]
        for name, size in zip(names[3:], output_shape[:1:-1], strict=True):
            graph.initializer.append(from_array(np.arange(size) // 2, name))
        steps = [
            make_node("Transpose", node.input[:1], names[:1], names[0], perm=[0, 2, 3, 1]),
            make_node("Gather", [names[0], names[3]], [names[1]], names[1], axis=2),
            make_node("Gather", [names[1], names[4]], [names[2]], names[2], axis=1),
            make_node("Transpose", [names[2]], node.output, node.name, perm=[0, 3, 1, 2]),
        ]
        nodes += steps
        added += [step.name for step in steps]
    _replace_nodes(graph, nodes)
    return added
