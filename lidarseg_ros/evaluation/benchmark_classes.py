"""Restriction of the pipeline's output to the classes that a benchmark scores."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from lidarseg_ros.ground.obstacles import ObstacleSeparator
from lidarseg_ros.inference.decoding import PointLabels, PointPrediction
from lidarseg_ros.inference.engine import Engine
from lidarseg_ros.model.classes import SEMANTIC_KITTI, SEMANTIC_KITTI_OBJECTS, SemanticClass
from lidarseg_ros.preprocessing.preprocessor import PreprocessedScan
from lidarseg_ros.segmenter import Segmenter
from lidarseg_ros.settings import SegmenterSettings

MacroClasses = Mapping[str, Sequence[str]] | None
_BENCHMARK_IDS = {entry.id for entry in SEMANTIC_KITTI}
_UNSCORED_IDS = {entry.id for entry in SEMANTIC_KITTI_OBJECTS} - _BENCHMARK_IDS


def select_benchmark_classes(classes: Sequence[SemanticClass]) -> tuple[SemanticClass, ...]:
    """Return `classes`, without other-object and outlier if they include SemanticKITTI's 19."""
    is_semantic_kitti = _BENCHMARK_IDS.issubset(entry.id for entry in classes)
    return tuple(c for c in classes if not (is_semantic_kitti and c.id in _UNSCORED_IDS))


def restrict_macro_classes(groups: MacroClasses, classes: Sequence[SemanticClass]) -> MacroClasses:
    """Return `groups` with only those members that are in `classes`."""
    names = {entry.name for entry in classes}
    return groups and {
        macro: tuple(name for name in members if name in names) for macro, members in groups.items()
    }


class BenchmarkSegmenter(Segmenter):
    """A `Segmenter` that gives each point the best of the model's benchmark classes."""

    def _load_engine(self, settings: SegmenterSettings) -> Engine:
        return _RestrictedEngine(super()._load_engine(settings))

    def _apply_settings(self, settings: SegmenterSettings, log_level: int = logging.INFO) -> None:
        super()._apply_settings(settings, log_level)
        self._stages = self._stages._replace(ground=_RestrictedSeparator(self.metadata.classes))


class _RestrictedEngine:
    """An engine whose metadata and logits have only the benchmark classes."""

    def __init__(self, engine: Engine) -> None:
        classes = select_benchmark_classes(engine.metadata.classes)
        groups = restrict_macro_classes(engine.metadata.macro_classes, classes)
        self._engine, self.device, self.reads = engine, engine.device, engine.reads
        self._indices = [engine.metadata.classes.index(entry) for entry in classes]
        self.metadata = engine.metadata.model_copy(
            update={"classes": classes, "macro_classes": groups}
        )

    def predict_pixel_logits(self, image: np.ndarray) -> np.ndarray:
        return self._engine.predict_pixel_logits(image).take(self._indices, axis=0)

    def predict_recurrent_logits(self, image: np.ndarray, motion: np.ndarray | None) -> np.ndarray:
        return self._engine.predict_recurrent_logits(image, motion).take(self._indices, axis=0)

    def predict_point_logits(self, image: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self._engine.predict_point_logits(image, rows).take(self._indices, axis=1)


class _RestrictedSeparator(ObstacleSeparator):
    """Keeps the predicted class of a point that the ground stage gives any further class."""

    def __init__(self, classes: Sequence[SemanticClass]) -> None:
        self._separator = ObstacleSeparator(classes)
        self.classes = tuple(classes)
        self._allowed_ids = np.array([entry.id for entry in classes], np.uint32)

    def separate_obstacles(
        self, scan: PreprocessedScan, prediction: PointPrediction
    ) -> PointLabels:
        labels = self._separator.separate_obstacles(scan, prediction)
        label, probability = prediction.decode_labels(self._allowed_ids)
        is_allowed = np.isin(labels.label, [0, *self._allowed_ids])
        return labels._replace(
            label=np.where(is_allowed, labels.label, label),
            probability=np.where(is_allowed, labels.probability, probability),
        )

    def reset(self) -> None:
        self._separator.reset()
