"""The encoding of training targets: exact, coarse and soft labels."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.model.classes import UNLABELLED, SemanticClass, get_class_indices

# A target is an int32. Bits 0-15, as int16, are its row of `Targets.members`, or `UNLABELLED`.
# A soft label also has its second class in bits 16-23, and that class's share in bits 24-29.
SECOND_CLASS_SHIFT, SECOND_CLASS_MASK = 16, 0xFF
SHARE_SHIFT, SHARE_MASK, SHARE_SCALE = 24, 0x3F, 126
NOISY_FLAG = 1 << 30  # the label is a model's prediction


class Scan(NamedTuple):
    """A training scan."""

    points: np.ndarray  # (N, 4) float32 x, y, z in metres in the ray frame, and intensity
    targets: np.ndarray  # (N,) int32


Window = list[tuple[Scan, np.ndarray]]  # consecutive scans, each with its 4x4 pose


def look_up_targets(table: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the targets of `labels` from a .label file, by a table of `Targets.build_table`."""
    return table.take(labels.astype(np.uint16)).astype(np.int32)


def get_target_rows(targets: np.ndarray) -> np.ndarray:
    """Return each target's row of `Targets.members`, or `UNLABELLED`."""
    return targets.astype(np.int16)


def encode_soft_targets(probabilities: np.ndarray) -> np.ndarray:
    """Return targets (N,) with the two best classes of `probabilities` (N, classes <= 256).

    A row of zeros is unlabelled.
    """
    rows, remaining = np.arange(len(probabilities)), probabilities.copy()
    best = remaining.argmax(axis=1)
    remaining[rows, best] = 0
    second = remaining.argmax(axis=1)
    total = probabilities[rows, best] + remaining[rows, second]
    share = np.rint(SHARE_SCALE * remaining[rows, second] / np.maximum(total, 1e-30))
    targets = best | second << SECOND_CLASS_SHIFT | share.astype(np.int64) << SHARE_SHIFT
    return np.where(total > 0, targets, UNLABELLED).astype(np.int32)


class Targets:
    """A target is a set of classes: first each class alone, then the coarse labels met so far."""

    def __init__(self, classes: Sequence[SemanticClass]) -> None:
        self._classes = classes
        self._sets = [frozenset([entry.name]) for entry in classes]

    def build_table(self, labels: Mapping[int, str | list[str]] | None) -> np.ndarray:
        """The target of each id. Without `labels`, the ids are the model's own."""
        if labels is None:
            return get_class_indices(np.arange(1 << 16), self._classes)
        table = np.full(1 << 16, UNLABELLED, np.int16)
        for label, names in labels.items():
            requested = frozenset([names] if isinstance(names, str) else names)
            for name in requested - {entry.name for entry in self._classes}:
                raise LidarsegError(f"labels: {name!r} is not one of the model's classes")
            if requested and requested not in self._sets:
                self._sets.append(requested)
            table[label] = self._sets.index(requested) if requested else UNLABELLED
        return table

    def build_row_mask(self, names: Collection[str]) -> np.ndarray:
        """For each target row, whether all its classes are in `names`; False at rows -2 and -1."""
        return np.array([*(classes <= set(names) for classes in self._sets), False, False])

    def build_exclusion_mask(self, names: Collection[str]) -> np.ndarray:
        """As `build_row_mask`, for the rows that have none of `names`."""
        return self.build_row_mask({entry.name for entry in self._classes} - set(names))

    @property
    def members(self) -> np.ndarray:
        """(targets, classes): 1 where a class satisfies a target."""
        return np.array([[float(c.name in names) for c in self._classes] for names in self._sets])
