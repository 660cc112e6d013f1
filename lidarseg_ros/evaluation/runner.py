"""Evaluation of a model, or of stored labels, on labelled sequences."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lidarseg_ros.evaluation.benchmark_classes import select_benchmark_classes
from lidarseg_ros.evaluation.confusion import ConfusionMatrix
from lidarseg_ros.evaluation.temporal_metrics import CalibrationMetric, FlickerMetric
from lidarseg_ros.io.datasets import LabelledScan, group_by_sequence, read_sequence_frames
from lidarseg_ros.io.scans import Scan
from lidarseg_ros.labeller import Labeller
from lidarseg_ros.model.classes import SemanticClass, get_class_indices
from lidarseg_ros.segmenter import Segmenter


class EvaluationSample(NamedTuple):
    """A scan of N points with its pose, and its true label ids (N,)."""

    files: LabelledScan
    scan: Scan
    truth: np.ndarray
    starts_sequence: bool


def read_samples(scans: Iterable[LabelledScan]) -> Iterator[EvaluationSample]:
    for sequence in group_by_sequence(scans):
        for files, frame in zip(sequence, read_sequence_frames(sequence), strict=True):
            yield EvaluationSample(files, frame.read(), files.read_labels(), files is sequence[0])


class Evaluation:
    """Accumulates the metrics over `classes`, and each scan's latency in `seconds`."""

    def __init__(self, classes: Sequence[SemanticClass]) -> None:
        self.confusion, self.flicker = ConfusionMatrix(classes), FlickerMetric()
        self.calibration = CalibrationMetric()
        self.seconds: list[float] = []

    def score_labeller(self, sample: EvaluationSample, labeller: Labeller) -> None:
        if sample.starts_sequence:
            labeller.segmenter.reset()
        result = labeller(sample.scan)
        self.score_labels(sample, result.label, result.probability)
        self.seconds.append(sum(result.seconds.values()))

    def score_labels(
        self, sample: EvaluationSample, labels: np.ndarray, probability: np.ndarray | None = None
    ) -> None:
        """Add the predicted label ids (N,), and their `probability` (N,) if it is known."""
        points, classes = sample.scan.points, self.confusion.classes
        true, predicted = (get_class_indices(ids, classes) for ids in (sample.truth, labels))
        if sample.starts_sequence:
            self.flicker.reset()
        self.confusion.add(points, sample.truth, labels)
        self.flicker.add(points, true, predicted, sample.scan.pose)
        if probability is not None:
            self.calibration.add(true, predicted, probability)


def evaluate_segmenter(segmenter: Segmenter, scans: Iterable[LabelledScan]) -> Evaluation:
    """Score the benchmark's classes; any other prediction is a false negative."""
    evaluation = Evaluation(select_benchmark_classes(segmenter.metadata.classes))
    labeller = Labeller(segmenter)
    for sample in read_samples(scans):
        evaluation.score_labeller(sample, labeller)
    return evaluation
