"""`lidarseg view`: shows scans, objects and the map in Rerun."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from lidarseg_ros.cli.common import (
    Columns,
    Input,
    OdomTopic,
    Overwrite,
    Topic,
    track_progress,
    with_settings,
)
from lidarseg_ros.cli.map_ import VoxelSize
from lidarseg_ros.errors import LidarsegError, require_extra
from lidarseg_ros.settings import SegmenterSettings


@with_settings
def view(
    settings: SegmenterSettings,
    scans: Input,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="An .rrd to save, instead of a window.")
    ] = None,
    start: Annotated[int, typer.Option(min=0, help="The first scan, from 0.")] = 0,
    count: Annotated[int | None, typer.Option(min=1, help="Scans to show; unset is all.")] = None,
    voxel_size: VoxelSize = 0.2,
    overwrite: Overwrite = False,
    topic: Topic = None,
    odom_topic: OdomTopic = None,
    columns: Columns = None,
) -> None:
    """Show labelled scans, tracked objects and the map in Rerun, or save them as an .rrd."""
    from lidarseg_ros.io.atomic import commit_output, stage_output
    from lidarseg_ros.io.overwrite import check_output
    from lidarseg_ros.io.recordings import check_no_data_loss, open_recording
    from lidarseg_ros.labeller import Labeller
    from lidarseg_ros.mapping.drive import LabelledDrive
    from lidarseg_ros.mapping.hindsight import HindsightMap
    from lidarseg_ros.segmenter import Segmenter

    with require_extra("view", "lidarseg view"):
        from lidarseg_ros.visualisation.viewer import check_display, open_viewer, save_recording

    recording = open_recording(scans, topic, odom_topic, columns)
    if output is None:
        check_display()
    elif output.suffix != ".rrd":
        raise LidarsegError(f"{output}: the suffix of a Rerun recording must be .rrd")
    else:
        check_output(output, overwrite, recording.files)
    end = min(start + (count or len(recording)), len(recording))
    if start >= end:
        raise LidarsegError(f"--start {start}: {scans} has fewer than {start + 1} scans")
    labeller = Labeller(Segmenter(**dict(settings)))
    with stage_output(output) if output else _stage_temporary_file() as path:
        drive, objects = LabelledDrive(labeller, path.parent, start), {}
        selected = track_progress(islice(recording, start, end), "Labelling", end - start)
        for number, scan in enumerate(selected, start):
            if labelled := drive.add_scan(scan):
                result = labelled[0]
                objects[number] = result.objects
        parts = drive.split_into_parts()
        maps = (HindsightMap(drive, part, voxel_size, track_progress) for part in parts)
        save_recording(path, drive, maps, objects)
        if output:
            check_output(output, overwrite)  # it may have appeared since
            commit_output(path, output)
            print(f"Saved {output}")
        else:
            open_viewer(path)
    check_no_data_loss(recording.data_losses, output or Path("the viewer"))


@contextmanager
def _stage_temporary_file() -> Iterator[Path]:
    from lidarseg_ros.io.temporary import create_temporary_directory

    with create_temporary_directory() as directory:
        yield directory / "drive.rrd"
