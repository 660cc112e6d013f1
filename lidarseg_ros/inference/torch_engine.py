"""Runs `.safetensors` weights with torch."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.networks import build_zero_inputs, get_base_network
from lidarseg_ros.networks.serialisation import load_weights

logger = logging.getLogger(__name__)
Step = Callable[[], torch.Tensor]


def select_torch_device(requested: str) -> str:
    if requested == "cpu":
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    cause = (
        "torch finds no GPU" if torch.version.cuda else "this build of torch is for the CPU only"
    )
    if requested == "cuda":
        raise LidarsegError(f"CUDA cannot be used: {cause}")
    logger.info("Running on the CPU. CUDA cannot be used: %s", cause)
    return "cpu"


class TorchEngine:
    """An `Engine` whose inputs and state are fixed buffers, so that CUDA can replay one graph."""

    def __init__(self, path: Path, device: str, thread_count: int, half: bool = False) -> None:
        self._network, self.metadata = load_weights(path)
        self.metadata.check_is_segmentation_model(path)
        self.device, self.reads = device, get_base_network(self._network).reads
        self._network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        torch.set_num_threads(thread_count)
        self._autocast = partial(torch.autocast, device, torch.float16, half, cache_enabled=False)
        self._inputs = build_zero_inputs(self._network, self.metadata)
        self._base_step: Step = self._run_base_network
        self._recurrent_step: Step = self._run_recurrent_network
        if device == "cuda" and not self.reads:
            self._base_step = _capture_graph(self._base_step)
        if device == "cuda" and self.metadata.memory:
            self._recurrent_step = _capture_graph(self._recurrent_step)

    def predict_pixel_logits(self, image: np.ndarray) -> np.ndarray:
        self._inputs[0].copy_(torch.from_numpy(image))
        return self._base_step().cpu().numpy()

    def predict_recurrent_logits(self, image: np.ndarray, motion: np.ndarray | None) -> np.ndarray:
        self._inputs[0].copy_(torch.from_numpy(image))
        if motion is None:
            for buffer in self._inputs[1:]:
                buffer.zero_()
        else:
            self._inputs[1].copy_(torch.from_numpy(motion))
        return self._recurrent_step().cpu().numpy()

    def predict_point_logits(self, image: np.ndarray, rows: np.ndarray) -> np.ndarray:
        inputs = (torch.from_numpy(array).to(self.device) for array in (image[None], rows))
        with torch.inference_mode(), self._autocast():
            return self._network(*inputs).float().cpu().numpy()

    def _run_base_network(self) -> torch.Tensor:
        with torch.no_grad(), self._autocast():
            return get_base_network(self._network)(self._inputs[0])[0].float().contiguous()

    def _run_recurrent_network(self) -> torch.Tensor:
        with torch.no_grad(), self._autocast():
            logits, *states = self._network(*self._inputs)
            for buffer, state in zip(self._inputs[2:], states, strict=True):
                buffer.copy_(state)
            return logits[0].float().contiguous()


def _capture_graph(step: Step) -> Step:
    side_stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):  # cuDNN chooses its kernels outside the capture
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side_stream)
    with torch.cuda.graph(graph):
        logits = step()

    def replay_graph() -> torch.Tensor:
        graph.replay()
        return logits

    return replay_graph
