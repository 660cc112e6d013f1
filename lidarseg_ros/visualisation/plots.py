"""Plots of scores and of datasets."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from lidarseg_ros.errors import wrap_errors
from lidarseg_ros.evaluation.confusion import ConfusionMatrix
from lidarseg_ros.io.atomic import write_atomically
from lidarseg_ros.io.overwrite import SIGNATURE
from lidarseg_ros.model.classes import SemanticClass

_plain_text = rc_context({"text.parse_math": False})  # a $ in a class name is literal


class SequenceCounts(NamedTuple):
    """The scan count of a sequence, and its point counts (classes + 1,)."""

    scans: int
    points: np.ndarray  # of each class, then unlabelled


@_plain_text
def plot_confusion(confusion: ConfusionMatrix, path: Path) -> None:
    names, matrix = [entry.name for entry in confusion.classes], confusion.get_matrix()
    percentages = 100 * matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
    figure = Figure((9, 8), layout="constrained")
    axes = figure.add_subplot(xlabel="predicted", ylabel="true", title="Percent of each true class")
    axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100)
    axes.set_xticks(range(len(names) + 1), [*names, "none"], rotation=90)
    axes.set_yticks(range(len(names)), names)
    for row, column in np.argwhere(percentages >= 1):
        percent = percentages[row, column]
        colour = "white" if percent > 50 else "black"
        axes.text(column, row, f"{percent:.0f}", ha="center", va="center", color=colour, size=8)
    _save_figure(figure, path)


@_plain_text
def plot_dataset(
    sequences: Mapping[str, SequenceCounts], classes: Sequence[SemanticClass], path: Path
) -> None:
    names = list(sequences)
    points = np.array([counts.points for counts in sequences.values()])
    figure = Figure((13, min(max(5, 0.25 * len(names)), 200)), layout="constrained")
    scans, totals, fractions = figure.subplots(1, 3, sharey=True, width_ratios=[1, 1, 3])
    scans.barh(names, [counts.scans for counts in sequences.values()])
    totals.barh(names, points.sum(axis=1) / 1e6)
    percent = 100 * points / np.maximum(points.sum(axis=1, keepdims=True), 1)
    styles = [*((entry.name, entry.colour) for entry in classes), ("unlabelled", "black")]
    for width, end, (name, colour) in zip(percent.T, percent.cumsum(axis=1).T, styles, strict=True):
        fractions.barh(names, width, left=end - width, label=name, color=colour, ec="grey", lw=0.3)
    scans.set(xlabel="scans", ylabel="sequence")
    scans.invert_yaxis()
    totals.set(xlabel="million points")
    fractions.set(xlabel="percent of points", xlim=(0, 100))
    figure.legend(loc="outside right upper")
    _save_figure(figure, path)


def _save_figure(figure: Figure, path: Path) -> None:
    image_format = path.suffix[1:].lower() or "png"
    options: dict[str, Any] = {}
    if image_format in ("png", "pdf", "svg", "ps", "eps"):
        options["metadata"] = {"Creator": SIGNATURE}
    elif image_format in ("jpg", "jpeg"):
        options["pil_kwargs"] = {"comment": SIGNATURE}
    with wrap_errors(path), write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format=image_format, **options)
