"""Removes the recurrent units from an ONNX model, for the modes that do not use them."""

import onnx
from onnx.utils import Extractor


def remove_recurrent_units(serialised: bytes) -> bytes:
    """Return a model of the image alone, with the logits that `serialised` has for zero motion.

    Each unit adds a residual to a feature map, and without motion that residual is zero.
    """
    model = onnx.load_from_string(serialised)
    graph = model.graph
    image, *temporal_inputs = (tensor.name for tensor in graph.input)
    features, temporal = {image}, set(temporal_inputs)  # tensors, by the inputs that they depend on
    for node in graph.node:
        feature_inputs = [name for name in node.input if name in features]
        is_temporal = not temporal.isdisjoint(node.input)
        if is_temporal and feature_inputs and node.op_type == "Add":
            node.CopyFrom(onnx.helper.make_node("Identity", feature_inputs, node.output, node.name))
            is_temporal = False
        if is_temporal or feature_inputs:
            (temporal if is_temporal else features).update(node.output)
    return Extractor(model).extract_model([image], [graph.output[0].name]).SerializeToString()
