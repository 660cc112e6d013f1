"""The tables of `lidarseg compare`: the metrics of each run, and their statistics over seeds."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lidarseg_ros.evaluation.benchmark_classes import (
    MacroClasses,
    restrict_macro_classes,
)
from lidarseg_ros.evaluation.runner import evaluate_segmenter
from lidarseg_ros.inference.engine import has_temporal_network
from lidarseg_ros.inference.loading import load_engine
from lidarseg_ros.io.datasets import LabelledScan
from lidarseg_ros.model.classes import get_macro_indices
from lidarseg_ros.segmenter import Segmenter
from lidarseg_ros.settings import SegmenterSettings

METRIC_DECIMALS = {"mIoU": 1, "macro mIoU": 1, "fairness": 3, "flicker %": 1, "median ms": 1}


class RunMetrics(NamedTuple):
    """One table row. Rows with an equal `experiment` differ only in their run's seed."""

    name: str
    experiment: Hashable
    values: tuple[float, ...]  # in the order of `METRIC_DECIMALS`


def evaluate_run(
    model: Path,
    scans: Sequence[LabelledScan],
    macro_classes: MacroClasses,
    device: str,
    with_bayes: bool,
) -> dict[str, tuple[float, ...]]:
    """Return the metrics of `model`, and of it with the Bayes filter, by their row name's suffix.

    A temporal network always gets its history. The filter is not applied to recurrent units.
    """
    engine = load_engine(SegmenterSettings.model_validate({"model": str(model), "device": "cpu"}))
    modes = {"": "convlstm" if has_temporal_network(engine) else "none"}
    if with_bayes and not engine.metadata.memory:
        modes[" + Bayes filter"] = "bayes"
    metrics: dict[str, tuple[float, ...]] = {}
    for suffix, temporal in modes.items():
        evaluation = evaluate_segmenter(Segmenter(model, temporal, device), scans)
        confusion = evaluation.confusion
        groups = restrict_macro_classes(macro_classes, confusion.classes)
        names, macro_indices = get_macro_indices(confusion.classes, groups)
        metrics[suffix] = (
            confusion.compute_mean_iou(),
            confusion.merge_classes(names, macro_indices).compute_mean_iou(),
            confusion.compute_fairness(macro_indices),
            evaluation.flicker.compute_percent(),
            1000 * float(np.median(evaluation.seconds)),
        )
    return metrics


def format_runs(runs: Sequence[RunMetrics]) -> list[list[str]]:
    """Return a row for each run."""
    return [[run.name, *_format_values(run.values)] for run in runs]


def format_seed_statistics(runs: Sequence[RunMetrics]) -> list[list[str]]:
    """Return a row of mean ± sample standard deviation for each experiment with several runs."""
    experiments = defaultdict(list)
    for run in runs:
        experiments[run.experiment].append(run)
    rows = []
    for group in experiments.values():
        if len(group) > 1:
            values = np.array([run.values for run in group])
            means, deviations = map(_format_values, (values.mean(0), values.std(0, ddof=1)))
            cells = map(" ± ".join, zip(means, deviations, strict=True))
            rows.append([", ".join(run.name for run in group), *cells])
    return rows


def _format_values(values: Iterable[float]) -> list[str]:
    decimal_counts = METRIC_DECIMALS.values()
    return [f"{value:.{count}f}" for value, count in zip(values, decimal_counts, strict=True)]
