"""`lidarseg convert`: a recording as a rosbag2 or as a SemanticKITTI sequence."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from lidarseg_ros.cli.common import (
    Columns,
    Input,
    OdomTopic,
    Overwrite,
    Topic,
    run_scan_steps,
    with_settings,
)
from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.settings import SegmenterSettings


@with_settings
def convert(
    settings: SegmenterSettings,
    scans: Input,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A directory; for a bag also a .mcap or .db3.")
    ],
    output_format: Annotated[
        Literal["rosbag2", "semantickitti"] | None,
        typer.Option("--format", help="Unset is rosbag2, or semantickitti with --labels."),
    ] = None,
    labels: Annotated[
        bool, typer.Option("--labels", help="Add the model's labels to the sequence.")
    ] = False,
    topic: Topic = None,
    odom_topic: OdomTopic = None,
    columns: Columns = None,
    overwrite: Overwrite = False,
) -> None:
    """Convert scans, a drive or a recording to a rosbag2, or to a SemanticKITTI sequence.

    The model's settings apply to --labels, and to the poses of a sequence whose input has none.
    """
    from lidarseg_ros.batch.job import BAG_SUFFIXES
    from lidarseg_ros.io.paths import SCAN_SUFFIXES
    from lidarseg_ros.io.recordings import check_no_data_loss, open_recording

    is_sequence = output_format == "semantickitti" or labels
    if labels and output_format == "rosbag2":
        raise LidarsegError("--labels is for a sequence; `lidarseg segment` writes a labelled bag")
    if output.suffix.lower() in (*SCAN_SUFFIXES, *(BAG_SUFFIXES if is_sequence else ())):
        expected = "a directory" if is_sequence else "a directory, a .mcap or a .db3"
        raise LidarsegError(f"{output}: the output must be {expected}")
    recording = open_recording(scans, topic, odom_topic, columns)
    if is_sequence:
        from lidarseg_ros.batch.sequence_output import write_sequence
        from lidarseg_ros.labeller import Labeller
        from lidarseg_ros.segmenter import Segmenter

        steps = write_sequence(
            recording, output, lambda: Labeller(Segmenter(**dict(settings))), labels
        )
    else:
        from lidarseg_ros.batch.bag_output import write_bag

        steps = write_bag(recording, output, overwrite=overwrite)
    run_scan_steps(steps, len(recording), "Converted", output)
    check_no_data_loss(recording.data_losses, output)
