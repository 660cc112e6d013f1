"""ONNX Runtime's CUDA and TensorRT execution providers, and the libraries that they need."""

import ctypes
import hashlib
import io
import os
from contextlib import redirect_stdout
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import onnxruntime

from lidarseg_ros.errors import wrap_errors
from lidarseg_ros.inference.engine import Engine
from lidarseg_ros.inference.engine_validation import select_validated_engine
from lidarseg_ros.inference.onnx_engine import OnnxEngine, Provider

_CUDA, _TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"


def load_gpu_onnx_engine(path: Path, thread_count: int, tensorrt: bool, half: bool) -> Engine:
    provider = _TENSORRT if tensorrt else _CUDA
    with wrap_errors("CUDA cannot be used", Exception):
        if provider not in onnxruntime.get_available_providers():
            raise ValueError(f"this build of ONNX Runtime has no {provider}")
        if not can_load_library("libcuda.so.1"):
            raise ValueError("no NVIDIA driver is installed")
        _preload_wheel_libraries(tensorrt)
        _check_libraries(tensorrt)

    def build_engine(half: bool) -> OnnxEngine:
        if tensorrt:
            engine = OnnxEngine(path, thread_count, [build_tensorrt_provider(path, half), _CUDA])
        elif half:
            from lidarseg_ros.inference.precision import convert_to_half_precision

            engine = OnnxEngine(path, thread_count, [_CUDA], convert_to_half_precision)
        else:
            engine = OnnxEngine(path, thread_count, [_CUDA])
        if engine.provider != provider:
            raise ValueError(
                f"{provider} did not start: no GPU is visible, or a library is missing"
            )
        return engine

    return select_validated_engine(OnnxEngine(path, thread_count), build_engine, half)


def can_load_library(soname: str) -> bool:
    try:
        ctypes.CDLL(soname)
    except OSError:
        return False
    return True


def _preload_wheel_libraries(tensorrt: bool) -> None:
    """Load the libraries of NVIDIA's wheels, which are not on the dynamic linker's search path."""
    if find_spec("nvidia") and hasattr(onnxruntime, "preload_dlls"):
        with redirect_stdout(io.StringIO()):  # it prints each failure; _check_libraries raises
            onnxruntime.preload_dlls()
    if tensorrt and find_spec("tensorrt_libs"):
        import_module("tensorrt_libs")


def _check_libraries(tensorrt: bool) -> None:
    """Raise ValueError with the sonames that the execution provider needs and cannot load.

    Builds for CUDA 12 and 13 link these versions. Other builds are left to ONNX Runtime.
    """
    major = (getattr(onnxruntime, "cuda_version", None) or "").partition(".")[0]
    if major not in ("12", "13"):
        return
    cuda_sonames = [f"lib{name}.so.{major}" for name in ("cudart", "cublas", "cublasLt")]
    required = {
        f"CUDA {major} and cuDNN 9 (the extra `cuda`)": [
            *cuda_sonames,
            "libcurand.so.10",
            "libcudnn.so.9",
        ]
    }
    if tensorrt:
        required[f"TensorRT 10 (pip install 'tensorrt-cu{major}<11')"] = [
            "libnvinfer.so.10",
            "libnvonnxparser.so.10",
        ]
    messages = [
        f"cannot load {', '.join(missing)}: ONNX Runtime {onnxruntime.__version__} needs {product}"
        for product, sonames in required.items()
        if (missing := [soname for soname in sonames if not can_load_library(soname)])
    ]
    if messages:
        raise ValueError("; ".join(messages))


def build_tensorrt_provider(path: Path, half: bool) -> Provider:
    """Key the engine cache by model and version, since TensorRT detects a change in neither."""
    key = hashlib.sha256(path.read_bytes() + f"{half} {onnxruntime.__version__}".encode())
    cache_root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache = cache_root / "lidarseg" / "tensorrt" / key.hexdigest()[:16]
    cache.mkdir(parents=True, exist_ok=True)
    options = {"trt_engine_cache_enable": "True", "trt_engine_cache_path": str(cache)}
    return _TENSORRT, {"trt_fp16_enable": str(half), **options}
