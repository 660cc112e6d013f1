import logging
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import TO_CAMERA
from numpy.linalg import inv
from scipy.linalg import expm

from lidarseg_ros.geometry.poses import compute_twist, integrate_twist
from lidarseg_ros.geometry.transforms import transform_points
from lidarseg_ros.inputs import validate_scan
from lidarseg_ros.io.kitti import read_frames
from lidarseg_ros.io.scans import read_scan
from lidarseg_ros.odometry.ego_motion import EgoMotionEstimator
from lidarseg_ros.odometry.stamps import ScanClock
from lidarseg_ros.sensor.calibrator import SensorCalibrator
from lidarseg_ros.settings import SegmenterSettings
from lidarseg_ros.simulation.drive import drive
from lidarseg_ros.simulation.raycast import BOX, Solid
from lidarseg_ros.simulation.sensors import TRAINING_SENSORS
from lidarseg_ros.simulation.street import build_street, build_traffic

SETTINGS = SegmenterSettings()
UTM_FROM_WORLD = integrate_twist(np.array([0, 0, 0.7, 0, 0, 0]))
UTM_FROM_WORLD[:3, 3] = 456_789.1, 5_432_109.8, 312.5


def ingest_points(points, sweep=None):
    return SensorCalibrator(64, 512, SETTINGS).ingest_ray_frame_scan(validate_scan(points), sweep)


def simulate_drive(name, scan_count, **options):
    sensor = replace(TRAINING_SENSORS[name], columns=900)
    return list(drive(sensor, scan_count, 3, **options))


def estimate_motions(scans, poses=None, stamp_scale=1):
    """Return each scan's `Motion`, with its `warnings`."""
    estimator, motions = EgoMotionEstimator(), []
    for scan, pose in zip(scans, poses or [None] * len(scans), strict=True):
        estimator.predict_sweep(scan.stamp and stamp_scale * scan.stamp, None)
        data = estimator.register_scan(ingest_points(scan.points), pose, None)
        motions.append(SimpleNamespace(**data.motion._asdict(), warnings=data.warnings))
    return motions


def assert_poses_close(actual, expected, max_distance=0.05):
    error = compute_twist(inv(expected) @ actual)
    assert np.linalg.norm(error[3:]) < max_distance and np.linalg.norm(error[:3]) < 0.005


def assert_local_poses_close(motions, scans, max_distance=0.05):
    assert [motion.discontinuity for motion in motions[1:]] == [None] * (len(scans) - 1)
    for motion, scan in zip(motions, scans, strict=True):
        assert_poses_close(motion.local_from_rays, inv(scans[0].pose) @ scan.pose, max_distance)


def get_logged_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.fixture(scope="module")
def street():
    return simulate_drive("hdl32", 24)


def test_twist_functions_match_the_matrix_exponential():
    for scale in (0, 1e-9, 1e-4, 0.01, 0.8):
        twist = np.random.default_rng(0).normal(0, [scale] * 3 + [2] * 3)
        generator = np.zeros((4, 4))
        generator[:3, :3], generator[:3, 3] = np.cross(np.eye(3), twist[:3]), twist[3:]
        np.testing.assert_allclose(integrate_twist(twist), expm(generator), atol=1e-7)
        np.testing.assert_allclose(compute_twist(expm(generator)), twist, atol=1e-7)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("vlp16", {"rate": 5}),
        ("os1-64", {"rate": 20}),
        ("ringless", {}),
        ("forward-ringless", {}),
        ("stacked-vlp32", {"build": build_traffic}),
        ("hdl32", {"build": build_traffic, "rate": 5, "speed": 36}),
    ],
)
def test_registration_follows_a_simulated_drive_from_a_cold_start(name, options):
    scans = simulate_drive(name, 10, **options)
    motions = estimate_motions(scans)
    assert_local_poses_close(motions, scans, 0.12)
    np.testing.assert_allclose(motions[-1].world_from_rays, motions[-1].local_from_rays)


