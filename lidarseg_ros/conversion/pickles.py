"""Reads torch checkpoints, in the ZIP and the pre-1.6 format, without executing their content."""

import os
import pickle
import pickletools
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from lidarseg_ros.errors import LidarsegError, wrap_errors

_ZIP_SIGNATURE = b"PK\x03\x04"
_LEGACY_MAGIC_NUMBER, _LEGACY_VERSION = 0x1950A86A20F9469CFC6C, 1001
_STORAGE_DTYPES = {
    "BFloat16Storage": torch.bfloat16,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "ShortStorage": torch.int16,
}


class _Placeholder:
    """Replaces a pickled class or function, such as a scheduler, and discards its arguments."""

    def __init__(self, *_: object, **__: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def _create_placeholder(name: str) -> Any:
    if name == "collections.defaultdict":  # the unpickler sets its items after construction
        return lambda *_: {}
    return type("Placeholder", (_Placeholder,), {})


class _LegacyUnpickler(pickle.Unpickler):
    """Unpickles tensors and containers. It imports nothing: any other global is a placeholder.

    The tensors are views of `storages`, which the caller fills from the rest of the file.
    """

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, Tensor] = {}
        self._available_bytes = os.fstat(file.fileno()).st_size

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.cuda") and name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name]
        match f"{module}.{name}":
            case "collections.OrderedDict":
                return OrderedDict
            case "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: torch.as_strided(
                    storage, shape, strides, offset
                )
            case "torch._utils._rebuild_parameter":
                return lambda tensor, *_: tensor
            case qualified_name:
                return _create_placeholder(qualified_name)

    def persistent_load(self, identifier: Any) -> Any:
        if identifier[0] == "module":  # a pickled nn.Module class, with its source text
            return identifier[1]
        _, dtype, key, _device, element_count, view = identifier
        if key not in self.storages:
            self._available_bytes -= element_count * dtype.itemsize
            if view is not None or self._available_bytes < 0:
                raise ValueError(f"storage {key} is a view, or is larger than the file")
            self.storages[key] = torch.empty(element_count, dtype=dtype)
        return self.storages[key]


def _read_legacy_checkpoint(file: IO[bytes]) -> Any:
    """Read five pickles, then each storage as an int64 element count and its elements.

    torch 2.16 loads this format only with `weights_only=False`, which executes the file.
    """
    magic_number, version, _system_info = (_LegacyUnpickler(file).load() for _ in range(3))
    if (magic_number, version) != (_LEGACY_MAGIC_NUMBER, _LEGACY_VERSION):
        raise ValueError("unknown magic number or format version")
    unpickler = _LegacyUnpickler(file)
    content, storage_keys = unpickler.load(), _LegacyUnpickler(file).load()
    if sorted(storage_keys) != sorted(unpickler.storages):
        raise ValueError("the stored keys differ from those that the tensors reference")
    for key in storage_keys:
        storage = unpickler.storages[key]
        element_count, data = int.from_bytes(file.read(8), "little"), file.read(storage.nbytes)
        if element_count != storage.numel() or len(data) != storage.nbytes:
            raise ValueError(f"storage {key} is truncated")
        storage.view(torch.uint8).numpy().data[:] = data
    return content


def _read_zip_checkpoint(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        member = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        names = {
            str(argument).replace(" ", ".").replace("__builtin__.", "builtins.")
            for opcode, argument, _ in pickletools.genops(archive.read(member))
            if opcode.name == "GLOBAL"
        }
    # torch's own allowlist takes precedence over these placeholders.
    with torch.serialization.safe_globals([(_create_placeholder(name), name) for name in names]):
        return torch.load(path, "cpu", weights_only=True)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Return the checkpoint's top-level dictionary, with its tensors on the CPU."""
    with wrap_errors(path), path.open("rb") as file:
        is_zip = file.peek().startswith(_ZIP_SIGNATURE)
        try:
            return dict(_read_zip_checkpoint(path) if is_zip else _read_legacy_checkpoint(file))
        except Exception as error:  # torch's own message advises executing the file
            raise LidarsegError(f"{path}: is not a whole checkpoint of plain weights") from error
