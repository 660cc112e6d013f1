"""Clouds from any mounting, in any frame and unit. All scans are simulated."""

import logging
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from lidarseg_ros import LidarsegError
from lidarseg_ros.geometry.poses import build_pose
from lidarseg_ros.inputs import validate_scan
from lidarseg_ros.sensor.calibrator import SensorCalibrator
from lidarseg_ros.settings import SegmenterSettings
from lidarseg_ros.simulation.drive import drive
from lidarseg_ros.simulation.indoor import build_interior
from lidarseg_ros.simulation.raycast import BOX, Solid, cast_rays
from lidarseg_ros.simulation.sensors import TRAINING_SENSORS
from lidarseg_ros.simulation.street import build_street

UP = np.array([0.0, 0, 1])
UTM_POSITION = [456_789.25, 5_428_123.5, 115.0]
GROUND_IDS = [40, 44, 48, 49, 72]


def build_transform(position=(0, 0, 0), roll=0, pitch=0, yaw=0):
    return build_pose(position, Rotation.from_euler("xyz", [roll, pitch, yaw], degrees=True))


def transform_cloud(points, matrix):
    """Return float64 points."""
    return np.c_[points[:, :3] @ matrix[:3, :3].T + matrix[:3, 3], points[:, 3]]


@cache
def simulate_drive(name="hdl32", scan_count=1, seed=3, build=build_street, **changes):
    sensor = replace(TRAINING_SENSORS[name], **{"columns": 900} | changes)
    return list(drive(sensor, scan_count, seed, build=build))


def simulate_room(name, seed):
    return simulate_drive(name, 1, seed, build_interior, height=0.8)[0].points


def simulate_pitched_sensor(pitch):
    """Return a scan whose beams are not level, its labels, and the up direction in its frame."""
    rotation, sensor = build_transform(pitch=pitch)[:3, :3], TRAINING_SENSORS["os1-64"]
    solids = [Solid(*row) for row in build_street(-50, 50, np.random.default_rng(0))]
    pitched = [
        Solid(s.shape, *rotation @ [s.x, s.y, s.z - sensor.height], *s[4:])._replace(
            pitch=s.pitch + np.radians(pitch), yaw=0
        )
        for s in solids
    ]
    return *cast_rays(np.array(pitched), sensor, np.zeros(3), 0, 0, 0), rotation @ UP


class SensorEstimator(SensorCalibrator):
    """Keeps the ray frame and the warnings of the last scan."""

    def __init__(self):
        super().__init__(64, 512, SegmenterSettings())

    def add_scan(self, inputs):
        scan = self.ingest_scan(inputs, None)
        self.rays_from_cloud, self.warnings = scan.rays_from_cloud, scan.warnings


def estimate_sensor(points, estimator=None, **hints):
    estimator = estimator or SensorEstimator()
    estimator.add_scan(validate_scan(points, **hints))
    return estimator


def assert_mounting(estimator, cloud_from_sensor, max_distance=0.3):
    error = estimator.rays_from_cloud @ cloud_from_sensor
    np.testing.assert_allclose(error[:3, :3] @ error[:3, :3].T, np.eye(3), atol=1e-9)
    assert error[2, 2] > np.cos(np.radians(3))
    assert np.linalg.norm(error[:3, 3]) < max_distance
    assert not estimator.warnings and not estimator.changed


@pytest.mark.parametrize(
    "transform",
    [
        build_transform(roll=180),
        build_transform(roll=90),
        build_transform(pitch=45),
        build_transform(pitch=-90),
        build_transform([80, 40, 3], yaw=90),
        build_transform(UTM_POSITION),
    ],
    ids=["inverted", "sideways", "pitched", "vertical", "map", "utm"],
)
def test_labels_and_heights_are_independent_of_frame(segmenter, transform):
    scan = simulate_drive()[0]
    expected = segmenter(scan.points)
    segmenter.reset()
    pose = scan.pose @ np.linalg.inv(transform)
    result = segmenter(transform_cloud(scan.points, transform), pose=pose)
    assert np.mean(result.label == expected.label) > 0.93
    assert np.median(np.abs(result.height - expected.height)) < 0.03
    np.testing.assert_allclose(result.pose, pose, atol=1e-5)
    assert not result.warnings


@pytest.mark.parametrize("seed", range(6))
def test_random_rigid_transform_is_recovered(seed):
    random = np.random.default_rng(seed)
    position = random.normal(0, [0, 5, 500][seed % 3], 3)
    transform = build_pose(position, Rotation.from_quat(random.normal(size=4)))
    points = simulate_drive(["hdl32", "vlp16"][seed % 2])[0].points
    assert_mounting(estimate_sensor(transform_cloud(points, transform)), transform)


