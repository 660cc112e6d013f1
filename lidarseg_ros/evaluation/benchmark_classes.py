"""The classes that a benchmark scores."""

from collections.abc import Mapping, Sequence

from lidarseg_ros.model.classes import SEMANTIC_KITTI, SEMANTIC_KITTI_OBJECTS, SemanticClass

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