def test_pose_does_not_creep_at_a_standstill_in_traffic():
    scans = simulate_drive("vlp16", 30, build=build_traffic, speed=0)
    assert_local_poses_close(estimate_motions(scans), scans, 0.01)


def test_registration_follows_the_street_beside_moving_trucks():
    scans = simulate_drive("hdl32", 8, build=SCENES["trucks in a street"], speed=20)
    assert_local_poses_close(estimate_motions(scans), scans)


def test_registration_bridges_dropped_scans_and_irregular_stamps(street):
    scans = [street[index] for index in (0, 1, 2, 9, 10, 12, 13)]
    assert_local_poses_close(estimate_motions(scans), scans)
    scans = [scan._replace(stamp=scan.stamp + 0.095 * (i % 2)) for i, scan in enumerate(street[:7])]
    assert_local_poses_close(estimate_motions(scans), scans)


@pytest.mark.parametrize("name", ["00", "01"])
def test_registration_follows_a_real_drive_and_accepts_its_poses(data, name):
    frames = read_frames(data / "semantickitti/sequences" / name)[:10]
    scans = [frame.read() for frame in frames]
    assert_local_poses_close(estimate_motions(scans), scans, 0.2)
    assert_local_poses_close(estimate_motions(scans, [s.pose for s in scans]), scans, 1e-6)


def test_wrong_first_pose_does_not_mislead_registration_in_a_turn(data):
    scans = [frame.read() for frame in read_frames(data / "drives/sequences/raw-0005")[:5]]
    motions = estimate_motions(scans, [inv(scan.pose) for scan in scans])
    assert_local_poses_close(motions, scans, 0.2)
    assert "inverted" in motions[-1].warnings[0]


def test_scans_of_different_locations_are_not_aligned(data):
    paths = sorted(data.glob("semantickitti/sequences/*/velodyne/000000.bin"))
    motions = estimate_motions([SimpleNamespace(points=read_scan(p), stamp=None) for p in paths])
    assert len(motions) == 11 and all(motion.discontinuity for motion in motions)


def test_bare_ground_is_aligned_only_by_poses(street):
    scans = [street[0]._replace(points=street[0].points[street[0].labels == 40])] * 2
    assert "too few points" in estimate_motions(scans)[1].discontinuity
    assert not estimate_motions(scans, [np.eye(4)] * 2)[1].discontinuity


@pytest.mark.parametrize("point_count", [0, 1, 50])
def test_nearly_empty_scan_is_survived(street, point_count):
    scans = street[:7]
    scans[3] = scans[3]._replace(points=scans[3].points[:point_count])
    assert not estimate_motions(scans)[-1].discontinuity
    motions = estimate_motions(scans, [scan.pose for scan in scans])
    assert not motions[-1].discontinuity and not any(motion.warnings for motion in motions)


POSE_FAULTS = {
    "frozen": lambda poses: [poses[0]] * len(poses),
    "inverted": lambda poses: [inv(UTM_FROM_WORLD @ pose) for pose in poses],
    "reversed": lambda poses: poses[::-1],
    "camera": lambda poses: [pose @ inv(TO_CAMERA) for pose in poses],
    "extrinsics": lambda poses: [p @ integrate_twist(np.eye(6)[2] / 2) for p in poses],
}


@pytest.mark.parametrize("cause", POSE_FAULTS)
def test_registration_replaces_faulty_poses_without_a_reset(street, caplog, cause):
    scans = street[:10]
    poses = POSE_FAULTS[cause]([scan.pose for scan in scans])
    motions = estimate_motions(scans, poses)
    assert_local_poses_close(motions, scans)
    (warning,) = get_logged_warnings(caplog)
    assert cause in warning and all(motion.warnings == (warning,) for motion in motions[3:])
    assert_poses_close(motions[-1].world_from_rays, poses[0] @ inv(scans[0].pose) @ scans[-1].pose)


