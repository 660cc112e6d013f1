"""The ground stage, on simulated scans and with deliberately wrong predictions."""

import numpy as np
import pytest
from ground_scenes import (
    BUILDING,
    CAR,
    FENCE,
    OTHER_OBJECT,
    OUTLIER,
    PERSON,
    POLE,
    ROAD,
    SENSOR_NAMES,
    SIDEWALK,
    TERRAIN,
    build_box,
    build_ramp,
    compute_true_heights,
    separate_obstacles,
    simulate_scan,
)

from lidarseg_ros.model.class_table import ClassTable
from lidarseg_ros.model.classes import (
    NUSCENES,
    SEMANTIC_KITTI,
    SEMANTIC_KITTI_OBJECTS,
    SemanticClass,
    get_obstacle_ids,
)
from lidarseg_ros.simulation.people import build_posed_person
from lidarseg_ros.simulation.raycast import CYLINDER, Solid, transform_solids


@pytest.mark.parametrize("sensor", SENSOR_NAMES)
@pytest.mark.parametrize("shape", ["brick", "pallet", "tyre", "box", "person"])
def test_low_obstacle_predicted_as_road_becomes_other_object(sensor, shape):
    solids = {
        "brick": [build_box(0, 0, (0.3, 0.3, 0.15))],
        "pallet": [build_box(0, 0, (1.2, 0.8, 0.15))],
        "tyre": [build_box(0, 0, (0.7, 0.7, 0.22))._replace(shape=CYLINDER)],
        "box": [build_box(0, 0, (0.5, 0.5, 0.4))],
        "person": build_posed_person(np.random.default_rng(1), "lying"),
    }[shape]
    angles = np.linspace(0, 2 * np.pi, 10, endpoint=False)
    centres = np.linspace(5, 9, 10)[:, None] * np.c_[np.cos(angles), np.sin(angles)]
    scene = [s for x, y in centres for s in transform_solids(solids, x, x, y)]
    points, truth = simulate_scan(sensor, *scene)
    label = separate_obstacles(points, ROAD, classes=SEMANTIC_KITTI).label
    is_raised = (truth != ROAD) & (compute_true_heights(sensor, points) > 0.08)
    masks = [is_raised & (np.linalg.norm(points[:, :2] - c, axis=1) < 1.3) for c in centres]
    recalls = [np.mean(label[mask] == OTHER_OBJECT) for mask in masks if mask.sum() >= 5]
    assert len(recalls) >= 3 and np.mean(np.array(recalls) > 0.2) >= 0.8
    assert np.mean(label[truth == ROAD] != ROAD) < 0.001


GROUND_FEATURES = {
    "kerb": [build_box(0, 24, (200, 40, 0.15), SIDEWALK)],
    "traffic island": [build_box(10, 2, (12, 1.2, 0.13), SIDEWALK)],
    "speed bump": [
        Solid(CYLINDER, 7, 0, 0, 0.2, 0.9, 7, ROAD, 0.3, pitch=np.pi / 2, yaw=np.pi / 2)
    ],
    "ramp": [build_ramp(8, 0.2)],
    "grass": [build_box(0, 24, (200, 40, 0.15), TERRAIN, depth=0.4)],
}


@pytest.mark.parametrize("sensor", SENSOR_NAMES)
@pytest.mark.parametrize("feature", GROUND_FEATURES)
def test_ground_feature_stays_ground(sensor, feature):
    points, truth = simulate_scan(sensor, *GROUND_FEATURES[feature])
    result = separate_obstacles(points, truth, max_step=0.17)
    label, obstacle = result.label, result.obstacle
    is_feature = compute_true_heights(sensor, points) > 0.04
    assert is_feature.sum() > 20
    if feature in ("speed bump", "ramp"):
        assert obstacle[label == truth].mean() < 0.001
    assert np.mean(label[is_feature] == truth[is_feature]) > 0.98


