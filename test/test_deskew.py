import numpy as np
import pytest
from numpy.linalg import inv
from test_motion import assert_poses_close, ingest_points, simulate_drive

from lidarseg_ros.geometry.deskew import parse_sweep
from lidarseg_ros.geometry.poses import compute_twist, integrate_twist
from lidarseg_ros.geometry.transforms import transform_points
from lidarseg_ros.inputs import validate_scan
from lidarseg_ros.preprocessing.preprocessor import ScanPreprocessor
from lidarseg_ros.settings import SegmenterSettings


@pytest.fixture(scope="module")
def street():
    return simulate_drive("hdl32", 13)


def skew_points(points, twist):
    """Return what a sweep with `twist` records of mid-sweep `points`, and times in [-0.5, 0.5]."""
    slices = np.round(np.arctan2(points[:, 1], points[:, 0]) / np.pi * 50).astype(int)
    poses = np.array([integrate_twist(-twist * i / 100) for i in range(-50, 51)])[slices + 50]
    skewed = points.copy()
    skewed[:, :3] = np.einsum("nij,nj->ni", poses[:, :3, :3], points[:, :3]) + poses[:, :3, 3]
    return skewed, slices / 100


@pytest.mark.parametrize(
    ("unit", "origin"), [(1, -0.05), (1, 1.7e9), (1e3, 50), (1e6, 0), (1e9, 5e7), (1e9, 1.7e18)]
)
def test_deskewing_restores_the_scan_in_any_unit_of_time(street, unit, origin):
    points = street[0].points
    twist = np.random.default_rng(int(unit + origin)).normal(0, [0.05] * 3 + [1] * 3)
    skewed, fractions = skew_points(points, twist)
    times = origin + 0.1 * unit * fractions
    skewed[0], times[0] = np.nan, 0
    sweep = parse_sweep(times, None, 0.1)._replace(twist=twist)
    restored, delay = ingest_points(skewed, sweep), (sweep.middle - origin) / (0.1 * unit)
    errors = restored.points - transform_points(points, integrate_twist(-delay * twist))
    valid = restored.pixels >= 0
    assert abs(delay) < 0.01 and valid.mean() > 0.99 and np.abs(errors[valid, :3]).max() < 0.02


@pytest.mark.parametrize("times", [0, np.nan, np.inf, [0, 0.9], [0, 1e15]])
def test_unusable_times_are_ignored(times):
    assert parse_sweep(np.resize(np.float64(times), 1000), None, 0.1) is None


@pytest.mark.parametrize("has_poses", [True, False])
@pytest.mark.parametrize(
    ("delay", "unit", "is_absolute"),
    [(-0.5, 1, False), (0.5, 1e9, False), (0.5, 1, True), (-0.5, 1e9, True)],
    ids=["velodyne", "ouster", "hesai", "absolute-nanoseconds"],
)
def test_pose_and_points_refer_to_the_stamp(street, segmenter, delay, unit, is_absolute, has_poses):
    """The simulated poses are those at mid-sweep, which is `delay` periods after the stamp."""
    settings = SegmenterSettings(sensor_origin=(0, 0, 0))
    preprocessor, origin = ScanPreprocessor(segmenter.metadata, settings), None
    for index in range(1, 12):
        before, current, after = street[index - 1 : index + 2]
        twist = compute_twist(inv(before.pose) @ after.pose) / 2
        points, fractions = skew_points(current.points, twist)
        stamp, pose = 1.7e9 + current.stamp, current.pose @ integrate_twist(-delay * twist)
        times = unit * (0.1 * (fractions + delay) + is_absolute * stamp)
        scan = preprocessor.process_scan(
            validate_scan(points, pose if has_poses else None, stamp, times=times)
        )
        if origin is None:
            origin = np.eye(4) if has_poses else pose
            continue
        world_from_rays = origin @ scan.motion.world_from_rays
        assert_poses_close(
            world_from_rays @ scan.rays_from_cloud, pose, 1e-6 if has_poses else 0.06
        )
        actual = scan.points[:, :3] @ world_from_rays[:3, :3].T + world_from_rays[:3, 3]
        expected = current.points[:, :3] @ current.pose[:3, :3].T + current.pose[:3, 3]
        assert np.median(np.linalg.norm(actual - expected, axis=1)) < 0.05


@pytest.mark.parametrize("deskew", [True, False])
def test_deskew_setting_selects_the_points_that_the_network_sees(street, segmenter, deskew):
    settings = SegmenterSettings(deskew=deskew, sensor_origin=(0, 0, 0))
    preprocessor = ScanPreprocessor(segmenter.metadata, settings)
    twist = compute_twist(inv(street[0].pose) @ street[1].pose)
    for points, _, pose, stamp in street[:2]:
        skewed, fractions = skew_points(points, twist)
        scan = preprocessor.process_scan(validate_scan(skewed, pose, stamp, times=fractions / 10))
    image, expected = scan.image, points if deskew else skewed
    assert np.abs(image.points - expected[image.source])[image.range > 0].max() < 0.01
