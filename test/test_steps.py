"""Obstacles from geometry whatever the class, the floor of a room, and `model=geometric`."""

import numpy as np
import pytest
from ground_scenes import (
    BUILDING,
    CAR,
    OTHER_OBJECT,
    OUTLIER,
    PERSON,
    ROAD,
    TERRAIN,
    build_box,
    build_ramp,
    compute_true_heights,
    separate_obstacles,
    simulate_scan,
)

from lidarseg_ros import Segmenter
from lidarseg_ros.geometry.transforms import build_translation
from lidarseg_ros.io.recordings import open_recording
from lidarseg_ros.simulation.drive import drive
from lidarseg_ros.simulation.sensors import SENSORS

OTHER_GROUND, VEHICLES = 49, (10, 13, 18, 20)


def get_marked_lane_points(points, result):
    return points[result.obstacle & (np.abs(points[:, 1]) < 0.5) & (points[:, 0] > 0)]


@pytest.mark.parametrize("sensor", ["hdl64", "hdl32", "os1-64"])
@pytest.mark.parametrize("rise", [0.14, 0.18])
def test_stairs_predicted_as_terrain_are_obstacles(sensor, rise):
    stairs = [build_box(8 + 0.14 * n, 0, (2 - 0.28 * n, 3, rise * (n + 1))) for n in range(6)]
    points, _ = simulate_scan(sensor, *stairs)
    obstacle, heights = (
        separate_obstacles(points, TERRAIN).obstacle,
        compute_true_heights(sensor, points),
    )
    assert obstacle[heights > 0.3].mean() > 0.85
    assert obstacle[points[:, 0] < 6.5].mean() < 0.001


