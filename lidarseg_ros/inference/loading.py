"""Selection of the model file, the engine and the device from the settings."""

import logging
from functools import partial
from pathlib import Path

from lidarseg_ros.errors import LidarsegError, require_extra
from lidarseg_ros.inference.engine import Engine
from lidarseg_ros.inference.engine_validation import select_validated_engine
from lidarseg_ros.inference.geometric_engine import GeometricEngine
from lidarseg_ros.inference.gpu import load_gpu_onnx_engine
from lidarseg_ros.inference.onnx_engine import OnnxEngine
from lidarseg_ros.resources import get_resource_path
from lidarseg_ros.runtime.concurrency import count_cores
from lidarseg_ros.settings import GEOMETRIC_MODEL, SegmenterSettings

logger = logging.getLogger(__name__)
_INT8_MODEL = "models/compact-int8.onnx"
_SUFFIXES = {"onnx": ".onnx", "tensorrt": ".onnx", "torch": ".safetensors"}


def get_thread_count(settings: SegmenterSettings) -> int:
    return settings.threads or min(count_cores(), 4)


def load_engine(settings: SegmenterSettings) -> Engine:
    if settings.model == GEOMETRIC_MODEL:
        return GeometricEngine()
    suffix, thread_count = _SUFFIXES.get(settings.engine), get_thread_count(settings)
    if settings.model is None:
        path = get_resource_path(f"models/compact{suffix or '.onnx'}")
    else:
        path = Path(settings.model).expanduser()
    if not path.is_file():
        raise LidarsegError(f"{path}: no such model file")
    if suffix and path.suffix != suffix:
        raise LidarsegError(f"{path}: the {settings.engine} engine runs {suffix} files")
    uses_tensorrt, reduced_precision = settings.engine == "tensorrt", settings.precision == "auto"
    if uses_tensorrt and settings.device == "cpu":
        raise LidarsegError("engine=tensorrt runs on a GPU, not with device=cpu")
    if path.suffix == _SUFFIXES["torch"]:
        with require_extra("train", "the torch engine"):
            from lidarseg_ros.inference.torch_engine import TorchEngine, select_torch_device
        cpu_engine = TorchEngine(path, "cpu", thread_count)
        if select_torch_device(settings.device) == "cpu":
            return cpu_engine
        build_engine = partial(TorchEngine, path, "cuda", thread_count)
        return select_validated_engine(cpu_engine, build_engine, reduced_precision)
    if settings.device != "cpu":
        try:
            return load_gpu_onnx_engine(path, thread_count, uses_tensorrt, reduced_precision)
        except LidarsegError as error:
            if settings.device == "cuda" or uses_tensorrt:
                raise
            logger.info("Running on the CPU. %s", error)
    if settings.model is None and reduced_precision:
        path = get_resource_path(_INT8_MODEL)
    return OnnxEngine(path, thread_count)
