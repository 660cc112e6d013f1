"""Labels one recording into a bag, one file, or a directory with one file for each scan."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.io.atomic import commit_output, remove_stale_outputs, stage_output
from lidarseg_ros.io.cloud_writer import write_staged_cloud
from lidarseg_ros.io.overwrite import check_replaceable
from lidarseg_ros.io.paths import CLOUD_SUFFIXES, SCAN_SUFFIXES
from lidarseg_ros.io.recordings import FileScans, Recording
from lidarseg_ros.io.scans import Scan, get_label_names, write_labels
from lidarseg_ros.io.tables import build_table
from lidarseg_ros.labeller import Labeller
from lidarseg_ros.model.classes import build_colour_table
from lidarseg_ros.outputs.builder import build_filter_table, build_label_fields
from lidarseg_ros.result import Result
from lidarseg_ros.runtime.concurrency import prefetch_items
from lidarseg_ros.settings import BagSettings

BAG_SUFFIXES = (".mcap", ".db3", ".bag")
FILE_SUFFIXES = (".label", *CLOUD_SUFFIXES)
_COLOUR_FIELDS = ("rgb", "rgba", "red", "green", "blue", "alpha")
_PREFETCH_DEPTH = 2  # scans


class JobSettings(BagSettings):
    """What `lidarseg segment` writes."""

    format: Literal["label", "pcd", "ply", "las", "laz"] | None = None


def get_file_suffix(recording: Recording, output: Path, settings: JobSettings) -> str | None:
    """Return the suffix of the file that each scan becomes; None if the output is a bag."""
    suffix = output.suffix.lower()
    requested = f".{settings.format}" if settings.format else None
    if suffix in SCAN_SUFFIXES and suffix not in FILE_SUFFIXES:
        raise LidarsegError(
            f"{output}: the output is a directory, a bag, or a file in {', '.join(FILE_SUFFIXES)}"
        )
    if suffix in (*FILE_SUFFIXES, *BAG_SUFFIXES) and requested not in (None, suffix):
        raise LidarsegError(f"{output}: its suffix contradicts --format {settings.format}")
    if suffix in FILE_SUFFIXES:
        if len(recording) != 1:
            raise LidarsegError(
                f"{output}: one file holds one scan, but the input has {len(recording)}; "
                f"use -o DIRECTORY --format {suffix[1:]}"
            )
        return suffix
    is_bag = suffix in BAG_SUFFIXES or not isinstance(recording, FileScans)
    return requested or (None if is_bag else ".label")


def list_output_names(recording: Recording, suffix: str) -> list[str]:
    """Return the file name for each scan. A bag's scans are numbered from 0."""
    if isinstance(recording, FileScans):
        return get_label_names(recording.files, suffix)
    return [f"{index:06}{suffix}" for index in range(len(recording))]


def label_recording(
    recording: Recording,
    output: Path,
    labeller: Labeller,
    overwrite: bool = False,
    settings: JobSettings | None = None,
) -> Iterator[object]:
    """Yield once for each scan. `output` is unchanged until the last scan is labelled."""
    settings = settings or JobSettings()
    if (suffix := get_file_suffix(recording, output, settings)) is None:
        from lidarseg_ros.batch.bag_output import write_bag

        yield from write_bag(recording, output, labeller, overwrite, settings)
        return
    writer = _ScanWriter(labeller, suffix, settings)
    is_single_file = output.suffix.lower() == suffix
    names = list_output_names(recording, suffix)
    paths = [output] if is_single_file else [output / name for name in names]
    remove_stale_outputs(output)
    if output.exists() and not (is_single_file or output.is_dir()):
        raise LidarsegError(f"{output}: exists and is not a directory")
    for path in {*map(Path.resolve, paths)} & {*map(Path.resolve, recording.files)}:
        raise LidarsegError(f"{path}: is an input; choose another output")
    check_replaceable(paths, overwrite)
    with stage_output(output) as temporary_path:
        if not is_single_file:
            temporary_path.mkdir()
        results = (_label_scan(labeller, s) for s in prefetch_items(recording, _PREFETCH_DEPTH))
        for scan, result in prefetch_items(results, _PREFETCH_DEPTH):
            name = f"{Path(scan.name).stem}{suffix}"
            writer.write_scan(
                temporary_path if is_single_file else temporary_path / name, scan, result
            )
            yield name
        check_replaceable(paths, overwrite)  # another process may have written them since
        commit_output(temporary_path, output)


def _label_scan(labeller: Labeller, scan: Scan) -> tuple[Scan, Result]:
    try:
        return scan, labeller(scan)
    except LidarsegError as error:
        raise LidarsegError(f"{scan.path or f'scan {scan.name}'}: {error}") from error


class _ScanWriter:
    """Writes a scan's labels, or its points with their input fields and the labelled cloud's."""

    def __init__(self, labeller: Labeller, suffix: str, settings: JobSettings) -> None:
        classes, is_filtered = labeller.segmenter.classes, bool(settings.keep or settings.remove)
        if settings.outputs:
            raise LidarsegError(f"--outputs names topics of a bag, but the output is {suffix}")
        if settings.max_obstacle_height:
            raise LidarsegError(
                f"--max-obstacle-height applies to topics of a bag, but the output is {suffix}"
            )
        if is_filtered and suffix == ".label":
            raise LidarsegError(
                "--keep and --remove need a cloud or a bag as the output, because a .label file "
                "has a value for every point; add --format pcd"
            )
        self._suffix, self._colours = suffix, build_colour_table(classes)
        self._filter_table = build_filter_table(settings, classes) if is_filtered else None

    def write_scan(self, path: Path, scan: Scan, result: Result) -> None:
        if self._suffix == ".label":
            write_labels(path, result.packed_labels)
            return
        table = build_table(scan.points) if scan.table is None else scan.table.reshape(-1)
        fields = dict(zip("xyz", scan.points.T, strict=False))
        for name in table.dtype.names or ():
            if name.strip("_") and name.lower() not in _COLOUR_FIELDS:
                fields[name.lower() if name in ("X", "Y", "Z") else name] = table[name]
        fields |= build_label_fields(result, self._colours)
        fields["rgb"] = fields["rgb"].view(np.uint32)
        if self._filter_table is not None:
            mask = self._filter_table.take(result.label)
            fields = {name: values[mask] for name, values in fields.items()}
        write_staged_cloud(path, fields, scan.viewpoint, scan.path)
