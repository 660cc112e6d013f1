"""Class lists: ids, names and colours."""

from collections.abc import Mapping, Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.validation import StrictModel, format_unknown_name

LabelId = Annotated[int, Field(gt=0, lt=1 << 16)]
UNLABELLED = -1


class SemanticClass(StrictModel):
    """One output class of a model. `colour` is #RRGGBB."""

    id: LabelId
    name: str
    colour: str = Field(pattern="^#[0-9a-fA-F]{6}$")
    also: tuple[LabelId, ...] = ()  # further ids in label files that count as this class


def get_class_indices(labels: np.ndarray, classes: Sequence[SemanticClass]) -> np.ndarray:
    """Return each label's index in `classes`, or `UNLABELLED`. Instance ids are ignored."""
    table = np.full(1 << 16, UNLABELLED, np.int16)
    for index, entry in enumerate(classes):
        table[[entry.id, *entry.also]] = index
    return table.take(labels.astype(np.uint16))


def get_class_ids(names: Sequence[str], classes: Sequence[SemanticClass]) -> list[int]:
    """Return the ids of `names`, each a class name, a class id or a key of `CLASS_GROUPS`.

    A class's name takes precedence over a group's.
    """
    known = {group: get_group_ids(group, classes) for group in CLASS_GROUPS}
    known |= {key: [entry.id] for entry in classes for key in (entry.name, str(entry.id))}
    for name in names:
        if name not in known:
            raise LidarsegError(format_unknown_name("class", name, known))
        if not known[name]:
            members = ", ".join(CLASS_GROUPS[name])
            raise LidarsegError(f"the model has no class of the group {name!r} ({members})")
    return list(dict.fromkeys(class_id for name in names for class_id in known[name]))


def get_group_ids(group: str, classes: Sequence[SemanticClass]) -> list[int]:
    """Return the ids of those `classes` that, moving or not, are in `CLASS_GROUPS[group]`."""
    return [c.id for c in classes if c.name.removeprefix("moving-") in CLASS_GROUPS[group]]


def get_obstacle_ids(classes: Sequence[SemanticClass]) -> list[int]:
    """Return the ids of those `classes` that are neither ground nor noise. 0 is never one."""
    excluded = get_group_ids("ground", classes) + get_group_ids("noise", classes)
    return [entry.id for entry in classes if entry.id not in excluded]


def get_macro_indices(
    classes: Sequence[SemanticClass], groups: Mapping[str, Sequence[str]] | None
) -> tuple[list[str], np.ndarray]:
    """Return the macro classes' names, and the index among them of each of `classes`.

    A class in no group is its own macro class. `groups` defaults to `MACRO_CLASSES`.
    """
    names = [entry.name for entry in classes]
    members = [name for group in (groups or {}).values() for name in group]
    for name in members:
        if name not in names:
            raise ValueError("macro_classes: " + format_unknown_name("class", name, names))
        if members.count(name) > 1:
            raise ValueError(f"macro_classes: {name!r} is in two of them")
    macro_by_class = {
        name: macro for macro, group in (groups or MACRO_CLASSES).items() for name in group
    }
    if not groups:
        macro_by_class |= {f"moving-{name}": macro for name, macro in macro_by_class.items()}
    class_macros = [macro_by_class.get(name, name) for name in names]
    macros = list(dict.fromkeys(class_macros))
    return macros, np.array([macros.index(macro) for macro in class_macros])


def build_colour_table(classes: Sequence[SemanticClass]) -> np.ndarray:
    """Return 0x00RRGGBB by label id; black for ids that are not in `classes`."""
    table = np.zeros(1 << 16, np.uint32)
    for entry in classes:
        table[[entry.id, *entry.also]] = int(entry.colour[1:], 16)
    return table


