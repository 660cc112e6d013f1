"""`lidarseg map`: builds the static semantic map of a drive."""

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
from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.settings import SegmenterSettings

_MIN_VOXEL_SIZE, _MAX_VOXEL_SIZE = 0.02, 5.0  # metres


def _check_voxel_size(value: float) -> float:
    if not _MIN_VOXEL_SIZE <= value <= _MAX_VOXEL_SIZE:
        raise LidarsegError(
            f"--voxel-size {value:g}: must be from {_MIN_VOXEL_SIZE:g} to {_MAX_VOXEL_SIZE:g} m"
        )
    return value


VoxelSize = Annotated[
    float, typer.Option(callback=_check_voxel_size, help="Metres; a map point for each voxel.")
]


@with_settings
def map_(
    settings: SegmenterSettings,
    scans: Input,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .pcd, .ply, .las or .laz.")],
    voxel_size: VoxelSize = 0.1,
    overwrite: Overwrite = False,
    topic: Topic = None,
    odom_topic: OdomTopic = None,
    columns: Columns = None,
) -> None:
    """Write a labelled map without what moved, and beside it the trajectory in TUM format.

    Stretches that no poses relate to each other are written as separate parts.
    """
    from lidarseg_ros.io.atomic import stage_output
    from lidarseg_ros.io.recordings import check_no_data_loss, open_recording
    from lidarseg_ros.labeller import Labeller
    from lidarseg_ros.mapping.drive import LabelledDrive
    from lidarseg_ros.mapping.hindsight import HindsightMap
    from lidarseg_ros.mapping.output import check_map_output, write_maps
    from lidarseg_ros.segmenter import Segmenter

    recording = open_recording(scans, topic, odom_topic, columns)
    check_map_output(output, overwrite, recording.files)
    labeller = Labeller(Segmenter(**dict(settings)))
    with stage_output(output) as staged_path:  # not in TMPDIR, which may be in memory
        drive = LabelledDrive(labeller, staged_path.parent)
        for scan in track_progress(recording, "Labelling", len(recording)):
            drive.add_scan(scan)
        parts = drive.split_into_parts()
        maps = (HindsightMap(drive, part, voxel_size, track_progress) for part in parts)
        lines = write_maps(output, maps, drive.classes, overwrite, recording.files)
    print(*lines, sep="\n")
    check_no_data_loss(recording.data_losses, output)