def test_late_poses_are_detected_when_the_speed_changes(caplog):
    all_scans = simulate_drive("vlp16", 37, speed=2)
    scans = [all_scans[i * (i + 1) // 2]._replace(stamp=0.2 * i) for i in range(9)]
    motions = estimate_motions(scans, [scans[max(i - 2, 0)].pose for i in range(9)])
    assert_local_poses_close(motions, scans)
    (warning,) = get_logged_warnings(caplog)
    assert "late" in warning


def test_frozen_poses_are_detected_at_walking_speed():
    scans = simulate_drive("vlp16", 20, speed=0.8)
    motions = estimate_motions(scans, [scans[0].pose] * len(scans))
    assert "frozen" in motions[-1].warnings[0]
    assert_poses_close(motions[-1].world_from_rays, scans[-1].pose)


def test_poses_are_trusted_again_when_they_recover(street, caplog):
    expected = [UTM_FROM_WORLD @ scan.pose for scan in street]
    motions = estimate_motions(street, expected[:4] + [expected[3]] * 5 + expected[9:])
    assert_local_poses_close(motions, street)
    assert len(get_logged_warnings(caplog)) == 1
    assert "frozen" in motions[8].warnings[0] and not motions[-1].warnings
    for motion, pose in zip(motions, expected, strict=True):
        assert_poses_close(motion.world_from_rays, pose)
    np.testing.assert_array_equal(motions[-1].world_from_rays, expected[-1])


@pytest.mark.parametrize("distance", [0.6, 5000])
def test_localiser_jump_keeps_the_local_pose_continuous(street, caplog, distance):
    jump = integrate_twist(np.array([0, 0, 0, distance, distance, 0.0]))
    poses = [scan.pose if i < 4 else jump @ scan.pose for i, scan in enumerate(street[:10])]
    motions = estimate_motions(street[:10], poses)
    assert_local_poses_close(motions, street[:10])
    assert not get_logged_warnings(caplog)
    np.testing.assert_array_equal([motion.world_from_rays for motion in motions[5:]], poses[5:])


def test_intermittent_poses_keep_both_frames_continuous(street, caplog):
    expected = [UTM_FROM_WORLD @ scan.pose for scan in street[:12]]
    poses = [pose if i in (2, 3, 4, 7, 9, 10) else None for i, pose in enumerate(expected)]
    motions = estimate_motions(street[:12], poses)
    assert_local_poses_close(motions, street[:12])
    assert not get_logged_warnings(caplog)
    for motion, pose in zip(motions[2:], expected[2:], strict=True):
        assert_poses_close(motion.world_from_rays, pose)


def build_box(x, y, z, size, speed=0.0):
    return Solid(BOX, x, y, z, *size, label=50, reflectivity=0.3, speed=speed)


FIELD = [build_box(0, 0, -0.5, (900, 900, 1))]
TUNNEL = [*FIELD, build_box(0, 0, 6, (900, 20, 1))]
TUNNEL += [build_box(0, y, 3, (900, 1, 6)) for y in (-5, 7)]
TRUCKS = [build_box(x, y, 2.2, (14, 2.5, 3.6), speed=20) for x, y in ((0, 3), (14, 0))]
SCENES = {
    "field": lambda *_: np.array(FIELD),
    "tunnel": lambda *_: np.array(TUNNEL),
    "trucks in a tunnel": lambda *_: np.array(TUNNEL + TRUCKS),
    "trucks in a field": lambda *_: np.array(FIELD + TRUCKS),
    "trucks in a street": lambda *arguments: np.r_[build_street(*arguments), TRUCKS],
}


@pytest.mark.parametrize("name", ["vlp16", "os1-64"])
@pytest.mark.parametrize("scene", SCENES)
def test_correct_poses_are_kept_where_registration_is_ambiguous(name, scene):
    scans = simulate_drive(name, 8, build=SCENES[scene], speed=20)
    motions = estimate_motions(scans, [scan.pose for scan in scans])
    assert not any(motion.warnings for motion in motions)
    for motion, scan in zip(motions, scans, strict=True):
        np.testing.assert_array_equal(motion.world_from_rays, scan.pose)
    assert_local_poses_close(motions, scans, 1e-6)


@pytest.mark.parametrize(("scale", "unit"), [(1e3, "milli"), (1e6, "micro"), (1e9, "nano")])
def test_stamps_in_another_unit_are_converted(street, caplog, scale, unit):
    scans = [scan._replace(stamp=scan.stamp + 1.7e9) for scan in street[:4]]
    motions = estimate_motions(scans, stamp_scale=scale)
    start = int(unit == "milli")  # a first difference of 100 may be a gap in seconds
    assert_local_poses_close(motions[start:], scans[start:])
    (warning,) = get_logged_warnings(caplog)
    assert f"{unit}seconds" in warning and motions[-1].warnings == (warning,)
    assert motions[-1].period == pytest.approx(0.1, abs=1e-4)


def test_gap_in_the_stamps_is_not_a_change_of_unit():
    clock = ScanClock()
    periods = [clock.measure_period(stamp) for stamp in (0, 0.1, 100.1, 100.2)]
    assert periods[1:] == pytest.approx([0.1, 100, 0.1]) and not clock.warning


def test_tunnel_without_poses_gives_a_warning_and_a_large_covariance_along_it():
    motion = estimate_motions(simulate_drive("vlp16", 4, build=SCENES["tunnel"], speed=20))[-1]
    deviations = np.sqrt(np.diag(motion.covariance))[3:]
    assert "does not constrain" in motion.warnings[0]
    assert deviations[0] > 3 and deviations[1:].max() < 1


@pytest.mark.parametrize("name", ["vlp16", "os1-64"])
def test_standing_sensor_does_not_follow_the_only_person_in_a_corridor(name):
    solids = [*FIELD, *(build_box(0, y, 1.5, (900, 1, 3)) for y in (-2, 2))]
    solids.append(build_box(6, 0.5, 0.9, (0.3, 0.5, 1.8), speed=-1.2))
    scans = simulate_drive(name, 10, build=lambda *_: np.array(solids), speed=0, rate=5)
    assert_local_poses_close(estimate_motions(scans), scans)


@pytest.mark.parametrize("delay", [0.03, 0.095])
def test_late_stamp_keeps_the_period_but_a_dropped_scan_doubles_it(street, delay):
    scans = [street[index] for index in (0, 1, 2, 3, 4, 5, 6, 7, 9, 10)]
    scans[5] = scans[5]._replace(stamp=scans[5].stamp + delay)
    motions = estimate_motions(scans)
    assert_local_poses_close(motions, scans)
    assert [motion.period for motion in motions[1:]] == pytest.approx([0.1] * 7 + [0.2, 0.1])


@pytest.mark.parametrize("degrees", [35, 60, 120])
def test_sudden_turn_is_tracked_or_gives_a_warning(street, degrees):
    turn, scans = integrate_twist(np.radians(degrees) * np.eye(6)[2]), street[:5]
    points = transform_points(scans[-1].points, inv(turn))
    scans[-1] = scans[-1]._replace(points=points, pose=scans[-1].pose @ turn)
    motions = estimate_motions(scans)
    if degrees < 90:
        assert_local_poses_close(motions, scans)
    else:
        assert "pose is lost" in motions[-1].warnings[0] and motions[-1].covariance[2, 2] > 1


@pytest.mark.parametrize(
    ("stamps", "expected"),
    [([0, 100, 100.1], [100, 0.1]), ([0, 100, 200], [100, 0.1]), ([0, 1e8, 2e8], [0.1, 0.1])],
    ids=["gap", "milliseconds", "nanoseconds"],
)
def test_clock_distinguishes_first_gap_from_unit(stamps, expected):
    clock = ScanClock()
    assert [clock.measure_period(stamp) for stamp in stamps][1:] == pytest.approx(expected)
