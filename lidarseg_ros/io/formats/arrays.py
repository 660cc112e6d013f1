"""Scan files that are plain arrays or tables: `.bin`, `.npy`, `.xyz` and `.csv`."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.inputs import check_point_count
from lidarseg_ros.io.formats.stride import SAMPLE_BLOCK, find_other_layout
from lidarseg_ros.io.limits import check_byte_count
from lidarseg_ros.io.paths import TEXT_SUFFIXES
from lidarseg_ros.io.text import read_number_table

SUFFIXES = (".bin", ".npy", *TEXT_SUFFIXES)
_LAYOUT_HINT = "state its layout, as in --columns x,y,z,intensity,time or --columns float64:x,y,z"


class ColumnLayout(NamedTuple):
    """The names of a file's columns, and for a `.bin` file the type of their values."""

    names: tuple[str, ...]
    value_type: str = "float32"

    @property
    def dtype(self) -> np.dtype:
        return np.dtype([(name, self.value_type) for name in self.names]).newbyteorder("<")


KITTI_LAYOUT = ColumnLayout(("x", "y", "z", "intensity"))
NUSCENES_LAYOUT = ColumnLayout((*KITTI_LAYOUT.names, "ring"))


def parse_layout(text: str) -> ColumnLayout:
    """Parse `--columns`: names with an optional `float64:` in front. `_` is any other column."""
    value_type, _, columns = text.lower().rpartition(":")
    value_type = value_type.strip() or "float32"
    words = re.findall(r"[^\s,]+", columns)
    names = tuple(f"column_{index}" if word == "_" else word for index, word in enumerate(words))
    is_unique = len(set(names)) == len(names)
    if value_type not in ("float32", "float64") or not is_unique or not {*"xyz"} <= {*names}:
        raise LidarsegError(
            f"--columns {text}: expected distinct names that include x, y and z, "
            "after an optional float32: or float64:"
        )
    return ColumnLayout(names, value_type)


def count_points(path: Path, layout: ColumnLayout | None) -> int:
    if path.suffix.lower() != ".bin":
        return len(read_table(path, layout))
    size, point_size = path.stat().st_size, (layout or _select_bin_layout(path)).dtype.itemsize
    if size % point_size:
        raise ValueError(
            f"{size} bytes are not a whole number of {point_size}-byte points: "
            f"it is truncated, or else {_LAYOUT_HINT}"
        )
    check_point_count(size // point_size, path)
    check_byte_count(size, path)
    return size // point_size


def read_table(path: Path, layout: ColumnLayout | None) -> np.ndarray:
    suffix = path.suffix.lower()
    if suffix == ".bin":
        return _read_bin(path, layout)
    if suffix in TEXT_SUFFIXES:
        values, names = read_number_table(path)
        if not len(values):
            raise ValueError("has no row of numbers")
        if names and not layout and not {*"xyz"} <= {*names}:
            raise ValueError(f"its header {' '.join(names)!r} lacks x, y or z; {_LAYOUT_HINT}")
        return _name_columns(values, layout.names if layout else names)
    array = np.lib.format.open_memmap(path, "r")  # rejects pickled objects, and reads no data yet
    check_byte_count(array.nbytes, path)
    if array.dtype.names:
        table = np.asarray(array).reshape(-1)
    elif array.ndim in (2, 3) and array.dtype.kind in "fiu" and array.shape[-1]:
        table = _name_columns(array.reshape(-1, array.shape[-1]), layout.names if layout else ())
    else:
        raise ValueError(f"has {array.dtype} of shape {array.shape}; expected (N, 3) or (N, 4)")
    check_point_count(len(table), path)
    return table


def _name_columns(values: np.ndarray, names: tuple[str, ...]) -> np.ndarray:
    if not names and values.shape[1] in (3, 4):
        names = KITTI_LAYOUT.names[: values.shape[1]]
    if len(names) != values.shape[1]:
        raise ValueError(f"has {values.shape[1]} columns; {_LAYOUT_HINT}")
    return np.ascontiguousarray(values).view([(name, values.dtype) for name in names]).reshape(-1)


def _read_bin(path: Path, layout: ColumnLayout | None) -> np.ndarray:
    point_count = count_points(path, layout)
    table = np.fromfile(path, (layout or _select_bin_layout(path)).dtype, point_count)
    if layout is None:
        words, column_count = table.view("<f4"), table.itemsize // 4
        other_layout = find_other_layout(words, column_count)
        if not other_layout and column_count == 5 and not _is_ring(words[4::5][:SAMPLE_BLOCK]):
            other_layout = "a fifth column that is not a ring number"
        if other_layout:
            raise ValueError(
                f"appears to have {other_layout}, not {' '.join(table.dtype.names or ())} "
                f"as float32; {_LAYOUT_HINT}"
            )
    return table


def _select_bin_layout(path: Path) -> ColumnLayout:
    """A nuScenes scan is recognised by its name or, if it was renamed, by its ring column."""
    if path.name.lower().endswith(".pcd.bin"):
        return NUSCENES_LAYOUT
    if path.stat().st_size % NUSCENES_LAYOUT.dtype.itemsize == 0:
        columns = np.fromfile(path, "<f4", 5 * SAMPLE_BLOCK).reshape(-1, 5).T
        if _is_ring(columns[4]) and not any(map(_is_ring, columns[:3])):
            return NUSCENES_LAYOUT
    return KITTI_LAYOUT


def _is_ring(values: np.ndarray) -> bool:
    return bool(np.isin(values, np.arange(256)).all())