def test_search_is_independent_of_point_order():
    points = transform_cloud(simulate_drive()[0].points, build_transform(UTM_POSITION, 70, 20))
    shuffled = np.random.default_rng(0).permutation(points)
    np.testing.assert_array_equal(
        estimate_sensor(points).rays_from_cloud, estimate_sensor(shuffled).rays_from_cloud
    )


@pytest.mark.parametrize("pitch", [30, 45, 90])
def test_pitched_sensor_gets_levelled_view(segmenter, pitch):
    points, labels, up = simulate_pitched_sensor(pitch)
    assert_mounting(estimate_sensor(points), np.linalg.inv(build_transform(pitch=-pitch)))
    result = segmenter(points)
    assert np.mean(np.isin(result.label, GROUND_IDS) == np.isin(labels, GROUND_IDS)) > 0.9
    assert np.median(np.abs(result.height - points[:, :3] @ up - 1.8)) < 0.15


@pytest.mark.parametrize("name", ["vlp16", "os1-64", "ringless", "forward-ringless"])
@pytest.mark.parametrize("seed", range(3))
def test_wall_or_ceiling_is_not_taken_for_floor(name, seed):
    assert_mounting(estimate_sensor(simulate_room(name, seed)), np.eye(4))


@pytest.mark.parametrize("roll", [90, 180])
@pytest.mark.parametrize("seed", range(3))
def test_up_hint_orients_room(roll, seed):
    transform = build_transform(roll=roll)
    points = transform_cloud(simulate_room("vlp16", seed), transform)
    assert_mounting(estimate_sensor(points, up=transform[:3, :3] @ UP), transform)


@pytest.mark.parametrize("roll", [90, 180])
@pytest.mark.parametrize("name", ["vlp16", "os1-64"])
@pytest.mark.parametrize("seed", range(3))
def test_room_without_hint_is_oriented_or_reported_as_ambiguous(caplog, roll, name, seed):
    transform = build_transform(roll=roll)
    estimator = estimate_sensor(transform_cloud(simulate_room(name, seed), transform))
    is_upright = (estimator.rays_from_cloud @ transform)[2, 2] > 0.99
    assert is_upright or "up direction is ambiguous" in caplog.text


def test_only_ambiguous_scan_without_hint_is_reported(caplog):
    walls = [Solid(BOX, x, y, 0, 6, 6, 9, 50, 0.3) for x, y in [(6, 0), (-6, 0), (0, 6), (0, -6)]]
    points, _ = cast_rays(np.array(walls), TRAINING_SENSORS["vlp16"], np.zeros(3), 0, 0, 0)
    estimate_sensor(simulate_drive()[0].points)
    estimate_sensor(points, up=UP)
    assert not caplog.messages
    estimate_sensor(points, estimate_sensor(points))
    assert len(caplog.messages) == 1 and "give TF" in caplog.messages[0]


@pytest.mark.parametrize("hint", ["up", "pose"])
def test_late_hint_orients_room_without_visible_floor(hint):
    walls = [Solid(BOX, x, y, 0, 6, 6, 9, 50, 0.3) for x, y in [(6, 0), (-6, 0), (0, 6), (0, -6)]]
    points, _ = cast_rays(np.array(walls), TRAINING_SENSORS["vlp16"], np.zeros(3), 0, 0, 0)
    estimator = estimate_sensor(points)
    assert_mounting(estimator, np.eye(4))
    inverted = build_transform(roll=180)
    estimate_sensor(points, estimator, **{hint: -UP if hint == "up" else inverted})
    assert estimator.rays_from_cloud[2, 2] == pytest.approx(-1)


@pytest.mark.parametrize(
    "hints",
    [
        {"up": -UP},
        {"up": [1, 0, 0]},
        {"pose": build_transform(roll=180)},
        {"pose": build_transform(roll=90, pitch=-90)},
        {"viewpoint": build_transform([30, -4, 0], yaw=50)},
        {"viewpoint": build_transform(roll=90)},
    ],
)
def test_scan_overrules_wrong_hint(hints):
    assert_mounting(estimate_sensor(simulate_drive()[0].points, **hints), np.eye(4))


def test_identity_viewpoint_is_ignored_in_map_frame():
    transform = build_transform([80, 40, 0])
    points = transform_cloud(simulate_drive()[0].points, transform)
    assert_mounting(estimate_sensor(points, viewpoint=np.eye(4)), transform)


@pytest.mark.parametrize(
    ("name", "start", "has_viewpoint", "max_distance"),
    [
        ("hdl32", [0, 0, 0], False, 0.3),
        ("hdl32", UTM_POSITION, False, 0.3),
        ("ringless", [80, 40, 0], False, 0.7),
        ("ringless", UTM_POSITION, True, 1e-6),
    ],
)
def test_moving_sensor_is_tracked_in_map_frame(name, start, has_viewpoint, max_distance):
    estimator = SensorEstimator()
    for scan in simulate_drive(name, 6):
        pose = build_transform(start, yaw=30) @ scan.pose
        viewpoint = pose if has_viewpoint else None
        estimate_sensor(transform_cloud(scan.points, pose), estimator, viewpoint=viewpoint)
        assert_mounting(estimator, pose, max_distance)