@pytest.mark.parametrize("tilt", [0.0, 0.3])
def test_height_is_measured_from_the_local_surface(tilt):
    pole = build_box(15, 1, (0.2, 0.2, 3), POLE)
    points, truth = simulate_scan("hdl64", build_ramp(10, 0.1), pole)
    expected = compute_true_heights("hdl64", points) - 0.1 * np.maximum(points[:, 0] - 10, 0)
    is_near = np.hypot(points[:, 0], points[:, 1]) < 18
    cos, sin = np.cos(tilt), np.sin(tilt)
    rotation = np.array([[1, 0, 0, 0], [0, cos, sin, 0], [0, -sin, cos, 0], [0, 0, 0, 1]], "f4")
    errors = np.abs(separate_obstacles(points @ rotation, truth).height - expected)
    assert np.quantile(errors[(truth == ROAD) & is_near], 0.99) < 0.05
    assert errors[truth == POLE].max() < 0.06


def test_reflections_under_the_road_do_not_lower_the_surface():
    points, truth = simulate_scan("hdl64")
    is_reflected = (np.abs(points[:, 0] - 7) < 1) & (np.abs(points[:, 1]) < 1)
    points = points * np.where(is_reflected, 2, 1).astype(np.float32)[:, None]
    labels = separate_obstacles(points, truth)
    assert np.abs(labels.height[~is_reflected]).max() < 0.05
    assert np.all(labels.label == ROAD) and not labels.obstacle.any()


def test_height_step_at_the_seam_of_a_sweep_is_not_an_obstacle():
    points, truth = simulate_scan("hdl64")
    points = points.copy()
    points[:, 2] += (
        0.12 * np.clip(1 - points[:, 1] / 2, 0, 1) * (points[:, 1] > 0) * (points[:, 0] < 0)
    )
    assert np.all(separate_obstacles(points, truth).label == ROAD)


ROOM = (
    *(build_box(x, 0, (1, 30, 3), BUILDING) for x in (-12, 12)),
    *(build_box(0, y, (30, 1, 3), BUILDING) for y in (-9, 9)),
    build_box(0, 0, (30, 30, 1), BUILDING, base=2.4),
    build_box(3.5, 0, (1.0, 3.0, 0.05), base=0.7),
)


@pytest.mark.parametrize("sensor", ["vlp16", "os1-64", "ringless"])
def test_ceiling_and_table_predicted_as_ground_are_obstacles(sensor):
    points, truth = simulate_scan(sensor, *ROOM)
    label = separate_obstacles(points, SIDEWALK).label
    assert np.all(label[compute_true_heights(sensor, points) > 0.65] == OTHER_OBJECT)
    assert np.mean(label[truth == ROAD] == SIDEWALK) > 0.99


@pytest.mark.parametrize("sensor", ["vlp16", "os1-64"])
def test_floor_predicted_as_solid_is_ground(sensor):
    points, truth = simulate_scan(sensor, *ROOM)
    is_obstacle = np.isin(
        separate_obstacles(points, BUILDING).label, get_obstacle_ids(SEMANTIC_KITTI_OBJECTS)
    )
    assert np.mean(is_obstacle[truth == ROAD]) < 0.2
    assert np.all(is_obstacle[compute_true_heights(sensor, points) > 0.06])


@pytest.mark.parametrize(
    ("predicted", "expected"), [(CAR, ROAD), (PERSON, PERSON), (OTHER_OBJECT, OTHER_OBJECT)]
)
def test_patch_on_the_surface_returns_to_ground_unless_it_may_be_low(predicted, expected):
    points, truth = simulate_scan("hdl64")
    is_patch = np.linalg.norm(points[:, :2] - [8, 0], axis=1) < 0.5
    label = separate_obstacles(points, np.where(is_patch, predicted, truth), second=ROAD).label
    assert np.all(label[np.linalg.norm(points[:, :2] - [8, 0], axis=1) < 0.35] == expected)


