"""Runs `.onnx` models with ONNX Runtime."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime import OrtValue

from lidarseg_ros.errors import wrap_errors
from lidarseg_ros.inference.pruning import remove_recurrent_units
from lidarseg_ros.model.metadata import INPUT_CHANNELS, MOTION_CHANNELS, ModelMetadata
from lidarseg_ros.model.point_input import (
    NEIGHBOUR_COUNT,
    POINT_COLUMN_COUNT,
    PointInputSpec,
    find_point_neighbours,
)

CPU = "CPUExecutionProvider"
Provider = str | tuple[str, dict[str, str]]


def open_session(
    path: Path,
    providers: Sequence[Provider],
    thread_count: int,
    convert: Callable[[bytes], bytes] = bytes,
) -> onnxruntime.InferenceSession:
    """Load the model at `path`, after `convert` has rewritten its bytes."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 4  # failures reach the user as exceptions
    # Spin between layers, but not between scans: the rest of the pipeline needs the core.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # For a model passed as bytes, external data would be read from the working directory.
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(path.absolute().parent)
    )
    model = convert(path.read_bytes())
    return onnxruntime.InferenceSession(model, options, providers, enable_fallback=False)


class OnnxEngine:
    """An `Engine` whose recurrent state stays on its device, in two alternating sets of buffers."""

    def __init__(
        self,
        path: Path,
        thread_count: int,
        providers: Sequence[Provider] = (CPU,),
        convert: Callable[[bytes], bytes] = bytes,
    ) -> None:
        # A GPU session is opened after a CPU session has accepted the file, so its failure is
        # the provider's. ONNX Runtime's exceptions share no base class of their own.
        on_cpu = [*providers] == [CPU]
        context = f"{path}: not a usable ONNX model" if on_cpu else "CUDA cannot be used"
        with wrap_errors(context, Exception):
            self._session = session = open_session(path, providers, thread_count, convert)
        self.provider = session.get_providers()[0]  # it falls back to the CPU silently
        self.device = "cpu" if self.provider == CPU else "cuda"
        self.metadata = ModelMetadata.from_metadata(
            session.get_modelmeta().custom_metadata_map, path
        )
        self.metadata.check_is_segmentation_model(path)
        self.inputs, self._outputs = (
            {tensor.name: tensor.shape for tensor in tensors}
            for tensors in (session.get_inputs(), session.get_outputs())
        )
        self.reads = PointInputSpec() if "sites" in self.inputs else None
        shapes = [*self.inputs.values()], [*self._outputs.values()]
        with wrap_errors(path, TypeError, IndexError):
            _check_shapes(self.metadata, *shapes, self.reads)
        self._base_session = session
        if self.metadata.memory:
            with wrap_errors(context, Exception):
                self._base_session = open_session(
                    path, providers, thread_count, lambda b: convert(remove_recurrent_units(b))
                )
        zero_inputs = [
            np.zeros(shape, np.float32) for shape in shapes[0][1:] if self.metadata.memory
        ]
        self._zero_motion, self._binding = zero_inputs[:1], session.io_binding()
        self._zero_states, self._states, self._next_states = (
            [OrtValue.ortvalue_from_numpy(zeros.copy(), self.device) for zeros in zero_inputs[1:]]
            for _ in range(3)
        )

    def predict_pixel_logits(self, image: np.ndarray) -> np.ndarray:
        return self._base_session.run(None, {next(iter(self.inputs)): image[None]})[0][0]

    def predict_recurrent_logits(self, image: np.ndarray, motion: np.ndarray | None) -> np.ndarray:
        (name, shape), *state_outputs = self._outputs.items()
        binding, logits = self._binding, np.empty(shape, np.float32)
        values = self._collect_inputs(image, motion)
        for tensor, value in zip(self.inputs, values, strict=True):
            binding.bind_ortvalue_input(tensor, value)
        binding.bind_output(name, "cpu", 0, np.float32, shape, logits.ctypes.data)
        for (tensor, _), value in zip(state_outputs, self._next_states, strict=True):
            binding.bind_ortvalue_output(tensor, value)
        self._session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        self._states, self._next_states = self._next_states, self._states
        return logits[0]

    def predict_point_logits(self, image: np.ndarray, rows: np.ndarray) -> np.ndarray:
        arrays = image[None], rows, find_point_neighbours(rows)
        return self._session.run(None, dict(zip(self.inputs, arrays, strict=True)))[0]

    def copy_inputs(self, image: np.ndarray, motion: np.ndarray | None) -> dict[str, np.ndarray]:
        """Return copies of the graph's inputs for `predict_recurrent_logits`."""
        values = self._collect_inputs(image, motion)
        return {
            tensor: value.numpy().copy() for tensor, value in zip(self.inputs, values, strict=True)
        }

    def _collect_inputs(self, image: np.ndarray, motion: np.ndarray | None) -> list[OrtValue]:
        arrays = [image[None], *(self._zero_motion if motion is None else [motion[None]])]
        states = self._zero_states if motion is None else self._states
        return [*(OrtValue.ortvalue_from_numpy(np.ascontiguousarray(a)) for a in arrays), *states]


def _check_shapes(
    metadata: ModelMetadata,
    inputs: list[list],
    outputs: list[list],
    reads: PointInputSpec | None,
) -> None:
    size, classes = (
        [metadata.projection.height, metadata.projection.width],
        metadata.classes,
    )
    image = [1, len(INPUT_CHANNELS), *size]
    if reads:
        count = inputs[-1][0]
        expected = [
            image,
            [count, POINT_COLUMN_COUNT],
            [count, NEIGHBOUR_COUNT],
            [count, len(classes)],
        ]
    else:
        recurrent_shapes = (
            [[1, len(MOTION_CHANNELS), *size], *outputs[1:]] if metadata.memory else []
        )
        expected = [image, *recurrent_shapes, [1, len(classes), *size]]
    if [*inputs, outputs[0]] != expected:
        raise ValueError(
            f"ONNX shapes {[*inputs, outputs[0]]} differ from the metadata's {expected}"
        )
