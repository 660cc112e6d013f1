"""Class names, ids and groups."""

import pytest

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.model.classes import (
    NUSCENES,
    SEMANTIC_KITTI_MOVING,
    SEMANTIC_KITTI_OBJECTS,
    SemanticClass,
    get_class_ids,
    get_obstacle_ids,
)


@pytest.mark.parametrize(
    ("names", "classes", "expected"),
    [
        (["ground"], SEMANTIC_KITTI_OBJECTS, [40, 44, 48, 49, 72]),
        (["ground"], NUSCENES, [24, 25, 26, 27]),
        (["vehicles"], NUSCENES, [14, 16, 17, 18, 21, 22, 23]),
        (["people"], SEMANTIC_KITTI_MOVING, [30, 31, 32, 253, 254, 255]),
        (["pole", "30", "people"], SEMANTIC_KITTI_OBJECTS, [80, 30, 31, 32]),
    ],
)
def test_groups_expand_to_class_ids(names, classes, expected):
    assert get_class_ids(names, classes) == expected


def test_class_name_takes_precedence_over_group_name():
    classes = [*NUSCENES, SemanticClass(id=70, name="people", colour="#000000")]
    assert get_class_ids(["people"], classes) == [70]


def test_unknown_name_and_empty_group_are_errors():
    with pytest.raises(LidarsegError, match="vehicles"):
        get_class_ids(["vehicels"], NUSCENES)
    with pytest.raises(LidarsegError, match="no class of the group 'ground'"):
        get_class_ids(["ground"], NUSCENES[:3])


def test_obstacles_are_neither_ground_nor_noise():
    all_ids = {entry.id for entry in SEMANTIC_KITTI_OBJECTS}
    assert all_ids - set(get_obstacle_ids(SEMANTIC_KITTI_OBJECTS)) == {1, 40, 44, 48, 49, 72}
