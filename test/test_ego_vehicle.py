from dataclasses import replace

import numpy as np
import pytest

from lidarseg_ros import LidarsegError, Segmenter
from lidarseg_ros.geometry.ground_plane import GroundPlane
from lidarseg_ros.io.scans import read_scan
from lidarseg_ros.sensor.ego_vehicle import EgoVehicleFilter, find_roof_candidates
from lidarseg_ros.simulation.raycast import BOX, CYLINDER, Solid, cast_rays
from lidarseg_ros.simulation.sensors import SENSORS

VEHICLE, PERSON = 1, 30
FLOOR = Solid(BOX, 0, 0, -0.5, 200, 200, 1, 40, 0.2)
ROOF = Solid(BOX, 0, 0, 1.55, 2.4, 1.6, 0.1, VEHICLE, 0.2)
SENSOR = replace(SENSORS["os1-64"], elevations=np.linspace(15, -40, 64), columns=512)
SENSOR_HEIGHT = 2.0


def build_person(x, y, height):
    return Solid(CYLINDER, x, y, height / 2, 0.4, 0.4, height, PERSON, 0.2)


def scan_scene(*solids, seed=0):
    origin = np.array([0, 0, SENSOR_HEIGHT])
    return cast_rays(np.array([FLOOR, *solids], float), SENSOR, origin, 0, 0, seed)


def train_filter(get_solids, step, scan_count=14):
    ego_vehicle = EgoVehicleFilter()
    for index in range(scan_count):
        points, _ = scan_scene(*get_solids(index), seed=index)
        ego_vehicle.update_voxels(
            points, find_roof_candidates(points, GroundPlane(depth=SENSOR_HEIGHT)), step
        )
    return ego_vehicle


@pytest.fixture(scope="module")
def confirmed_filter():
    return train_filter(lambda _: [ROOF], step=0.5)


@pytest.mark.parametrize("seed", range(40))
def test_figure_outside_footprint_keeps_every_point(confirmed_filter, seed):
    random = np.random.default_rng(seed)
    offsets = random.uniform(-2.5, 2.5, (20, 2))
    outside = offsets[(np.abs(offsets) > [1.2 + 0.25, 0.8 + 0.25]).any(axis=1)][:3]
    people = [build_person(x, y, random.uniform(0.8, 2)) for x, y in outside]
    points, labels = scan_scene(ROOF, *people, seed=seed)
    assert not EgoVehicleFilter().mask_points(points).any()
    removed = labels[confirmed_filter.mask_points(points)]
    assert (removed == VEHICLE).all()
    assert len(removed) > 0.97 * np.sum(labels == VEHICLE)


@pytest.mark.parametrize(
    "solids",
    [
        [ROOF, build_person(0, 1.3, 1.7)],
        [ROOF, build_person(0, 2.2, 1.3)],
        [build_person(0.6 * np.cos(a), 0.6 * np.sin(a), 1.75) for a in (0, 2.1, 4.2)],
    ],
    ids=["adult beside car", "child near car", "adults around mast"],
)
def test_people_near_stationary_vehicle_keep_labels(segmenter, solids):
    for index in range(12):
        points, labels = scan_scene(*solids, seed=index)
        result = segmenter(points, np.eye(4), 0.1 * index)
        assert np.sum(labels == PERSON) > 20
        assert result.label[labels == PERSON].all()


@pytest.mark.parametrize("seed", range(16))
def test_people_who_keep_pace_are_never_removed(seed):
    """Their flat tops may be level with the roof, and 10 cm from its edge."""
    random = np.random.default_rng(seed)
    gap, side = random.uniform(0.1, 0.5), random.choice([-1, 1])
    height = 1.6 if seed % 2 else random.uniform(1.2, 1.95)
    positions = [(x, side * (1.0 + gap)) for x in random.uniform(-0.8, 0) + np.array([0, 0.55])]
    solids = [ROOF, *(build_person(x, y, height) for x, y in [*positions, (1.4 + gap, 0)])]
    points, labels = scan_scene(*solids)
    removed = labels[train_filter(lambda _: solids, step=0.5).mask_points(points)]
    assert set(removed) == {VEHICLE} and len(removed) > 0.9 * np.sum(labels == VEHICLE)


def test_crowd_around_a_moving_mast_is_not_removed():
    crowd = [build_person(0.55 * np.cos(a), 0.55 * np.sin(a), 1.8) for a in np.arange(6) * 1.047]
    assert not train_filter(lambda _: crowd, step=0.5).mask_points(scan_scene(*crowd)[0]).any()


@pytest.mark.parametrize("yaw", [0, 2])
def test_footprint_removes_exactly_the_points_above_it(yaw):
    points, labels = scan_scene(ROOF, build_person(0, 1.1, 1.7))
    base = np.eye(4)  # 1 m behind the sensor, on the ground
    base[:3, 3] = -1, 0, -SENSOR_HEIGHT
    turn = np.eye(4)
    turn[:2, :2] = [[np.cos(yaw), -np.sin(yaw)], [np.sin(yaw), np.cos(yaw)]]
    points[:, :3] = points[:, :3] @ turn[:3, :3].T
    footprint = "[[2.25, 0.85], [2.25, -0.85], [-0.25, -0.85], [-0.25, 0.85]]"
    result = Segmenter(device="cpu", footprint=footprint)(points, base=turn @ base)
    np.testing.assert_array_equal(result.label == 0, labels == VEHICLE)


@pytest.mark.parametrize("footprint", ["[[1, 1], [1, -1]]", "[[1, 1], [1], [0, 0]]", "a", []])
def test_invalid_footprint_error_names_the_setting(footprint):
    with pytest.raises(LidarsegError, match="footprint"):
        Segmenter(footprint=footprint)


def test_wall_along_path_is_not_removed():
    wall = Solid(BOX, 0, 1.6, 0.9, 100, 0.2, 1.8, 50, 0.2)
    points, labels = scan_scene(ROOF, wall)
    removed = train_filter(lambda _: [ROOF, wall], step=0.5).mask_points(points)
    assert set(labels[removed]) == {VEHICLE}


def test_person_walking_past_is_not_removed():
    ego_vehicle = train_filter(lambda i: [ROOF, build_person(1 - 0.1 * i, 1.3, 1.7)], step=0.5)
    points, labels = scan_scene(ROOF, build_person(-0.3, 1.3, 1.7))
    assert set(labels[ego_vehicle.mask_points(points)]) == {VEHICLE}


def test_segmenter_removes_roof_after_travel_and_after_stopping():
    segmenter, pose, shares = Segmenter(device="cpu"), np.eye(4), []
    for index in range(16):
        pose[0, 3] = 0.5 * min(index, 13)
        points, labels = scan_scene(ROOF, seed=index)
        shares.append(np.mean(segmenter(points, pose, 0.1 * index).label[labels == VEHICLE] == 0))
    assert max(shares[:10]) == 0 and min(shares[12:]) > 0.97


def test_nuscenes_vehicle_is_removed_after_travel(data):
    directory, ego_vehicle = data / "nuscenes/sequences/0001", EgoVehicleFilter()
    for path in sorted(directory.glob("velodyne/*.bin")):
        points = read_scan(path)
        ego_vehicle.update_voxels(
            points, find_roof_candidates(points, GroundPlane(depth=1.84)), 0.5
        )
    labels = np.fromfile(directory / "labels" / f"{path.stem}.label", "<u4")
    removed = labels[ego_vehicle.mask_points(points)]
    assert np.isin(removed, [0, 31]).all()
    assert np.sum(removed == 31) > 0.8 * np.sum(labels == 31)
