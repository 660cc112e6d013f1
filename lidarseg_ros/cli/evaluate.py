"""`lidarseg evaluate`: scores a model or stored labels, or writes a benchmark submission."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lidarseg_ros.cli.common import Overwrite, print_table, track_progress, with_settings
from lidarseg_ros.errors import LidarsegError, require_extra
from lidarseg_ros.settings import SegmenterSettings

if TYPE_CHECKING:
    from lidarseg_ros.evaluation.confusion import ConfusionMatrix


@with_settings
def evaluate(
    settings: SegmenterSettings,
    data: Annotated[
        list[Path], typer.Argument(help="Labelled sequences; a SemanticKITTI root means 08.")
    ],
    predictions: Annotated[
        Path | None, typer.Option(help="Score the .label files in this directory instead.")
    ] = None,
    confusion: Annotated[Path | None, typer.Option(help="Save a confusion plot here.")] = None,
    submission: Annotated[
        Path | None,
        typer.Option(help="Write this benchmark .zip instead; a dataset root means 11-21."),
    ] = None,
    all_classes: Annotated[
        bool, typer.Option("--all-classes", help="Also score other-object and outlier.")
    ] = False,
    overwrite: Overwrite = False,
) -> None:
    """Score per point, as the SemanticKITTI benchmark does: IoU by class and distance; flicker."""
    from lidarseg_ros.evaluation.benchmark_classes import (
        restrict_macro_classes,
        select_benchmark_classes,
    )
    from lidarseg_ros.evaluation.runner import Evaluation, read_samples
    from lidarseg_ros.io import benchmark
    from lidarseg_ros.io.datasets import LabelledScan, find_labelled_scans
    from lidarseg_ros.io.kitti import read_frames
    from lidarseg_ros.io.overwrite import check_output
    from lidarseg_ros.io.scans import get_label_names
    from lidarseg_ros.labeller import Labeller
    from lidarseg_ros.model.classes import get_macro_indices
    from lidarseg_ros.segmenter import Segmenter

    if submission and all_classes:
        raise LidarsegError("--submission scores nothing: omit --all-classes")
    if output := submission or confusion:
        check_output(output, overwrite)
    segmenter = Segmenter(**dict(settings))
    labeller = Labeller(segmenter)
    if submission:
        directories = {path.resolve() for path in benchmark.select_split(data, benchmark.TEST)}
        drives = {path.name: read_frames(path) for path in sorted(directories)}
        if len(drives) < len(directories):
            raise LidarsegError("--submission: two sequences have the same directory name")
        for frames in drives.values():
            get_label_names(frame.path for frame in frames)  # raises if two scans share a name
        with benchmark.write_submission(submission) as add_labels:
            for name, frames in drives.items():
                segmenter.reset()
                for frame in track_progress(frames, "Labelling"):
                    add_labels(name, frame.path.stem, labeller(frame.read()).packed_labels)
        print(f"Saved {submission}")
        return

    if confusion:
        with require_extra("train", "the confusion plot"):
            from lidarseg_ros.visualisation.plots import plot_confusion
    split = benchmark.select_split(data, benchmark.VALIDATION)
    scans = [scan for directory in split for scan in find_labelled_scans(directory)]
    if predictions and len({scan.points.stem for scan in scans}) < len(scans):
        raise LidarsegError("--predictions: scan names repeat; score one sequence at a time")
    stored = {
        scan: LabelledScan("", scan.points, predictions / f"{scan.points.stem}.label")
        for scan in scans
        if predictions
    }
    metadata = segmenter.metadata
    classes = metadata.classes if all_classes else select_benchmark_classes(metadata.classes)
    evaluation = Evaluation(classes)
    for sample in track_progress(read_samples(scans), "Scoring", len(scans)):
        if stored:
            evaluation.score_labels(sample, stored[sample.files].read_labels())
        else:
            evaluation.score_labeller(sample, labeller)
    scores = evaluation.confusion
    if not scores.counts.any():
        raise LidarsegError("no true label is one of the model's classes")
    _print_scores(scores, len(scans))
    names, macro_indices = get_macro_indices(
        classes, restrict_macro_classes(metadata.macro_classes, classes)
    )
    if len(names) < len(macro_indices):
        macro_scores = scores.merge_classes(names, macro_indices)
        macro_ious = [
            f"{n} {iou:.1f}"
            for n, iou in zip(names, macro_scores.compute_iou(), strict=True)
            if iou >= 0
        ]
        print(
            f"Macro classes: mIoU {macro_scores.compute_mean_iou():.1f} ({', '.join(macro_ious)})"
        )
        print(f"Fairness index {scores.compute_fairness(macro_indices):.3f}")
    for name, percent in [
        ("Flicker", evaluation.flicker.compute_percent()),
        ("Calibration error", evaluation.calibration.compute_percent()),
    ]:
        if not math.isnan(percent):
            print(f"{name} {percent:.1f}%")
    if confusion:
        plot_confusion(scores, confusion)


def _print_scores(scores: "ConfusionMatrix", scan_count: int) -> None:
    from lidarseg_ros.evaluation.confusion import BANDS

    def format_iou(value: float) -> str:
        return "absent" if math.isnan(value) else f"{value:.1f}"

    bands, points = [None, *range(len(BANDS))], scores.get_matrix().sum(axis=1)
    iou = [scores.compute_iou(band) for band in bands]
    rows = [
        [entry.name, f"{points[index]:,}", *(format_iou(column[index]) for column in iou)]
        for index, entry in enumerate(scores.classes)
    ]
    mean = [
        "mean",
        f"{points.sum():,}",
        *(format_iou(scores.compute_mean_iou(band)) for band in bands),
    ]
    print_table(["class", "points", "IoU", *BANDS], [*rows, mean])
    print(
        f"mIoU {scores.compute_mean_iou():.1f} over the {(points > 0).sum()} classes present, "
        f"accuracy {scores.compute_accuracy():.1f}%, {scan_count} scans"
    )
