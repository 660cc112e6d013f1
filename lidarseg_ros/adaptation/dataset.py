"""Writes the training set of a drive: its scans in the ray frame, labelled in hindsight."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from lidarseg_ros.adaptation.user_labels import read_user_labels
from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.io.atomic import commit_output, stage_output
from lidarseg_ros.io.recordings import Recording
from lidarseg_ros.io.scans import write_labels
from lidarseg_ros.labeller import Labeller
from lidarseg_ros.mapping.drive import LabelledDrive
from lidarseg_ros.mapping.hindsight import HindsightMap, Progress
from lidarseg_ros.model.classes import SemanticClass
from lidarseg_ros.training.held_out import count_held_out_scans

# The subdirectories of a training set. Each has a sequence for each frame id.
HINDSIGHT, LABELLED, HELD_OUT = "hindsight", "labelled", "held_out"
_MAX_HINDSIGHT_SCANS = 400
_VOXEL_SIZE = 0.2  # metres
_TRUE_FLAG = 1 << 31  # in a `predicted` source, an instance id marks a true label


def write_dataset(
    recording: Recording,
    labeller: Labeller,
    label_files: Mapping[int, Path],
    classes: Sequence[SemanticClass],
    path: Path,
    track_progress: Progress,
) -> None:
    """Write the directory `path`, with the ids of `classes`. `label_files` are by scan index.

    The user's labels replace the hindsight labels of their points. Held-out scans have only those.
    """
    subsets = _assign_subsets(len(recording), [*label_files])
    id_table = _build_id_table(labeller.segmenter.classes, classes)
    with stage_output(path) as directory:
        drive, stored = LabelledDrive(labeller, directory.parent), {}
        for index, scan in enumerate(track_progress(recording, "Labelling")):
            labelled = drive.add_scan(scan)
            if labelled is None or index not in subsets or not labelled[0].label.any():
                continue
            result, processed = labelled
            sequence = [*dict.fromkeys(record.frame for record in drive.records)].index(scan.frame)
            sequence_path = directory / subsets[index] / f"{sequence:02}"
            for name in ("velodyne", "labels"):
                (sequence_path / name).mkdir(parents=True, exist_ok=True)
            is_valid = result.label > 0  # neither invalid nor on the ego vehicle
            points = processed.points[is_valid]
            (sequence_path / f"velodyne/{index:06}.bin").write_bytes(points.astype("<f4").tobytes())
            labels = np.zeros(len(is_valid), np.uint32)
            if index in label_files:
                labels = read_user_labels(label_files[index], scan, classes)
            label_path = sequence_path / f"labels/{index:06}.label"
            write_labels(label_path, labels[is_valid])
            if subsets[index] != HELD_OUT:
                stored[index] = label_path
        if not stored:
            raise LidarsegError("no scan has a valid point")
        for part in drive.split_into_parts():
            hindsight = HindsightMap(drive, part, _VOXEL_SIZE, track_progress)
            scans = [placed for placed in part if placed.record.number in stored]
            for placed in track_progress(scans, "Labelling in hindsight"):
                label = hindsight.label_scan(placed).label
                pooled = id_table[label[label > 0]]
                true = np.fromfile(label_path := stored[placed.record.number], "<u4")
                write_labels(label_path, np.where(true > 0, true | _TRUE_FLAG, pooled))
        commit_output(directory, path)


def _assign_subsets(scan_count: int, labelled: list[int]) -> dict[int, str]:
    """Return the subset of each scan that is stored, by its index."""
    # A stride could skip every scan of one of several interleaved sensors.
    sampled = np.random.default_rng(0).permutation(scan_count)[:_MAX_HINDSIGHT_SCANS]
    end = len(labelled) - count_held_out_scans(len(labelled), predicted=False)
    return (
        dict.fromkeys(sampled.tolist(), HINDSIGHT)
        | dict.fromkeys(labelled[:end], LABELLED)
        | dict.fromkeys(labelled[end:], HELD_OUT)
    )


def _build_id_table(old: Sequence[SemanticClass], new: Sequence[SemanticClass]) -> np.ndarray:
    """Return, for each id of `old`, that of the class of `new` with the same name, or else 0."""
    ids, table = {entry.name: entry.id for entry in new}, np.zeros(1 << 16, np.uint32)
    for entry in old:
        table[entry.id] = ids.get(entry.name, 0)
    if not table.any():
        raise LidarsegError("--teacher: none of its classes has the name of one of the model's")
    return table