def test_moving_viewpoint_is_ignored_for_sensor_frame_clouds():
    estimator, scans = SensorEstimator(), simulate_drive("hdl32", 6)
    for scan in scans:
        estimate_sensor(scan.points, estimator, viewpoint=np.linalg.inv(scans[0].pose) @ scan.pose)
        assert_mounting(estimator, np.eye(4))


@pytest.mark.parametrize("name", ["ringless", "forward-ringless"])
@pytest.mark.parametrize("frame_height", [0, 0.35])
def test_ringless_sensor_is_located_in_vehicle_frame(name, frame_height):
    transform = build_transform([1, 0, 1.8 - frame_height])
    points = transform_cloud(simulate_drive(name, height=1.8)[0].points, transform)
    estimator = estimate_sensor(points)
    assert_mounting(estimator, transform, max_distance=1.5)
    assert estimator.profile.height == pytest.approx(1.8, abs=0.5)


def test_stacked_sensors_keep_one_profile():
    estimator, transform = SensorEstimator(), build_transform([1.4, 0, 1.5])
    for seed in range(5):
        points = simulate_drive("stacked-vlp32", seed=seed)[0].points
        estimate_sensor(transform_cloud(points, transform), estimator)
        assert_mounting(estimator, transform, max_distance=0.4)


@pytest.mark.parametrize("name", ["hdl32", "forward-ringless"])
@pytest.mark.parametrize(("slope", "roughness"), [(0.35, 0), (-0.25, 0), (0, 0.15)])
def test_hill_or_rough_ground_raises_no_warning(name, slope, roughness):
    x, y, z, intensity = simulate_drive(name)[0].points.T
    z = z + slope * np.maximum(x - 10, 0) + roughness * np.sin(2 * x) * np.sin(3 * y)
    estimator = estimate_sensor(np.c_[x, y, z, intensity])
    assert not estimator.warnings
    assert estimator.rays_from_cloud[2, 2] > np.cos(np.arctan(abs(slope)) + 0.05)


def test_mast_mounted_sensor_finds_ground():
    estimator = estimate_sensor(simulate_drive(height=8.0)[0].points)
    assert estimator.profile.height == pytest.approx(8, abs=0.25)


@pytest.mark.parametrize("position", [[1, 0, 1.8], UTM_POSITION])
def test_zero_filler_gets_label_zero(segmenter, position):
    points = transform_cloud(simulate_drive()[0].points, build_transform(position))
    expected = segmenter(points).label
    segmenter.reset()
    labels = segmenter(np.r_[points, np.zeros_like(points)]).label
    np.testing.assert_array_equal(labels, np.r_[expected, np.zeros_like(expected)])


@pytest.mark.parametrize("factor", [100, 1000])
@pytest.mark.parametrize("is_indoors", [False, True])
def test_other_unit_raises_on_every_scan(factor, is_indoors):
    points = simulate_room("os1-64", 0) if is_indoors else simulate_drive()[0].points
    for estimator in (SensorEstimator(), estimate_sensor(points)):
        for _ in range(2):
            with pytest.raises(LidarsegError, match="centimetres or millimetres"):
                estimate_sensor(points * [factor, factor, factor, 1], estimator)
        assert_mounting(estimate_sensor(points, estimator), np.eye(4))


def test_utm_coordinates_in_float32_raise():
    points = transform_cloud(simulate_drive()[0].points, build_transform(UTM_POSITION))
    with pytest.raises(LidarsegError, match=r"float32, which resolves 0\.5 m"):
        validate_scan(points.astype(np.float32))


@pytest.mark.parametrize(
    ("points", "cause"),
    [
        (np.full((5000, 4), np.nan), "NaN"),
        (np.zeros((5000, 4)), r"(0, 0, 0)"),
        (np.zeros((0, 4)), "no points"),
        (np.random.default_rng(0).normal(0, 0.01, (5000, 4)), "metres"),
        (np.random.default_rng(0).normal(0, 8, (20_000, 4)), "neither beams, ground nor walls"),
    ],
)
def test_implausible_scan_warns_once_and_has_no_ground(segmenter, caplog, points, cause):
    with caplog.at_level(logging.WARNING, "lidarseg_ros.sensor"):
        results = [segmenter(points) for _ in range(2)]
    assert sum(cause in message for message in caplog.messages) == 1
    for result in results:
        assert cause in result.warnings[0]
        assert not np.isin(result.label, GROUND_IDS).any()
    assert not segmenter(simulate_drive()[0].points).warnings