@pytest.mark.parametrize("sensor", SENSOR_NAMES)
def test_solid_things_predicted_as_noise_get_their_second_class(sensor):
    person = transform_solids(build_posed_person(np.random.default_rng(0), "standing"), 0, 0, 6)
    pole, car = build_box(9, 0, (0.08, 0.08, 3), POLE), build_box(-9, 0, (4, 2, 1.4), CAR)
    points, truth = simulate_scan(
        sensor, pole, car, build_box(0, -7, (9, 0.1, 1.5), FENCE), *person
    )
    random = np.random.default_rng(0)
    is_returned = (truth != CAR) | (random.random(len(truth)) < 0.15)  # dark paint
    points, truth = points[is_returned], truth[is_returned]
    is_snow = random.random(len(truth)) < 0.01
    points[is_snow] *= random.uniform(0.2, 0.8, (is_snow.sum(), 1)).astype(np.float32)
    predicted = np.where(is_snow | (truth != ROAD), OUTLIER, ROAD)
    label = separate_obstacles(points, predicted, second=truth).label
    for class_id in (POLE, CAR, FENCE, PERSON):
        assert np.mean(label[~is_snow & (truth == class_id)] == class_id) > 0.85
    assert np.mean(label[is_snow] == OUTLIER) > 0.9


def test_implausible_geometry_has_neither_ground_nor_noise():
    points, _ = simulate_scan("vlp16")
    predicted = np.resize([ROAD, TERRAIN, OUTLIER, CAR], len(points))
    label = separate_obstacles(points, predicted, is_plausible=False).label
    assert set(label) == {CAR, OTHER_OBJECT}


def test_raised_point_takes_a_likely_solid_class_and_its_conditional_probability():
    points, truth = simulate_scan("hdl64", build_box(8, 0, (0.5, 0.5, 0.4)))
    labels = separate_obstacles(points, ROAD, second=PERSON)
    is_raised = (truth != ROAD) & (compute_true_heights("hdl64", points) > 0.1)
    assert np.all(labels.label[is_raised] == PERSON)
    assert labels.probability[is_raised] == pytest.approx(0.2 / 0.25, abs=0.01)


def build_class(class_id, name, also=()):
    return SemanticClass(id=class_id, name=name, colour="#000000", also=also)


@pytest.mark.parametrize(
    ("classes", "expected_id"),
    [
        (NUSCENES, 99),
        ([build_class(24, "road"), build_class(99, "cone", also=(100,))], 101),
        ([build_class(7, "other-object"), build_class(24, "floor")], 7),
        ([build_class(24, "ground")], 99),
    ],
)
def test_other_object_has_a_free_id(classes, expected_id):
    points, _ = simulate_scan("hdl32", build_box(8, 0, (0.5, 0.5, 0.4)))
    assert set(separate_obstacles(points, 24, classes=classes).label) == {24, expected_id}
    entries = ClassTable(classes).classes
    assert [entry.id for entry in entries if entry.name == "other-object"] == [expected_id]


def test_model_without_ground_classes_keeps_its_labels_and_gets_heights():
    classes = (build_class(1, "background"), build_class(2, "car"))
    points, _ = simulate_scan("hdl64", build_ramp(10, 0.1))
    labels = separate_obstacles(points, 1, classes=classes)
    assert ClassTable(classes).classes == classes
    assert np.all(labels.label == 1)
    assert (
        np.quantile(np.abs(labels.height[np.hypot(points[:, 0], points[:, 1]) < 18]), 0.99) < 0.05
    )


@pytest.mark.parametrize("count", [0, 1, 5, 3000])
def test_random_and_invalid_points_have_finite_heights(count):
    random = np.random.default_rng(count)
    points = (random.normal(size=(count, 4)) * 10 ** random.uniform(-3, 4, (count, 1))).astype("f4")
    points[1::7, 0], points[2::7, 2], points[3::7], points[4::7, :2] = np.nan, np.inf, 0, 0
    labels = separate_obstacles(points, random.choice([OUTLIER, CAR, ROAD, TERRAIN], count))
    assert labels.height.dtype == np.float32 and np.isfinite(labels.height).all()
    assert not labels.height[labels.label == 0].any()
    assert np.array_equal(labels.probability > 0, labels.label > 0)
    assert np.all(labels.probability <= 1)
