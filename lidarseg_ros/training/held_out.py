"""The scans that fine-tuning holds out, and a model's scores on them before and after."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lidarseg_ros.evaluation.confusion import ConfusionMatrix
from lidarseg_ros.evaluation.runner import read_samples
from lidarseg_ros.io.datasets import LabelledScan, find_labelled_scans
from lidarseg_ros.labeller import Labeller
from lidarseg_ros.model.classes import UNLABELLED, SemanticClass
from lidarseg_ros.segmenter import Segmenter
from lidarseg_ros.training.config import Source, TrainingConfig
from lidarseg_ros.training.targets import Targets, look_up_targets

_MAX_SCORED_SCANS, _MAX_HELD_OUT_SCANS = 200, 20


class HeldOutSet(NamedTuple):
    """Scans to score on. Without `labels`, the `Source.labels` table, their ids are the model's."""

    scans: list[LabelledScan]
    labels: dict[int, str | list[str]] | None = None
    predicted: bool = False


class Comparison(NamedTuple):
    """The single-scan scores of the starting and of the fine-tuned model."""

    before: ConfusionMatrix
    after: ConfusionMatrix
    scan_count: int
    predicted: bool  # whether the labels are a model's

    @property
    def is_worse(self) -> bool:
        """Whether the mIoU, to the one decimal that is printed, has fallen on true labels."""
        before, after = (round(each.compute_mean_iou(), 1) for each in (self.before, self.after))
        return after < before and not self.predicted


def count_held_out_scans(scan_count: int, predicted: bool) -> int:
    """Return a fifth of `scan_count`, or a tenth if `predicted`. One scan is left for training."""
    count = max(scan_count // (10 if predicted else 5), 1)
    return min(count, _MAX_HELD_OUT_SCANS, max(scan_count - 1, 0))


def split_source(
    config: TrainingConfig, source: Source, data: Path
) -> tuple[list[LabelledScan], list[LabelledScan]]:
    """Return the training scans and the held-out scans of `source`.

    Fine-tuning without `validation` holds out the last scans, since neighbours are nearly equal.
    Predicted labels are held out only if no source has true ones.
    """
    scans = [scan for name in source.folders for scan in find_labelled_scans(data / name)]
    has_best_labels = not source.predicted or all(other.predicted for other in config.sources)
    if config.validation or not (config.is_fine_tuning and has_best_labels):
        return scans, []
    end = len(scans) - count_held_out_scans(len(scans), source.predicted)
    return scans[:end], scans[end:]


def limit_scans(scans: list[LabelledScan], run_length: int = 1) -> list[LabelledScan]:
    """Return about `_MAX_SCORED_SCANS` at most, in evenly spaced runs of `run_length` scans."""
    stride = len(scans) // _MAX_SCORED_SCANS + 1
    return [scan for index, scan in enumerate(scans) if index // run_length % stride == 0]


def compare_models(
    config: TrainingConfig, data: Path, before: Path | None, after: Path, device: str
) -> Comparison | None:
    """Score two model files, None being the shipped one. Returns None without held-out labels."""
    validation = [scan for name in config.validation for scan in find_labelled_scans(data / name)]
    sets = [HeldOutSet(limit_scans(validation))] + [
        HeldOutSet(split_source(config, source, data)[1], source.labels, source.predicted)
        for source in config.sources
    ]
    if not (sets := [each for each in sets if each.scans]):
        return None
    with suppress_sensor_logging():
        old, new = (
            _score_model(Segmenter(model, "none", device), sets, config.model.classes)
            for model in (before, after)
        )
    scan_count = sum(len(each.scans) for each in sets)
    return Comparison(old, new, scan_count, sets[0].predicted) if new.counts.any() else None


def _score_model(
    segmenter: Segmenter, sets: list[HeldOutSet], classes: Sequence[SemanticClass]
) -> ConfusionMatrix:
    """Classes are matched by name. A coarse label counts as the prediction if it includes that."""
    scores, labeller, targets = ConfusionMatrix(classes), Labeller(segmenter), Targets(classes)
    names = [entry.name for entry in classes]
    shared = {entry.id: entry.name for entry in segmenter.classes if entry.name in names}
    prediction_table = targets.build_table(shared)
    ids = np.array([*(entry.id for entry in classes), 0])  # `UNLABELLED` indexes the last
    for held_out in sets:
        table, members = targets.build_table(held_out.labels), targets.members
        for sample in read_samples(held_out.scans):
            if sample.starts_sequence:
                labeller.reset()
            predicted = look_up_targets(prediction_table, labeller(sample.scan).label)
            rows = look_up_targets(table, sample.truth)
            is_match = (predicted != UNLABELLED) & (members[rows, predicted] > 0)
            true = np.where(is_match, predicted, members.argmax(axis=1)[rows])
            scores.add(sample.scan.points, ids[true] * (rows != UNLABELLED), ids[predicted])
    return scores


@contextmanager
def suppress_sensor_logging() -> Iterator[None]:
    """Log only warnings, since each `Segmenter` describes the sensor of each sequence."""
    logger = logging.getLogger("lidarseg_ros")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)
