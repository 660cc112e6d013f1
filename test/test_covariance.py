from dataclasses import replace

import numpy as np
import pytest

from lidarseg_ros import Segmenter
from lidarseg_ros.geometry.poses import compute_twist, integrate_twist
from lidarseg_ros.geometry.transforms import transform_points
from lidarseg_ros.io.kitti import read_frames
from lidarseg_ros.odometry.uncertainty import transform_covariance
from lidarseg_ros.simulation.drive import drive
from lidarseg_ros.simulation.sensors import SENSORS


@pytest.fixture(scope="module")
def street():
    return list(drive(replace(SENSORS["hdl32"], columns=900), 18, seed=3))


def get_deviations(result):
    return np.sqrt(np.diag(result.pose_covariance))


def assert_error_is_covered(result, expected_pose):
    assert np.linalg.eigvalsh(result.pose_covariance).min() > 0
    error = np.abs(result.pose[:3, 3] - expected_pose[:3, 3])
    assert (error < 3 * get_deviations(result)[:3]).all()


@pytest.mark.parametrize("temporal", ["auto", "none"])
@pytest.mark.parametrize(
    "twist", [(0, 0, 0, 0.9, 0, 1.8), (np.pi, 0, 0, 0, 0, 0), (0, 1, 1, 1, 0, 0)]
)
def test_first_pose_is_the_identity_in_any_frame(street, temporal, twist):
    mounting, segmenter = integrate_twist(np.array(twist)), Segmenter(None, temporal, "cpu")
    segmenter(np.zeros((0, 4)))
    first, second = (segmenter(transform_points(s.points, mounting)) for s in street[:2])
    np.testing.assert_allclose(first.pose, np.eye(4), atol=1e-9)
    expected = mounting @ np.linalg.solve(street[0].pose, street[1].pose) @ np.linalg.inv(mounting)
    assert_error_is_covered(second, expected)
    assert (get_deviations(second).max() < 0.3) == (temporal == "auto")


@pytest.mark.parametrize("stamp_shift", [0, -100])
def test_covariance_covers_the_motion_during_a_gap(segmenter, street, stamp_shift):
    for scan in street[:3]:
        before = segmenter(scan.points, stamp=scan.stamp)
    for scan in street[15:]:
        after = segmenter(scan.points, stamp=scan.stamp + stamp_shift)
        assert_error_is_covered(after, np.linalg.solve(street[0].pose, scan.pose))
    assert get_deviations(before).max() < 0.3 and get_deviations(after)[0] > 10


def test_covariance_grows_while_poses_are_missing(segmenter, street):
    has_poses = [True] * 3 + [False] * 5 + [True] * 2
    results = [
        segmenter(scan.points, scan.pose if has_pose else None, scan.stamp)
        for scan, has_pose in zip(street, has_poses, strict=False)
    ]
    assert [result.is_pose_given for result in results] == has_poses
    deviations = [get_deviations(result)[0] for result in results]
    assert (np.diff(deviations[2:8]) > 0).all() and deviations[-1] < deviations[3]
    assert 0 < np.diag(results[5].twist_covariance).min() < 0.1


def test_covariance_covers_the_drift_of_a_real_drive(segmenter, data):
    frames = read_frames(data / "semantickitti/sequences/07")[:10]
    for frame in frames:
        result = segmenter(frame.read().points, stamp=frame.stamp)
        assert_error_is_covered(result, np.linalg.solve(frames[0].pose, frame.pose))
    assert get_deviations(result).max() < 0.5


@pytest.mark.parametrize("seed", range(5))
def test_transformed_covariance_is_that_of_the_attached_frame(seed):
    random = np.random.default_rng(seed)
    offset, twist = integrate_twist(random.normal(size=6)), random.normal(0, 0.1, 6)
    moved = compute_twist(np.linalg.inv(offset) @ integrate_twist(twist) @ offset)
    actual = transform_covariance(np.outer(twist, twist), offset)
    np.testing.assert_allclose(actual, np.outer(moved, moved), atol=1e-9)
