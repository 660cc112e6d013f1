import logging
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from lidarseg_ros.geometry.poses import build_pose
from lidarseg_ros.geometry.transforms import transform_points
from lidarseg_ros.inputs import validate_scan
from lidarseg_ros.sensor.calibrator import SensorCalibrator
from lidarseg_ros.settings import SegmenterSettings
from lidarseg_ros.simulation.drive import drive
from lidarseg_ros.simulation.sensors import SENSORS


def create_calibrator(**overrides):
    return SensorCalibrator(64, 512, SegmenterSettings(**overrides))


def estimate_profile(points, ring=None, **overrides):
    sensor = create_calibrator(**overrides)
    return sensor.ingest_scan(validate_scan(points, ring=ring), None), sensor.profile


def simulate_street(name, **changes):
    return next(drive(replace(SENSORS[name], **changes), 1, seed=3)).points


@pytest.mark.parametrize("name", [name for name in SENSORS if name != "ringless"])
def test_profile_matches_simulated_sensor(name):
    sensor, (_, profile) = SENSORS[name], estimate_profile(simulate_street(name))
    np.testing.assert_allclose(profile.elevations, sensor.elevations[::-1], atol=0.06)
    assert profile.beams == len(sensor.elevations)
    assert profile.horizontal_step == pytest.approx(360 / sensor.columns, rel=0.03)
    assert profile.horizontal_view == 360
    assert profile.origin == (0, 0, 0)
    assert profile.height == pytest.approx(sensor.height, abs=0.1)
    assert profile.body_share == 0


@pytest.mark.parametrize("name", ["vlp16", "vlp32", "os1-64"])
@pytest.mark.parametrize("height", [0.5, 2.5])
def test_origin_is_estimated_in_vehicle_frame(name, height):
    _, profile = estimate_profile(
        simulate_street(name, height=height) + np.float32([1.3, -0.2, height, 0])
    )
    np.testing.assert_allclose(profile.origin, [1.3, -0.2, height], atol=0.12)
    assert profile.height == pytest.approx(height, abs=0.12)


def test_tilted_frame_is_levelled():
    tilt = build_pose([0, 0, 0], Rotation.from_euler("xy", [4, 12], degrees=True))
    _, profile = estimate_profile(transform_points(simulate_street("vlp32"), tilt))
    assert (profile.beams, profile.tilt) == (32, pytest.approx(0, abs=0.7))


def test_heights_follow_sloping_ground_plane():
    points = simulate_street("os1-64")
    points[:, 2] += 0.15 * points[:, 0]
    scan, profile = estimate_profile(points)
    road = scan.points[simulate_street("os1-64")[:, 2] < -1.77, :3]
    assert np.median(np.abs(road @ scan.ground.up + scan.ground.height)) < 0.06
    assert profile.height == pytest.approx(1.8, abs=0.1)


def test_unevenly_spaced_beams_get_even_rows():
    scan, _ = estimate_profile(simulate_street("vlp32"))
    assert np.diff(np.unique(scan.pixels // 512)).max() <= 3


def test_profile_with_dual_returns_and_cropped_view():
    points = simulate_street("vlp16")
    points = points[np.abs(np.arctan2(points[:, 1], points[:, 0])) < np.radians(60)]
    _, profile = estimate_profile(
        np.vstack([points, points[::2] * np.float32([1.05, 1.05, 1.05, 1])])
    )
    assert (profile.beams, profile.horizontal_step) == (16, pytest.approx(0.2, rel=0.05))
    assert profile.horizontal_view == pytest.approx(120, abs=6)


def test_ring_field_separates_blurred_beams():
    points = simulate_street("hdl32")
    elevation = np.degrees(np.arctan2(points[:, 2], np.hypot(points[:, 0], points[:, 1])))
    ring = np.abs(elevation[:, None] - SENSORS["hdl32"].elevations).argmin(axis=1)
    blur = np.random.default_rng(0).normal(0, 0.006, len(points))
    points[:, 2] += blur * np.linalg.norm(points[:, :3], axis=1)
    assert not estimate_profile(points)[1].beams_counted
    assert not estimate_profile(points, ring * 0)[1].beams_counted
    np.testing.assert_allclose(
        estimate_profile(points, ring)[1].elevations, SENSORS["hdl32"].elevations[::-1], atol=0.1
    )


def test_ringless_pattern_has_no_beam_count():
    _, profile = estimate_profile(simulate_street("ringless"))
    assert (profile.beams, profile.origin) == (None, (0, 0, 0))
    assert "no rings" in str(profile)


def test_settings_override_estimates():
    overrides = {"sensor_origin": "0 0 0.1", "sensor_height": 3, "fov_down": -10, "fov_up": 5}
    scan, profile = estimate_profile(simulate_street("hdl32"), body_radius=5, **overrides)
    assert profile.origin == pytest.approx((0, 0, 0.1))
    assert (profile.height, profile.elevations) == (pytest.approx(3), (-10, 5))
    np.testing.assert_array_equal(scan.pixels < 0, np.hypot(*scan.points[:, :2].T) < 5)


def test_sensor_change_is_detected_but_scenery_change_is_not(caplog):
    sensor = create_calibrator()
    scans = [next(drive(SENSORS["hdl64"], 1, seed)).points for seed in range(4)]
    with caplog.at_level(logging.INFO):
        for points in scans:
            sensor.ingest_scan(validate_scan(points), None)
            assert not sensor.changed
        points = simulate_street("vlp16") + np.float32([0, 0, 1.2, 0])
        sensor.ingest_scan(validate_scan(points), None)
    assert sensor.changed
    assert sensor.profile.origin[2] == pytest.approx(1.2, abs=0.05)
    assert [message.split(" beams")[0] for message in caplog.messages] == [
        "Sensor: 64",
        "The sensor changed: 16",
    ]
