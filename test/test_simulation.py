from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial import cKDTree

from lidarseg_ros.model.classes import SEMANTIC_KITTI
from lidarseg_ros.simulation.drive import drive
from lidarseg_ros.simulation.indoor import build_interior
from lidarseg_ros.simulation.obstacles import build_stairs
from lidarseg_ros.simulation.people import build_posed_person
from lidarseg_ros.simulation.raycast import (
    BOX,
    CYLINDER,
    ELLIPSOID,
    Solid,
    cast_rays,
    compute_unit_matrices,
)
from lidarseg_ros.simulation.scene_objects import LABEL_IDS, build_articulated_lorry
from lidarseg_ros.simulation.sensors import SENSORS, TRAINING_SENSORS
from lidarseg_ros.simulation.street import build_motorway, build_street, build_traffic


@pytest.mark.parametrize("shape", [BOX, CYLINDER, ELLIPSOID])
@pytest.mark.parametrize("seed", range(4))
def test_points_lie_on_the_solid_where_it_is_at_that_time(shape, seed):
    bearing, heading = np.random.default_rng(seed).uniform(-np.pi, np.pi, 2)
    centre = np.array([8 * np.cos(bearing), 8 * np.sin(bearing), 0])
    solid = Solid(shape, centre[0] - 6, centre[1], 0, 2, 2, 2, 10, 0.5, speed=3)
    points, _ = cast_rays(
        np.array([solid], float), SENSORS["os1-64"], np.zeros(3), heading, 2, seed
    )
    flat = (points[:, 0] + 1j * points[:, 1]) * np.exp(1j * heading)
    local = np.c_[flat.real, flat.imag, points[:, 2]] - centre
    radius = {
        BOX: np.abs(local).max(axis=1),
        CYLINDER: np.hypot(local[:, 0], local[:, 1]),
        ELLIPSOID: np.linalg.norm(local, axis=1),
    }[shape]
    assert len(points) > 500
    np.testing.assert_allclose(radius, 1, atol=0.05)


def test_poses_align_static_points(simulated):
    first, last = (
        s.points[np.isin(s.labels & 0xFFFF, [71, 80]), :3] @ s.pose[:3, :3].T + s.pose[:3, 3]
        for s in (simulated[0], simulated[-1])
    )
    assert np.median(cKDTree(first).query(last)[0]) < 0.1


def test_a_seed_repeats_its_drive():
    first, again, other = (next(drive(SENSORS["vlp16"], 1, seed)).points for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_a_long_street_has_every_class():
    labels = Solid(*build_street(0, 2000, np.random.default_rng(0)).T).label.astype(int) & 0xFFFF
    assert set(labels) == {entry.id for entry in SEMANTIC_KITTI}


def test_only_moving_objects_get_moving_ids():
    sensor = SENSORS["os1-64"]
    still, moving = (next(drive(sensor, 1, 2, 10, build_traffic, ids)) for ids in (False, True))
    changed = still.labels != moving.labels
    assert set(still.labels[changed] & 0xFFFF) == {10} and 10 in moving.labels & 0xFFFF
    assert set(moving.labels[changed] - still.labels[changed]) == {252 - 10}


def test_rotated_cylinder_lies_along_its_yaw():
    log = Solid(CYLINDER, 8, 0, 0, 1, 1, 6, 99, 0.5, pitch=np.pi / 2, yaw=np.pi / 2)
    points, _ = cast_rays(np.array([log], float), SENSORS["os1-64"], np.zeros(3), 0, 0, 0)
    np.testing.assert_allclose(np.hypot(points[:, 0] - 8, points[:, 2]), 0.5, atol=0.05)
    assert np.ptp(points[:, 1]) > 5.8


@pytest.mark.parametrize(
    ("pose", "minimum", "maximum"),
    [("standing", 1.5, 1.9), ("crouching", 0.7, 1.3), ("sitting", 0.7, 1.4), ("lying", 0.2, 0.6)],
)
def test_median_height_of_a_pose(pose, minimum, maximum):
    random, heights = np.random.default_rng(0), []
    for _ in range(30):
        solids = np.array(build_posed_person(random, pose))
        heights.append((Solid(*solids.T).z + compute_unit_matrices(solids)[1][:, 2]).max())
    assert minimum < np.median(heights) < maximum


def test_interior_is_enclosed_and_furnished():
    sensor = replace(SENSORS["vlp16"], height=0.5)
    result = next(drive(sensor, 1, 1, build=build_interior))
    assert set(result.labels & 0xFFFF) == {30, 48, 50, 99}
    assert len(result.points) > 0.95 * sensor.columns * len(sensor.elevations)


def test_training_sensors_have_their_fields_of_view():
    forward, stacked = (
        next(drive(TRAINING_SENSORS[name], 1)).points
        for name in ("forward-ringless", "stacked-vlp32")
    )
    assert np.degrees(np.abs(np.arctan2(forward[:, 1], forward[:, 0])).max()) == pytest.approx(
        45, abs=0.1
    )
    assert np.degrees(np.arctan2(stacked[:, 2], np.hypot(*stacked[:, :2].T)).max()) > 20


def compute_bounds(solids):
    """Return the minimum and the maximum corner (N, 3) of each solid."""
    rows = np.array(solids, float)
    fields, half_extents = Solid(*rows.T), compute_unit_matrices(rows)[1]
    centres = np.c_[fields.x, fields.y, fields.z]
    return centres - half_extents, centres + half_extents


@pytest.mark.parametrize("seed", range(5))
def test_articulated_lorry_stands_on_the_ground_and_has_a_legal_size(seed):
    solids = build_articulated_lorry(np.random.default_rng(seed))
    lower, upper = compute_bounds(solids)
    length, width, height = upper.max(axis=0) - lower.min(axis=0)
    assert 12 <= length <= 18.2 and width == pytest.approx(2.55) and 3.3 <= height <= 4.1
    assert lower[:, 2].min() == pytest.approx(0)
    assert {solid.label for solid in solids} == {LABEL_IDS["truck"]}


@pytest.mark.parametrize("seed", range(5))
def test_stairs_rise_evenly_along_x(seed):
    lower, upper = compute_bounds(build_stairs(np.random.default_rng(seed)))
    tread, rise = lower[1, 0] - lower[0, 0], upper[0, 2]
    assert 3 <= len(lower) <= 12 and 0.25 <= tread <= 0.38 and 0.13 <= rise <= 0.2
    np.testing.assert_allclose(np.diff(lower[:, 0]), tread)
    np.testing.assert_allclose(lower[:, 2], rise * np.arange(len(lower)), atol=1e-9)
    np.testing.assert_allclose(upper[:, 0], upper[0, 0])


def test_motorway_has_guard_rails_and_heavy_vehicles_beside_a_free_lane():
    visible_ids = set()
    for seed in range(6):
        scan = next(drive(SENSORS["vlp16"], 1, seed, build=build_motorway))
        labels, lateral = scan.labels & 0xFFFF, scan.points[:, :3] @ scan.pose[1, :3]
        assert set(labels[np.abs(lateral) < 1.2]) == {LABEL_IDS["road"]}
        assert set(np.sign(lateral[labels == LABEL_IDS["fence"]])) == {-1, 1}
        visible_ids.update(labels)
    assert {LABEL_IDS[name] for name in ("car", "truck", "other-vehicle")} <= visible_ids
