"""Directories of labelled scans: SemanticKITTI's layout, and nuScenes-lidarseg's."""

import glob
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import lru_cache
from itertools import groupby
from pathlib import Path

import numpy as np

from lidarseg_ros.errors import LidarsegError, wrap_errors
from lidarseg_ros.io.kitti import Frame, read_frames
from lidarseg_ros.io.scans import check_labels, count_points, read_scan


@dataclass(frozen=True)
class LabelledScan:
    """A scan file and its label file. Their sizes are compared on construction."""

    sequence: str
    points: Path
    labels: Path
    label_type: str = "<u4"

    def __post_init__(self) -> None:
        check_labels(self.labels, count_points(self.points), self.label_type)

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        return read_scan(self.points), self.read_labels()

    def read_labels(self) -> np.ndarray:
        """Return (N,) uint32 with any instance id in the upper 16 bits."""
        return np.fromfile(self.labels, self.label_type).astype(np.uint32, copy=False)


def find_labelled_scans(pattern: Path) -> list[LabelledScan]:
    """Return the labelled scans at `pattern`, which may be a glob.

    It names a sequence, a dataset of sequences, a nuScenes `v1.0-*` directory, or scenes of one,
    as in `v1.0-mini/scene-0061`.
    """
    if (pattern.parent / "lidarseg.json").is_file():
        scenes = _read_nuscenes_index(pattern.parent.resolve())
        scans = [scan for scan in scenes if fnmatch(scan.sequence, pattern.name)]
    else:
        names = [pattern] if pattern.exists() else sorted(glob.glob(str(pattern)))  # noqa: PTH207
        scans = [scan for name in names for scan in _find_in_directory(Path(name).resolve())]
    if not scans:
        raise LidarsegError(f"{pattern}: no velodyne/*.bin with labels/*.label, nor lidarseg.json")
    return scans


def group_by_sequence(scans: Iterable[LabelledScan]) -> list[list[LabelledScan]]:
    """Split `scans`, in their order, wherever the directory or the sequence name changes."""
    groups = groupby(scans, lambda scan: (scan.points.parent, scan.sequence))
    return [list(group) for _, group in groups]


def read_sequence_frames(sequence: Sequence[LabelledScan], with_poses: bool = True) -> list[Frame]:
    """Return the scans of one sequence, with the poses and stamps of its directory."""
    directory, frames = sequence[0].points.parent, {}
    if with_poses and directory.name == "velodyne":
        frames = {frame.path: frame for frame in read_frames(directory.parent)}
    return [frames.get(scan.points, Frame(scan.points, None, 0.0)) for scan in sequence]


def _find_in_directory(directory: Path) -> list[LabelledScan]:
    if (directory / "lidarseg.json").is_file():
        return _read_nuscenes_index(directory)
    paths = [
        path
        for prefix in ("", "*/", "sequences/*/")
        for path in directory.glob(f"{prefix}velodyne/*.bin")
    ]
    pairs = ((path, path.parents[1] / "labels" / f"{path.stem}.label") for path in sorted(paths))
    return [
        LabelledScan(scan.parents[1].name, scan, labels)
        for scan, labels in pairs
        if labels.exists()
    ]


@lru_cache(maxsize=1)
def _read_nuscenes_index(tables: Path) -> list[LabelledScan]:
    def read_table(name: str, key: str, *fields: str) -> dict[str, tuple]:
        # Row by row as it is parsed: the full sample_data.json has millions of rows.
        with wrap_errors(tables / f"{name}.json", KeyError):
            return dict(
                json.loads(
                    (tables / f"{name}.json").read_bytes(),
                    object_hook=lambda row: (row[key], tuple(row[field] for field in fields)),
                )
            )

    labels = read_table("lidarseg", "sample_data_token", "filename")
    sweeps = read_table("sample_data", "token", "timestamp", "filename", "sample_token")
    samples = read_table("sample", "token", "scene_token")
    scenes = read_table("scene", "token", "name")
    with wrap_errors(tables, KeyError):
        rows = sorted(
            (scenes[samples[sweeps[token][2]][0]][0], *sweeps[token][:2], file)
            for token, (file,) in labels.items()
        )
    root = tables.parent
    return [LabelledScan(scene, root / scan, root / file, "u1") for scene, _, scan, file in rows]
