"""The overwrite policy of all commands: only this package's files, only on request, no input."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.io.atomic import remove_stale_outputs

SIGNATURE = "written-by-lidarseg_ros"  # in the metadata of bags, plots and submissions
_SIGNATURE_PATTERN = re.compile(SIGNATURE.encode())
# Models and rendered images identify themselves, those of 0.2.0 too: by their metadata key, and
# by the background, unlabelled and text colours that start the palette.
_MODEL_PATTERN = re.compile(rb'lidarseg.{1,8}\{\\?"format_version', re.DOTALL)
_IMAGE_PATTERN = re.compile(rb"\x10\x12\x18(\x40\x40\x40)?\xe8\xe8\xe8|" + SIGNATURE.encode())
_PATTERNS = {
    ".onnx": _MODEL_PATTERN,
    ".safetensors": _MODEL_PATTERN,
    ".png": _IMAGE_PATTERN,
    ".gif": _IMAGE_PATTERN,
}
_SEARCH_BYTES = 1 << 24  # at each end of a file; an MCAP's index follows its metadata


def is_own_output(path: Path) -> bool:
    """Return whether `path` is a file or a bag directory that this package wrote."""
    if path.is_dir():
        path = path / "metadata.yaml"
    if not path.is_file():
        return False
    if path.suffix == ".label":
        # The format has no metadata. A dataset's ground truth is identified by its location.
        directory = path.parent.resolve()
        return not (directory.name == "labels" and (directory.parent / "velodyne").is_dir())
    pattern = _PATTERNS.get(path.suffix.lower(), _SIGNATURE_PATTERN)
    with path.open("rb") as file:
        head = file.read(_SEARCH_BYTES)
        file.seek(max(path.stat().st_size - _SEARCH_BYTES, 0))
        return bool(pattern.search(head) or pattern.search(file.read()))


def check_output(path: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Raise unless `path` may be written. Also removes what a killed run left of it."""
    remove_stale_outputs(path)
    check_replaceable([path], overwrite)
    check_not_input(path, inputs)


def check_replaceable(
    paths: Iterable[Path], overwrite: bool, is_own: Callable[[Path], bool] = is_own_output
) -> None:
    """Raise if one of `paths` exists, unless `overwrite` is set and `is_own` accepts it."""
    for path in filter(os.path.lexists, paths):
        if not is_own(path):
            raise LidarsegError(
                f"{path}: exists and is not recognised as an output of lidarseg; "
                "remove it or choose another output"
            )
        if not overwrite:
            raise LidarsegError(f"{path}: exists already; choose another output, or --overwrite")


def check_not_input(path: Path, inputs: Iterable[Path]) -> None:
    """Raise if `path` is, or contains, one of `inputs`."""
    for source in map(Path.resolve, inputs):
        if path.resolve() in (source, *source.parents):
            raise LidarsegError(f"{path}: is or contains the input {source}; choose another output")
