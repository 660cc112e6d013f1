"""The `.label` files that a user has for some scans of a recording."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.io.recordings import FileScans, Recording
from lidarseg_ros.io.scans import Scan, check_labels
from lidarseg_ros.model.classes import UNLABELLED, SemanticClass, get_class_indices


def find_label_files(
    recording: Recording, directory: Path, classes: Sequence[SemanticClass]
) -> dict[int, Path]:
    """Return, by scan index, the files in `directory` that have a label of `classes`.

    A file has its scan file's name or, for a bag, the index that `lidarseg convert` gives it.
    """
    if isinstance(recording, FileScans):
        indices = {path.stem: index for index, path in enumerate(recording.files)}
    else:
        indices = {f"{index:06}": index for index in range(len(recording))}
    files = {}
    for path in sorted(directory.glob("*.label")):
        if path.stem not in indices:
            raise LidarsegError(f"{path}: the input has no scan {path.stem}")
        if (get_class_indices(np.fromfile(path, "<u4"), classes) != UNLABELLED).any():
            files[indices[path.stem]] = path
    if not files:
        raise LidarsegError(f"{directory}: no .label file has the id of one of the model's classes")
    return dict(sorted(files.items()))


def read_user_labels(path: Path, scan: Scan, classes: Sequence[SemanticClass]) -> np.ndarray:
    """Return (N,) uint32 for the points of `scan`; 0 where the id is not one of `classes`.

    The file may omit the points that are not finite, as `lidarseg convert` does.
    """
    stored, labels = np.fromfile(path, "<u4"), np.zeros(len(scan.points), np.uint32)
    is_stored = np.isfinite(scan.points[:, :3]).all(axis=1) | (len(stored) == len(labels))
    check_labels(path, int(is_stored.sum()))
    labels[is_stored] = stored * (get_class_indices(stored, classes) != UNLABELLED)
    return labels
