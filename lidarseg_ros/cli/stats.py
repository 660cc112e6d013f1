"""`lidarseg stats`: counts and plots the scans, points and classes of datasets."""

from pathlib import Path
from typing import Annotated

import typer

from lidarseg_ros.cli.common import Overwrite, print_table, track_progress
from lidarseg_ros.errors import require_extra


def stats(
    data: Annotated[list[Path], typer.Argument(help="Labelled datasets or sequences.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The plot.")] = Path("stats.png"),
    config: Annotated[
        Path | None, typer.Option(help="A recipe whose classes to count; unset is SemanticKITTI's.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Count and plot scans, points and classes per sequence."""
    import numpy as np

    from lidarseg_ros.io.datasets import find_labelled_scans
    from lidarseg_ros.io.overwrite import check_output
    from lidarseg_ros.model.classes import SEMANTIC_KITTI, get_class_indices
    from lidarseg_ros.training.config import read_config

    with require_extra("train", "stats"):
        from lidarseg_ros.visualisation.plots import SequenceCounts, plot_dataset

    check_output(output, overwrite)
    classes = read_config(config).model.classes if config else SEMANTIC_KITTI
    sequences: dict[str, SequenceCounts] = {}
    for scan in track_progress(
        [scan for path in data for scan in find_labelled_scans(path)], "Counting"
    ):
        indices = get_class_indices(scan.read_labels(), classes) % (len(classes) + 1)
        scans, points = sequences.get(scan.sequence, (0, 0))
        points = points + np.bincount(indices, minlength=len(classes) + 1)
        sequences[scan.sequence] = SequenceCounts(scans + 1, points)
    print_table(
        ["sequence", "scans", "points"],
        [[name, f"{scans:,}", f"{points.sum():,}"] for name, (scans, points) in sequences.items()],
    )
    totals = np.sum([counts.points for counts in sequences.values()], axis=0)
    names = [*(entry.name for entry in classes), "unlabelled"]
    print_table(["class", "points"], [[n, f"{t:,}"] for n, t in zip(names, totals, strict=True)])
    plot_dataset(sequences, classes, output)
    print(f"Saved {output}")
