import numpy as np
import pytest
from projection import project_scan
from scipy.spatial.transform import Rotation

from lidarseg_ros.geometry.poses import PoseHistory, build_pose
from lidarseg_ros.geometry.spherical import to_spherical
from lidarseg_ros.geometry.transforms import transform_points

seeds = pytest.mark.parametrize("seed", range(5))


def generate_cloud(seed, size=3000):
    return np.random.default_rng(seed).normal(0, [15, 15, 2, 1], (size, 4)).astype(np.float32)


def project_points(points):
    return project_scan(points, 16, 64, body_radius=0)


@seeds
def test_spherical_coordinates_agree_with_numpy(seed):
    points = generate_cloud(seed)
    x, y, z, _ = points.T
    found = to_spherical(points)
    np.testing.assert_allclose(found.range, np.linalg.norm(points[:, :3], axis=1), rtol=1e-5)
    np.testing.assert_allclose(found.azimuth, np.arctan2(y, x), atol=1e-4)
    np.testing.assert_allclose(found.elevation, np.arctan2(z, np.hypot(x, y)), atol=1e-4)


@seeds
def test_each_pixel_keeps_its_nearest_point(seed):
    scan = project_points(generate_cloud(seed))
    nearest = np.full(16 * 64, np.inf, np.float32)
    np.minimum.at(nearest, scan.pixels, scan.spherical.range)
    filled = np.isfinite(nearest)
    np.testing.assert_allclose(scan.image.range, np.where(filled, nearest, 0), rtol=3e-7)
    np.testing.assert_array_equal(scan.image.points[filled], scan.points[scan.image.source[filled]])


@seeds
def test_nearest_pixel_agrees_with_brute_force_across_azimuth_wraparound(seed):
    scan = project_points(generate_cloud(seed))
    rows, columns = np.divmod(scan.pixels, 64)
    around = np.column_stack(
        [np.clip(rows + r, 0, 15) * 64 + (columns + c) % 64 for r in (-1, 0, 1) for c in (-1, 0, 1)]
    )
    gaps = np.linalg.norm(scan.image.points[around, :3] - scan.points[:, None, :3], axis=2)
    gaps[scan.image.range[around] == 0] = np.inf
    found = scan.image.find_nearest_pixels(scan.points, scan.pixels)
    found_gaps = np.linalg.norm(scan.image.points[found, :3] - scan.points[:, :3], axis=1)
    assert (found_gaps <= np.maximum(gaps.min(axis=1) + 1e-4, 0.15)).all()


@seeds
def test_transform_is_the_matrix_product(seed):
    points, pose = generate_cloud(seed), build_pose([1, -2, 3], Rotation.random(None, seed))
    moved = transform_points(points, pose)
    np.testing.assert_allclose(
        moved[:, :3], points[:, :3] @ pose[:3, :3].T + pose[:3, 3], atol=1e-4
    )
    np.testing.assert_array_equal(moved[:, 3], points[:, 3])


@seeds
def test_poses_are_interpolated_along_the_short_arc(seed):
    def pose_at(time):
        return build_pose([5e6 + 8 * time, time, 0], Rotation.from_euler("z", 3 + 2 * time))

    history = PoseHistory()
    for time in np.arange(5) / 10:
        history.add_pose(time, pose_at(time))
    time = np.random.default_rng(seed).uniform(0, 0.4)
    np.testing.assert_allclose(history.get_pose(time), pose_at(time), rtol=0, atol=1e-6)


def test_poses_are_not_extrapolated():
    history = PoseHistory()
    assert history.get_pose(1) is None
    for time in (10, 10.1, 15):
        history.add_pose(time, np.eye(4))
    assert [history.get_pose(t) is None for t in (9, 10, 10.05, 12, 16)] == [
        True,
        False,
        False,
        True,
        True,
    ]
    history.add_pose(2, np.eye(4))  # a bag loops
    assert history.get_pose(10.05) is None