@pytest.mark.parametrize(
    ("sensor", "height", "x", "step"),
    [
        ("hdl64", 1.7, 6, 0.3),
        ("hdl64", 1.7, 6, -1.2),
        ("hdl32", 0.5, 2, 0.12),
        ("hdl32", 0.6, 2.5, -0.17),
        ("vlp16", 0.5, 3, 0.12),
        ("vlp16", 0.5, 2.8, -0.3),
    ],
)
def test_edge_beyond_max_step_is_an_obstacle_and_a_drop_keeps_its_class(sensor, height, x, step):
    level = build_box(x + 75, 0, (150, 300, 9), ROAD, base=step - 9)
    points, _ = simulate_scan(sensor, level, height=height, road_end=x)
    result = separate_obstacles(points, ROAD)
    marked = get_marked_lane_points(points, result)
    assert len(np.unique(marked[np.abs(marked[:, 0] - x) < 0.75, 1] // 0.25)) == 4
    assert marked[:, 0].min() > x - 0.75
    assert step > 0 or np.all(result.label[result.obstacle] == ROAD)


@pytest.mark.parametrize(
    ("height", "max_step", "is_expected"),
    [(1.7, None, False), (1.7, 0.05, True), (0.5, 0.2, False)],
)
def test_kerb_stops_only_a_robot_with_a_lower_max_step(height, max_step, is_expected):
    points, _ = simulate_scan("hdl64", build_box(80, 0, (150, 300, 0.12), ROAD), height=height)
    result = separate_obstacles(points, ROAD, max_step=max_step)
    assert bool(len(get_marked_lane_points(points, result))) == is_expected


@pytest.mark.parametrize("gradient", [0.08, 0.2])
def test_ramp_is_free_for_a_low_robot(gradient):
    points, _ = simulate_scan("hdl32", build_ramp(2, gradient), height=0.5)
    assert not len(get_marked_lane_points(points, separate_obstacles(points, ROAD)))


def test_car_mirrored_in_a_wet_road_adds_no_obstacle():
    car, mirrored = (build_box(10, 0, (4, 1.8, 1.4), CAR, base=base) for base in (0, -1.4))
    points, truth = simulate_scan("hdl64", car)
    points, height = points.copy(), SENSORS["hdl64"].height
    scales = (mirrored.x - 2) / points[:, 0]  # along each ray, to the plane of the car's rear
    hits = points[:, :3] * scales[:, None]
    is_mirrored = (
        (truth == ROAD) & (scales > 1) & (abs(hits[:, 1]) < 0.9) & (hits[:, 2] > -height - 1.4)
    )
    points[is_mirrored, :3] = hits[is_mirrored]
    result = separate_obstacles(points, np.where(is_mirrored, CAR, truth))
    assert not result.obstacle[(truth == ROAD) & ~is_mirrored].any()
    assert not result.obstacle[is_mirrored & (points[:, 2] < -height - 0.35)].any()


@pytest.mark.parametrize(
    "distance, width, height, flake_count",
    [
        (5, 0.06, 1.0, 0),
        (6, 0.05, 0.8, 0),
        (7, 0.04, 1.2, 0),
        (8, 0.06, 0.6, 0),
        (5, 0.06, 1.0, 300),
    ],
)
def test_pipe_that_points_at_the_sensor_is_no_noise(distance, width, height, flake_count):
    points, truth = simulate_scan("hdl64", build_box(distance, 0, (2, width, width), base=height))
    is_pipe, random = truth != ROAD, np.random.default_rng(0)
    flakes = random.choice(np.flatnonzero(points[:, 0] < -4), flake_count, replace=False)
    points[flakes, :3] *= random.uniform(0.2, 0.6, (flake_count, 1))
    label = np.where(is_pipe, OUTLIER, ROAD)
    label[flakes] = OUTLIER
    result = separate_obstacles(points, label)
    assert result.obstacle[is_pipe].mean() > 0.8
    assert result.obstacle[flakes].sum() <= 0.1 * flake_count


def simulate_room(sensor, height):
    walls = [build_box(x, 0, (1, 9, 3), BUILDING) for x in (-2.5, 2.9)]
    walls += [build_box(0, y, (9, 1, 3), BUILDING) for y in (-2.2, 2.6)]
    return simulate_scan(
        sensor, *walls, build_box(0, 0, (9, 9, 1), BUILDING, base=2.5), height=height
    )


def test_hidden_floor_gives_a_warning_unless_tf_gives_its_height():
    points, truth = simulate_room("vlp16", 1.1)
    assert not np.any(truth == ROAD)
    result = Segmenter(device="cpu")(points)
    assert "floor is not in view" in result.warnings[0]
    assert not np.isin(result.label, VEHICLES).any() and result.obstacle.mean() > 0.95
    result = Segmenter(device="cpu")(points, base=build_translation(np.array([0, 0, -1.1])))
    assert not result.warnings
    assert np.abs(result.height - (points[:, 2] + 1.1)).max() < 0.05


def test_coarse_intensity_is_treated_as_none(segmenter, simulated):
    points = simulated[0].points.copy()
    points[:, 3] = points[:, 3] > 0.4
    label = segmenter(points).label
    segmenter.reset()
    assert np.array_equal(label, segmenter(points * np.float32([1, 1, 1, 0])).label)


@pytest.mark.parametrize("sensor", ["hdl64", "vlp16"])
def test_geometric_model_separates_the_ground_without_weights(sensor, monkeypatch):
    monkeypatch.setattr("onnxruntime.InferenceSession", None)
    segmenter = Segmenter("geometric")
    assert [entry.id for entry in segmenter.classes] == [OTHER_GROUND, OTHER_OBJECT]
    for scan in drive(SENSORS[sensor], 4, seed=7):
        result = segmenter(scan.points, stamp=scan.stamp)
    truth = scan.labels & 0xFFFF
    assert result.obstacle[truth == ROAD].mean() < 0.01
    assert result.obstacle[np.isin(truth, (CAR, PERSON, BUILDING))].mean() > 0.93
    assert len(segmenter.get_map().label)


def test_real_room_has_neither_vehicle_boxes_nor_precipitation(data, segmenter):
    for scan in open_recording(data / "recordings/vlp16-packets"):
        result = segmenter(scan.points, stamp=scan.stamp, ring=scan.ring)
        assert OUTLIER not in result.label and np.isin(result.label, VEHICLES).mean() < 0.03
        assert not any(tracked.label in VEHICLES for tracked in result.objects)
