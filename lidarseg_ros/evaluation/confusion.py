"""Per-point IoU, by the rules of the SemanticKITTI benchmark."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from lidarseg_ros.model.classes import UNLABELLED, SemanticClass, get_class_indices

BAND_EDGES = (0, 10, 20, 30, 50)  # metres
BANDS = [*(f"{near}-{far} m" for near, far in pairwise(BAND_EDGES)), f"{BAND_EDGES[-1]}+ m"]


class ConfusionMatrix:
    """Point counts (distance band, true class, predicted class or none).

    Points whose true label is not in `classes` are ignored. A predicted label that is not in
    `classes` is a false negative.
    """

    def __init__(self, classes: Sequence[SemanticClass]) -> None:
        self.classes = classes
        self.counts = np.zeros((len(BANDS), len(classes), len(classes) + 1), np.int64)

    def add(self, points: np.ndarray, truth: np.ndarray, predicted: np.ndarray) -> None:
        """Count `points` (N, 3+), in metres in the cloud's frame, by their label ids (N,)."""
        true, predicted_classes = (
            get_class_indices(truth, self.classes),
            get_class_indices(predicted, self.classes),
        )
        predicted_classes[predicted_classes == UNLABELLED] = len(self.classes)
        distance = np.sqrt(np.einsum("ij,ij->i", points[:, :3], points[:, :3]))
        band = np.searchsorted(BAND_EDGES[1:], distance, "right")
        is_labelled = true != UNLABELLED
        cells = np.ravel_multi_index(
            (band[is_labelled], true[is_labelled], predicted_classes[is_labelled]),
            self.counts.shape,
        )
        self.counts += np.bincount(cells, minlength=self.counts.size).reshape(self.counts.shape)

    def get_matrix(self, band: int | None = None) -> np.ndarray:
        """Return the counts (true class, predicted class or none) of one band, or of all."""
        return self.counts.sum(axis=0) if band is None else self.counts[band]

    def compute_iou(self, band: int | None = None) -> np.ndarray:
        """Return each class's IoU in percent; NaN for a class without true points."""
        matrix = self.get_matrix(band)
        intersections, true_counts = np.diag(matrix), matrix.sum(axis=1)
        unions = true_counts + matrix.sum(axis=0)[:-1] - intersections
        return np.where(true_counts > 0, 100 * intersections / np.maximum(unions, 1), np.nan)

    def compute_mean_iou(self, band: int | None = None) -> float:
        iou = self.compute_iou(band)
        return float(np.nanmean(iou)) if np.isfinite(iou).any() else float("nan")

    def merge_classes(self, names: Sequence[str], macro_indices: np.ndarray) -> "ConfusionMatrix":
        """Return the matrix of the macro classes `names`, given each class's index among them."""
        merged = ConfusionMatrix(
            [self.classes[0].model_copy(update={"name": name}) for name in names]
        )
        row_map, column_map = (
            np.eye(len(names) + 1, dtype=int)[m] for m in (macro_indices, [*macro_indices, -1])
        )
        merged.counts = row_map[:, :-1].T @ self.counts @ column_map
        return merged

    def compute_fairness(self, macro_indices: np.ndarray) -> float:
        """Return the mean over macro classes of Jain's index of the recalls; 1 if all are equal."""
        true = self.get_matrix().sum(axis=1)
        recall, macro_indices = (
            np.diag(self.get_matrix())[true > 0] / true[true > 0],
            macro_indices[true > 0],
        )
        groups = [recall[macro_indices == group] + 1e-9 for group in np.unique(macro_indices)]
        return float(np.mean([r.sum() ** 2 / (len(r) * (r**2).sum()) for r in groups]))

    def compute_accuracy(self) -> float:
        return float(100 * np.trace(self.get_matrix()) / max(self.counts.sum(), 1))
