"""`lidarseg segment`: labels one recording, or many in parallel."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from lidarseg_ros.cli.common import (
    INPUT_HELP,
    Columns,
    OdomTopic,
    Overwrite,
    Topic,
    run_scan_steps,
    with_settings,
)
from lidarseg_ros.errors import LidarsegError, wrap_errors
from lidarseg_ros.settings import BagSettings, SegmenterSettings

if TYPE_CHECKING:
    from lidarseg_ros.batch.tasks import Task

_MAX_DEFAULT_JOBS = 16  # each takes 400 MB
_MAX_DEFAULT_THREADS = 4
_BAG_FIELDS = BagSettings.model_fields


@with_settings
def segment(
    settings: SegmenterSettings,
    scans: Annotated[list[Path], typer.Argument(help=f"{INPUT_HELP} Or several.")],
    output: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            help="A directory, a .mcap or .db3 bag, or for one scan a .label, .pcd, .ply, .las or "
            ".laz file.",
        ),
    ],
    file_format: Annotated[
        Literal["label", "pcd", "ply", "las", "laz"] | None,
        typer.Option("--format", help="Write one such file for each scan into the directory."),
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(
            help="Classes to keep in a cloud file or in a bag's points_filtered: names, ids or "
            "groups (ground, vehicles, people, noise), separated by commas."
        ),
    ] = None,
    remove: Annotated[list[str] | None, typer.Option(help="Classes to leave out.")] = None,
    outputs: Annotated[
        list[str] | None, typer.Option(help=f"For a bag. {_BAG_FIELDS['outputs'].description}")
    ] = None,
    max_obstacle_height: Annotated[
        float | None,
        typer.Option(help=f"For a bag. {_BAG_FIELDS['max_obstacle_height'].description}"),
    ] = None,
    map_period: Annotated[
        float, typer.Option(help=f"For a bag. {_BAG_FIELDS['map_period'].description}")
    ] = _BAG_FIELDS["map_period"].default,
    overwrite: Overwrite = False,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Recordings in parallel; unset is one for each core.")
    ] = None,
    cluster: Annotated[
        str | None, typer.Option(help="A running Ray cluster's address, or auto.")
    ] = None,
    topic: Topic = None,
    odom_topic: OdomTopic = None,
    columns: Columns = None,
) -> None:
    """Write each scan's labels as a SemanticKITTI .label file or a labelled cloud, or a new bag.

    With several inputs, --jobs or --cluster, each gets a directory or a bag in OUTPUT, and a rerun
    skips those that are up to date.
    """
    from lidarseg_ros.batch.job import JobSettings, label_recording
    from lidarseg_ros.batch.tasks import Task
    from lidarseg_ros.io.recordings import check_no_data_loss, open_recording
    from lidarseg_ros.labeller import Labeller
    from lidarseg_ros.runtime.allocator import configure_allocator
    from lidarseg_ros.segmenter import Segmenter

    values = {"keep": keep, "remove": remove, "outputs": outputs, "map_period": map_period}
    values |= {"max_obstacle_height": max_obstacle_height}
    with wrap_errors("settings"):
        job = JobSettings.model_validate(values | {"format": file_format})
    if len(scans) > 1 or jobs or cluster:
        template = Task(Path(), output, settings, (topic, odom_topic), overwrite, job, columns)
        return _run_batch(template, scans, jobs, cluster)
    configure_allocator()
    recording = open_recording(scans[0], topic, odom_topic, columns)
    steps = label_recording(
        recording, output, Labeller(Segmenter(**dict(settings))), overwrite, job
    )
    run_scan_steps(steps, len(recording), "Labelled", output)
    check_no_data_loss(recording.data_losses, output)


def _run_batch(template: "Task", inputs: list[Path], jobs: int | None, cluster: str | None) -> None:
    """Run a copy of `template` for each of `inputs`. Its `output` is their common directory."""
    from lidarseg_ros.batch.job import BAG_SUFFIXES
    from lidarseg_ros.batch.manifest import get_model_files
    from lidarseg_ros.batch.tasks import assign_output_names
    from lidarseg_ros.batch.workers import run_locally, run_on_ray
    from lidarseg_ros.io.paths import SCAN_SUFFIXES
    from lidarseg_ros.outputs.builder import build_filter_table
    from lidarseg_ros.runtime.concurrency import count_cores
    from lidarseg_ros.segmenter import Segmenter

    output, settings = template.output, template.settings
    if output.suffix.lower() in (*BAG_SUFFIXES, *SCAN_SUFFIXES, ".label") or output.is_file():
        raise LidarsegError(f"{output}: for several recordings, the output is a directory")
    if jobs and cluster:
        raise LidarsegError("--jobs is for this computer; a cluster uses all its cores")
    # An invalid model or class name is reported once, not for each recording.
    segmenter = Segmenter(**dict(settings) | {"device": "cpu", "engine": "auto"})
    build_filter_table(template.job, segmenter.classes)
    sources = list(dict.fromkeys(path.expanduser().resolve() for path in inputs))
    jobs = min(jobs or min(count_cores(), _MAX_DEFAULT_JOBS), len(sources))
    default_threads = 1 if cluster else min(max(count_cores() // jobs, 1), _MAX_DEFAULT_THREADS)
    model_paths = {
        key: str(path.expanduser().resolve()) for key, path in get_model_files(settings).items()
    }
    settings = settings.model_copy(
        update={"threads": settings.threads or default_threads, **model_paths}
    )
    tasks = [
        template._replace(source=source, output=output.resolve() / name, settings=settings)
        for source, name in zip(sources, assign_output_names(sources), strict=True)
    ]
    failure_count = 0
    outcomes = run_on_ray(tasks, cluster) if cluster else run_locally(tasks, jobs)
    for number, (task, (scan_count, error_message)) in enumerate(outcomes, 1):
        status = f"{scan_count} scans" if scan_count else "up to date"
        status = f"failed: {error_message}" if error_message else status
        print(f"{number}/{len(tasks)} {task.source}: {status}", file=sys.stderr, flush=True)
        failure_count += bool(error_message)
    if failure_count:
        raise LidarsegError(
            f"{failure_count} of {len(tasks)} recordings failed; the rest are in {output}"
        )
    print(f"Labelled {len(tasks)} recording{'s' * (len(tasks) != 1)}: {output}")