SEMANTIC_KITTI = tuple(
    SemanticClass(id=label, name=name, colour=colour, also=also)
    for label, name, colour, also in [
        (10, "car", "#3d8bff", (252,)),
        (11, "bicycle", "#5ff0f0", ()),
        (15, "motorcycle", "#1aa3a3", ()),
        (18, "truck", "#7a4dff", (258,)),
        (20, "other-vehicle", "#a9b8ff", (13, 16, 256, 257, 259)),
        (30, "person", "#ff2d2d", (254,)),
        (31, "bicyclist", "#ff4fd2", (253,)),
        (32, "motorcyclist", "#b01e62", (255,)),
        (40, "road", "#7d7f8c", (60,)),
        (44, "parking", "#c79ac2", ()),
        (48, "sidewalk", "#d9cdb4", ()),
        (49, "other-ground", "#8c5a66", ()),
        (50, "building", "#ffb627", ()),
        (51, "fence", "#e8702a", ()),
        (70, "vegetation", "#1f9e3e", ()),
        (71, "trunk", "#94581f", ()),
        (72, "terrain", "#a4d65e", ()),
        (80, "pole", "#ffffff", ()),
        (81, "traffic-sign", "#fff730", ()),
    ]
)

MACRO_CLASSES = {
    "vehicles": ("car", "bicycle", "motorcycle", "truck", "other-vehicle"),
    "people": ("person", "bicyclist", "motorcyclist"),
    "ground": ("road", "parking", "sidewalk", "other-ground"),
    "structures": ("building", "fence"),
    "nature": ("vegetation", "trunk", "terrain"),
    "street furniture": ("pole", "traffic-sign"),
}

CLASS_GROUPS = {  # what a robot does with a point; `MACRO_CLASSES` is for training
    "ground": (*MACRO_CLASSES["ground"], "terrain", "lane-marking", "ground", "floor", "grass"),
    "vehicles": (*MACRO_CLASSES["vehicles"], "bus", "construction-vehicle", "trailer"),
    "people": MACRO_CLASSES["people"],
    "noise": ("outlier",),
}

_MOVING = [
    (252, "car", "#1c4f9e", ()),
    (253, "bicyclist", "#a8328a", ()),
    (254, "person", "#a31515", ()),
    (255, "motorcyclist", "#6e123d", ()),
    (258, "truck", "#482ba0", ()),
    (259, "other-vehicle", "#6b76ad", (256, 257)),
]
SEMANTIC_KITTI_MOVING = (
    *(c.model_copy(update={"also": tuple(i for i in c.also if i < 252)}) for c in SEMANTIC_KITTI),
    *(
        SemanticClass(id=label, name=f"moving-{name}", colour=colour, also=also)
        for label, name, colour, also in _MOVING
    ),
)
NUSCENES = tuple(  # the 16 classes of its benchmark
    SemanticClass(id=label, name=name, colour=colour, also=also)
    for label, name, colour, also in [
        (9, "barrier", "#e8702a", ()),
        (14, "bicycle", "#5ff0f0", ()),
        (16, "bus", "#a9b8ff", (15,)),
        (17, "car", "#3d8bff", ()),
        (18, "construction-vehicle", "#b01e62", ()),
        (21, "motorcycle", "#1aa3a3", ()),
        (2, "person", "#ff2d2d", (3, 4, 6)),
        (12, "traffic-cone", "#fff730", ()),
        (22, "trailer", "#c79ac2", ()),
        (23, "truck", "#7a4dff", ()),
        (24, "road", "#7d7f8c", ()),
        (25, "other-ground", "#8c5a66", ()),
        (26, "sidewalk", "#d9cdb4", ()),
        (27, "terrain", "#a4d65e", ()),
        (28, "manmade", "#ffb627", ()),
        (30, "vegetation", "#1f9e3e", ()),
    ]
)
OTHER_OBJECT = SemanticClass(id=99, name="other-object", colour="#00ffa0")
SEMANTIC_KITTI_OBJECTS = (
    *SEMANTIC_KITTI,
    OTHER_OBJECT,
    SemanticClass(id=1, name="outlier", colour="#4a4a8a"),
)
CLASS_LISTS = {
    "semantickitti": SEMANTIC_KITTI,
    "semantickitti-objects": SEMANTIC_KITTI_OBJECTS,
    "semantickitti-moving": SEMANTIC_KITTI_MOVING,
    "nuscenes": NUSCENES,
}
