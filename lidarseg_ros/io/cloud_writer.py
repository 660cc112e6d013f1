"""Point clouds with named fields, written as `.pcd`, `.ply`, `.las` or `.laz`."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.io.atomic import write_atomically
from lidarseg_ros.io.formats import las, pcd, ply
from lidarseg_ros.io.overwrite import check_output
from lidarseg_ros.io.paths import CLOUD_SUFFIXES

_COLOUR_SHIFTS = {"red": 16, "green": 8, "blue": 0}


def check_cloud_output(path: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Raise unless `path` has a cloud's suffix and the output policy allows writing it."""
    if path.suffix.lower() not in CLOUD_SUFFIXES:
        raise LidarsegError(f"{path}: the suffix must be one of {', '.join(CLOUD_SUFFIXES)}")
    check_output(path, overwrite, inputs)


def write_cloud(
    path: Path,
    fields: Mapping[str, np.ndarray],
    overwrite: bool = False,
    viewpoint: np.ndarray | None = None,
    source: Path | None = None,
) -> None:
    """Write `path` atomically, in the format of its suffix.

    `fields` are (N,) arrays and include `x`, `y` and `z`. Each keeps its type where the format
    allows; bool becomes uint8. `rgb` is a uint32 0x00RRGGBB, and becomes the format's colour.
    `viewpoint` is stored in a `.pcd`. `source` is the scan file that the points were read from: it
    is never replaced, and a LAS file passes on its coordinate reference system.
    """
    check_cloud_output(path, overwrite, [source] if source else [])
    with write_atomically(path) as temporary_path:
        write_staged_cloud(temporary_path, fields, viewpoint, source)


def write_staged_cloud(
    path: Path,
    fields: Mapping[str, np.ndarray],
    viewpoint: np.ndarray | None = None,
    source: Path | None = None,
) -> None:
    """As `write_cloud`, but unchecked and not atomic: `path` is a part of a staged output."""
    suffix = path.suffix.lower()
    columns = {
        "_".join(name.split()): values.astype(
            np.uint8 if values.dtype == bool else values.dtype.newbyteorder("="), copy=False
        )
        for name, values in fields.items()
    }
    if "rgb" in columns and suffix != ".pcd":
        rgb = columns.pop("rgb")
        columns |= {name: (rgb >> shift).astype(np.uint8) for name, shift in _COLOUR_SHIFTS.items()}
    if suffix == ".pcd":
        pcd.write_fields(path, columns, viewpoint)
    elif suffix == ".ply":
        ply.write_fields(path, columns)
    else:
        try:
            las.write_fields(path, columns, source)
        except (OverflowError, ValueError) as error:
            raise LidarsegError(f"{path.name}: LAS cannot store this cloud: {error}") from error
