"""`lidarseg adapt`: fine-tunes the model on a drive that needs no labels."""

from pathlib import Path
from typing import Annotated

import typer

from lidarseg_ros.cli.common import Columns, Input, OdomTopic, Topic, track_progress, with_settings
from lidarseg_ros.cli.train import print_comparison
from lidarseg_ros.errors import LidarsegError, require_extra
from lidarseg_ros.settings import SegmenterSettings


@with_settings
def adapt(
    settings: SegmenterSettings,
    scans: Input,
    output: Annotated[Path, typer.Option("--output", "-o", help="The run's directory.")],
    labels: Annotated[
        Path | None,
        typer.Option(help="A directory of .label files for some scans; unset is SCANS/labels."),
    ] = None,
    teacher: Annotated[
        Path | None, typer.Option(help="A model file that labels the drive instead of --model.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="Training steps.")] = 300,
    topic: Topic = None,
    odom_topic: OdomTopic = None,
    columns: Columns = None,
) -> None:
    """Adapt the model to a drive, and write OUTPUT/model.onnx. The same command resumes.

    --model names the starting weights, a .safetensors file. The other settings apply to labelling.
    """
    from lidarseg_ros.io.recordings import check_no_data_loss, open_recording
    from lidarseg_ros.runtime.allocator import configure_allocator

    recording = open_recording(scans, topic, odom_topic, columns)
    with require_extra("train", "adapting"):
        from lidarseg_ros.adaptation.run import AdaptationJob, adapt_model

    configure_allocator(trim_threshold=1 << 30)
    if labels is None and any(scans.glob("labels/*.label")):
        labels = scans / "labels"
    job = AdaptationJob(recording, settings, labels, teacher, steps)
    comparison = adapt_model(job, output, track_progress)
    print_comparison(comparison)
    if comparison and comparison.is_worse:
        raise LidarsegError(
            f"adapting makes the model worse on your held-out labels, so {output / 'model.onnx'} "
            "was not written; keep the starting model"
        )
    print(f"Saved {output / 'model.onnx'}")
    check_no_data_loss(recording.data_losses, output)
