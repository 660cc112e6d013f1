"""Size and cost of each network, at its paper's image size."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from lidarseg_ros.evaluation.timing import TOTAL, time_stages
from lidarseg_ros.io.scans import Scan
from lidarseg_ros.io.temporary import create_temporary_directory
from lidarseg_ros.model.metadata import REFINER_NETWORK, ModelMetadata
from lidarseg_ros.networks import NETWORKS, build_network, build_options_model, get_base_network
from lidarseg_ros.networks.serialisation import save_model
from lidarseg_ros.segmenter import Segmenter


def _build_metadata(name: str) -> ModelMetadata:
    return ModelMetadata.model_validate(
        {"network": name, "projection": {"width": NETWORKS[name].columns}}
    )


def summarise_network(name: str) -> list[str]:
    """Return the cells: name, millions of parameters, image size, input, engines, options."""
    options, metadata = build_options_model(name).model_fields, _build_metadata(name)
    with torch.device("meta"):
        network = get_base_network(build_network(metadata))
    reads = "image" if network.reads is None else "points" + ", past" * (network.reads.scans > 1)
    return [
        name,
        f"{sum(weights.numel() for weights in network.parameters()) / 1e6:.2f}",
        f"{metadata.projection.height} x {metadata.projection.width}",
        "labels" if name == REFINER_NETWORK else reads,
        "onnx" if name == REFINER_NETWORK else "onnx, " * network.exportable + "torch",
        ", ".join(options),
    ]


def measure_network(name: str, scans: Sequence[Scan]) -> list[str]:
    """Return the cells: GFLOP, and median ms from points to fused labels, with random weights."""
    if name == REFINER_NETWORK:
        return ["", ""]
    logging.getLogger("lidarseg_ros").setLevel(logging.WARNING)  # no sensor line for each row
    metadata = _build_metadata(name)
    network = get_base_network(build_network(metadata)).eval()
    with create_temporary_directory() as directory:
        save_model(network, metadata, path := directory / "model.safetensors")
        segmenter = Segmenter(path)
        # FlopCounterMode does not count the CPU's fused attention kernel.
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            segmenter(scans[0].points)
        if network.exportable:
            save_model(network, metadata, path := path.with_suffix(".onnx"))
        seconds = time_stages(Segmenter(path), scans, len(scans) - 1, None)[TOTAL]
    return [f"{counter.get_total_flops() / 1e9:.0f}", f"{1000 * np.median(seconds):.0f}"]
