"""One scan, the files that hold one, and `.label` files."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lidarseg_ros.errors import LidarsegError, wrap_errors
from lidarseg_ros.io.formats import arrays, las, pcd, ply
from lidarseg_ros.io.formats.arrays import ColumnLayout
from lidarseg_ros.io.paths import SCAN_SUFFIXES
from lidarseg_ros.io.tables import extract_columns

_FORMATS = {".pcd": pcd, ".ply": ply, ".las": las, ".laz": las}
_MAX_VIEWPOINT_RANGE_RATIO = 1.5


class Scan(NamedTuple):
    """One scan of N points as it was read, in the cloud's frame. See `InputScan` for the units."""

    points: np.ndarray  # (N, 4) x y z intensity: float32, or float64 for large coordinates
    ring: np.ndarray | None
    times: np.ndarray | None
    pose: np.ndarray | None
    stamp: float
    frame: str = ""
    name: str = ""
    viewpoint: np.ndarray | None = None
    up: np.ndarray | None = None
    base: np.ndarray | None = None
    table: np.ndarray | None = None  # (N,) structured: every field of the file or message
    path: Path | None = None  # of a scan file
    base_frame: str = ""  # the TF frame whose pose `base` is


def count_points(path: Path, layout: ColumnLayout | None = None) -> int:
    """Return the point count of a scan file, from its header or size where the format allows."""
    suffix = _get_scan_suffix(path)
    with wrap_errors(path, Exception):  # the libraries' exceptions share no base class
        if suffix in arrays.SUFFIXES:
            return arrays.count_points(path, layout)
        return _FORMATS[suffix].count_points(path)


def read_scan_file(path: Path, layout: ColumnLayout | None = None) -> Scan:
    """Return the scan without a pose, at stamp 0. `layout` applies to `.bin`, `.npy` and text."""
    suffix = _get_scan_suffix(path)
    with wrap_errors(path, Exception):
        is_array = suffix in arrays.SUFFIXES
        table = arrays.read_table(path, layout) if is_array else _FORMATS[suffix].read_table(path)
        viewpoint = pcd.read_viewpoint(path) if suffix == ".pcd" else None
    try:
        points, ring, times = extract_columns(table)
    except (TypeError, ValueError) as error:
        raise LidarsegError(f"{path}: {error}") from error
    if viewpoint is not None and _is_in_sensor_frame(points, viewpoint):
        viewpoint = None
    return Scan(points, ring, times, None, 0.0, "", path.name, viewpoint, table=table, path=path)


def read_scan(path: Path) -> np.ndarray:
    """Return (N, 4) x y z intensity."""
    return read_scan_file(path).points


def check_labels(path: Path, point_count: int, label_type: str = "<u4") -> None:
    with wrap_errors(path):
        label_count = path.stat().st_size / np.dtype(label_type).itemsize
    if label_count != point_count:
        raise LidarsegError(f"{path}: {label_count:.10g} labels for {point_count} points")


def read_labels(path: Path, point_count: int) -> np.ndarray:
    check_labels(path, point_count)
    return np.fromfile(path, "<u4")


def write_labels(path: Path, labels: np.ndarray) -> None:
    """Write one uint32 for each point. Not atomic: `path` is meant to be a staged output."""
    path.write_bytes(labels.astype("<u4").tobytes())


def get_label_names(scan_paths: Iterable[Path], suffix: str = ".label") -> list[str]:
    """Return each scan's output file name. Raises if two scans would share one."""
    paths_by_name: dict[str, Path] = {}
    for path in scan_paths:
        if (name := f"{path.stem}{suffix}") in paths_by_name:
            raise LidarsegError(
                f"{path} and {paths_by_name[name].name} would both be written to {name}; rename one"
            )
        paths_by_name[name] = path
    return [*paths_by_name]


def _get_scan_suffix(path: Path) -> str:
    if (suffix := path.suffix.lower()) not in SCAN_SUFFIXES:
        raise LidarsegError(
            f"{path}: is neither a scan ({', '.join(SCAN_SUFFIXES)}) "
            "nor a recording (.mcap, .db3, .bag, .pcap)"
        )
    return suffix


def _is_in_sensor_frame(points: np.ndarray, viewpoint: np.ndarray) -> bool:
    """SLAM tools store a keyframe's pose in VIEWPOINT, and leave its points around the origin."""
    sample = points[:: len(points) // 2000 + 1, :3].astype(np.float64)
    sample = sample[np.isfinite(sample).all(axis=1) & sample.any(axis=1)]
    if not len(sample):
        return False
    from_origin, from_viewpoint = (
        np.median(np.linalg.norm(sample - centre, axis=1)) for centre in (0, viewpoint[:3, 3])
    )
    return bool(from_viewpoint > _MAX_VIEWPOINT_RANGE_RATIO * from_origin)
