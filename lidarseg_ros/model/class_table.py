"""What the pipeline's stages need to know of each class of a model."""

from collections.abc import Sequence
from itertools import count

import numpy as np

from lidarseg_ros.model.classes import OTHER_OBJECT, SemanticClass, get_group_ids, get_obstacle_ids

# Categories. Those from PAVED on are ground.
INVALID, NOISE, SOLID, PAVED, VEGETATED = range(5)
# Kinds of solid things. Those after OTHER are road users.
OTHER, VEHICLE, CYCLE, PEDESTRIAN = range(4)
# Groups, as bits. A class is transient unless it is known to be ground or a fixed structure.
_GROUND, _STRUCTURES, _VEHICLES, _PEOPLE, _NOISE, _UNKNOWN = (1 << bit for bit in range(6))
_TRANSIENT = _VEHICLES | _PEOPLE | _NOISE | _UNKNOWN

CLASS_DTYPE = np.dtype(
    [
        ("id", np.uint32),
        ("category", np.uint8),
        ("kind", np.uint8),
        ("group", np.int32),
        ("excluded_groups", np.int32),  # whose votes in the map cannot overrule this class
        ("is_transient", np.bool_),
        ("is_person", np.bool_),  # a pedestrian or a rider
        ("is_plant", np.bool_),  # grass or vegetation, whose border is gradual
        ("may_be_flat", np.bool_),  # it keeps its label even if it is level with the ground
        ("min_size", np.float64, (3,)),  # metres; length, width and height of a completed box
        ("max_size", np.float64, (2,)),  # metres; length and width that merged fragments may span
        ("speed_sigma", np.float64),  # m/s, of a new track
        ("acceleration_density", np.float64),  # m²/s³, the Kalman filter's process noise
    ],
    align=True,
)
_PRIORS = {  # the last four fields of `CLASS_DTYPE`
    OTHER: ((0.3, 0.3, 0.3), (5.5, 2.3), 5.0, 2.0),
    VEHICLE: ((4.3, 1.8, 1.4), (18.0, 3.0), 10.0, 2.0),
    CYCLE: ((1.7, 0.6, 1.0), (2.3, 1.1), 4.0, 1.5),
    PEDESTRIAN: ((0.5, 0.5, 0.8), (1.3, 1.3), 1.5, 0.4),
}
_MAX_CAR_SIZE = 5.8, 2.4
_CYCLE_NAMES = "bicycle", "bicyclist", "motorcycle", "motorcyclist"
_STRUCTURE_NAMES = "building", "fence", "manmade", "vegetation", "trunk", "pole", "traffic-sign"
_GROUP_BITS = {"ground": _GROUND, "vehicles": _VEHICLES, "people": _PEOPLE, "noise": _NOISE}
_ROAD_USER_VOTE_WEIGHT = 10.0


class ClassTable:
    """`classes` are the model's and, if they need and lack it, `other-object`.

    `rows` has one of `CLASS_DTYPE` for each, and a last one for an invalid point.
    """

    def __init__(self, model_classes: Sequence[SemanticClass]) -> None:
        self.classes = _add_other_object(model_classes)
        rows = [_describe_class(entry) for entry in self.classes]
        self.rows = np.array(
            [*rows, (0, INVALID, OTHER, 0, 0, 0, 0, 0, 0, *_PRIORS[OTHER])], CLASS_DTYPE
        )
        self.ids, self.categories = self.rows["id"].copy(), self.rows["category"].copy()
        self.is_road_user = self.rows["kind"] > OTHER
        self.has_ground = bool(self.categories.max() >= PAVED)
        names = [entry.name for entry in self.classes]
        self.fallback = names.index(OTHER_OBJECT.name) if OTHER_OBJECT.name in names else -1
        vehicles = np.flatnonzero(self.rows["kind"] == VEHICLE)
        generic = [index for index in vehicles if names[index] == "other-vehicle"]
        self.generic_vehicle = [*generic, *vehicles][:1]  # its index; empty without vehicles
        self._vote_weights = np.where(self.is_road_user, _ROAD_USER_VOTE_WEIGHT, 1.0)

    def select_classes(self, votes: np.ndarray) -> np.ndarray:
        """Return the index in `rows` for each row of a cluster's `votes` (K, len(rows)).

        Road users' votes weigh more, since the other classes get votes only from points that were
        selected for their motion or their adjacency.
        """
        return (votes * self._vote_weights).argmax(axis=1)

    def build_category_lookup(self) -> np.ndarray:
        """Return the category of each label id."""
        lookup = np.full(1 << 16, SOLID, np.uint8)
        lookup[self.ids] = self.categories
        return lookup


def _describe_class(entry: SemanticClass) -> tuple:
    name = entry.name.removeprefix("moving-")
    groups = [bit for group, bit in _GROUP_BITS.items() if get_group_ids(group, [entry])]
    group = groups[0] if groups else _STRUCTURES if name in _STRUCTURE_NAMES else _UNKNOWN
    ground = VEGETATED if name in ("terrain", "grass") else PAVED
    category = {_GROUND: ground, _NOISE: NOISE}.get(group, SOLID)
    kind = (
        CYCLE
        if name in _CYCLE_NAMES
        else {_VEHICLES: VEHICLE, _PEOPLE: PEDESTRIAN}.get(group, OTHER)
    )
    excluded = {_GROUND: _TRANSIENT, _STRUCTURES: 0}.get(group, _GROUND)
    # A low person or object can be level with the kerb beside it.
    may_be_flat = group == _PEOPLE or name == OTHER_OBJECT.name
    min_size, max_size, *noise = _PRIORS[kind]
    return (
        *(entry.id, category, kind, group, excluded, bool(group & _TRANSIENT), group == _PEOPLE),
        category == VEGETATED or name == "vegetation",
        *(may_be_flat, min_size, _MAX_CAR_SIZE if name == "car" else max_size, *noise),
    )


def _add_other_object(classes: Sequence[SemanticClass]) -> tuple[SemanticClass, ...]:
    """Append `other-object`, with the first free id from 99, if `classes` can need and lack it."""
    has_only_obstacles = len(get_obstacle_ids(classes)) == len(classes)
    if has_only_obstacles or any(entry.name == OTHER_OBJECT.name for entry in classes):
        return tuple(classes)
    used_ids = {class_id for entry in classes for class_id in (entry.id, *entry.also)}
    free_id = next(class_id for class_id in count(OTHER_OBJECT.id) if class_id not in used_ids)
    return (*classes, OTHER_OBJECT.model_copy(update={"id": free_id}))
