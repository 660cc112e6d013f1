"""One task for each recording of a batch. A task's output is written atomically."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from lidarseg_ros.batch.job import JobSettings, get_file_suffix, label_recording, list_output_names
from lidarseg_ros.batch.manifest import (
    Manifest,
    compute_input_digest,
    compute_model_digest,
    get_model_files,
    read_manifest,
    write_manifest,
)
from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.io.atomic import commit_output, remove_stale_outputs, stage_output
from lidarseg_ros.io.overwrite import check_not_input, check_replaceable
from lidarseg_ros.io.recordings import FileScans, Recording, check_no_data_loss, open_recording
from lidarseg_ros.io.scans import count_points, get_label_names
from lidarseg_ros.labeller import Labeller
from lidarseg_ros.segmenter import Segmenter
from lidarseg_ros.settings import SegmenterSettings

_EXECUTION_SETTINGS = {"device", "threads"}  # a rerun may change these
_COMPARED_FIELDS = {
    "source": "the input path",
    "topics": "--topic or --odom-topic",
    "settings": "the settings",
    "options": "--format, --keep, --remove, --outputs, --max-obstacle-height, --map-period or "
    "--columns",
    "scans": "the input",
    "input_digest": "the input",
    "model_digest": "the model",
}


class Task(NamedTuple):
    """The picklable arguments for labelling one recording."""

    source: Path
    output: Path  # a directory; a bag gets `.mcap` added
    settings: SegmenterSettings
    topics: tuple[str | None, str | None]
    overwrite: bool
    job: JobSettings = JobSettings()
    columns: str | None = None


class Outcome(NamedTuple):
    """The result of a `Task`."""

    scan_count: int = 0  # 0 without an error: the output was up to date
    error_message: str | None = None


def assign_output_names(sources: Sequence[Path]) -> list[str]:
    """Return each source's name, prefixed with as many parent names as make it unique."""
    depths = [1] * len(sources)
    while True:
        names = ["-".join(path.parts[1:][-n:]) for path, n in zip(sources, depths, strict=True)]
        names = [name.removesuffix(".mcap") for name in names]
        counts = Counter(names)
        duplicates = [i for i, name in enumerate(names) if counts[name] > 1]
        if not duplicates:
            return names
        if all(depths[i] >= len(sources[i].parts) for i in duplicates):
            raise LidarsegError(
                f"{sources[duplicates[0]]}: another input would get its output's name"
            )
        for index in duplicates:
            depths[index] += 1


def run_task(task: Task) -> Outcome:
    try:
        return Outcome(_label_task(task))
    except (LidarsegError, OSError) as error:
        return Outcome(error_message=str(error))


@lru_cache(maxsize=1)
def _load_segmenter(settings: str, model_digest: str | None) -> Segmenter:
    """`model_digest` is part of the cache key, so that a changed model file is loaded again."""
    return Segmenter(**json.loads(settings))


def _label_task(task: Task) -> int:
    """Return the number of scans labelled: 0 if the output is up to date."""
    recording = open_recording(task.source, *task.topics, task.columns)
    suffix = get_file_suffix(recording, Path(), task.job)
    is_bag = suffix is None
    output, manifest_path = (Path(f"{task.output}{end}") for end in (".mcap" * is_bag, ".json"))
    directory = output.parent if is_bag else output
    check_not_input(output, [task.source])
    remove_stale_outputs(output)
    names = list_output_names(recording, suffix) if suffix else [output.name]
    manifest = Manifest(
        source=str(task.source),
        scans=len(recording),
        topics=task.topics,
        settings=task.settings.model_dump(
            mode="json", exclude=_EXECUTION_SETTINGS, exclude_defaults=True
        ),
        options=task.job.model_dump(mode="json", exclude_defaults=True)
        | ({"columns": task.columns} if task.columns else {}),
        input_digest=compute_input_digest(recording),
        model_digest=compute_model_digest(task.settings),
    )
    previous = read_manifest(manifest_path)
    if previous and previous.files is None:
        previous = _upgrade_manifest(previous, manifest, manifest_path, task, recording, output)
    expected_sizes = (previous.files if previous else None) or {}
    actual_sizes = _get_file_sizes(directory, expected_sizes)
    # The manifest lists this package's files; a directory without one may hold ground truth.
    own_paths = {manifest_path, *(directory / name for name in actual_sizes)} if previous else set()
    paths = (
        [manifest_path, *(directory / name for name in names)]
        if previous
        else [output, manifest_path]
    )
    check_replaceable(paths, True, own_paths.__contains__)
    if previous and actual_sizes and not task.overwrite:
        difference = _find_difference(previous, manifest)
        if not difference and previous.complete:
            if actual_sizes == expected_sizes:
                check_no_data_loss(previous.data_losses, output)
                return 0
            difference = "an output file was removed or resized"
        if difference:
            raise LidarsegError(f"{output}: {difference} since the last run; use --overwrite")

    segmenter = _load_segmenter(task.settings.model_dump_json(), manifest.model_digest)
    segmenter.reset()
    with stage_output(output) as temporary_path:
        # The task's own name may end in a file's suffix, as that of a single scan does.
        staged_path = temporary_path if is_bag else temporary_path.with_name("scans")
        steps = label_recording(recording, staged_path, Labeller(segmenter), False, task.job)
        scan_count = sum(1 for _ in steps)
        manifest.data_losses = [*recording.data_losses]
        check_replaceable(paths, True, own_paths.__contains__)  # they may have appeared since
        manifest.files = _get_file_sizes(staged_path.parent if is_bag else staged_path, names)
        # If the process is killed between the renames, a rerun finishes the replacement.
        pending = {"files": actual_sizes | manifest.files, "complete": False}
        write_manifest(manifest_path, manifest.model_copy(update=pending))
        commit_output(staged_path, output, [directory / name for name in actual_sizes])
    write_manifest(manifest_path, manifest)
    check_no_data_loss(manifest.data_losses, output)
    return scan_count


def _get_file_sizes(directory: Path, names: Iterable[str]) -> dict[str, int]:
    paths = filter(Path.is_file, (directory / name for name in names))
    return {path.name: path.stat().st_size for path in paths}


def _find_difference(previous: Manifest, current: Manifest) -> str | None:
    for field, subject in _COMPARED_FIELDS.items():
        if getattr(previous, field) != getattr(current, field):
            return f"{subject} changed"
    return None


def _upgrade_manifest(
    previous: Manifest,
    current: Manifest,
    manifest_path: Path,
    task: Task,
    recording: Recording,
    output: Path,
) -> Manifest:
    """Infer the fields that 0.2.0 did not store, from modification times and label counts."""
    written_ns = manifest_path.stat().st_mtime_ns

    def are_unmodified(paths: Iterable[Path]) -> bool:
        return all(path.stat().st_mtime_ns <= written_ns for path in paths)

    inputs = recording.files
    is_same_input = are_unmodified([*inputs, *task.source.glob("*.txt")])
    if isinstance(recording, FileScans):
        names = get_label_names(inputs)
        present = [path.name for path in output.glob("*.label")]
        # With more label files than scans, some are the user's.
        files = _get_file_sizes(output, present if len(present) == previous.scans else names)
        sizes = {name: 4 * count_points(path) for name, path in zip(names, inputs, strict=True)}
        is_same_input &= files == sizes
    else:
        files = _get_file_sizes(output.parent, [output.name])
    is_same_model = are_unmodified(list(get_model_files(task.settings).values()))
    return previous.model_copy(
        update={
            "files": files,
            "input_digest": current.input_digest if is_same_input else None,
            "model_digest": current.model_digest if is_same_model else None,
        }
    )
