import numpy as np
import pytest
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation

from lidarseg_ros import LidarsegError
from lidarseg_ros.io.kitti import read_frames
from lidarseg_ros.io.scans import read_scan


def assert_frames_match(frames, scans):
    np.testing.assert_allclose([frame.pose for frame in frames], [s.pose for s in scans], atol=1e-9)
    np.testing.assert_allclose([frame.stamp for frame in frames], [s.stamp for s in scans])


def test_lidar_poses_are_indexed_by_frame_number(sequence, simulated):
    for number in (0, 2):
        (sequence / f"velodyne/{number:06}.bin").unlink()
    assert_frames_match(read_frames(sequence), [simulated[n] for n in (1, 3, 4)])


def test_odometry_benchmark_poses_are_found_in_their_directory(sequence, simulated):
    (sequence.parents[1] / "poses").mkdir()
    (sequence / "poses.txt").rename(sequence.parents[1] / "poses/08.txt")
    assert_frames_match(read_frames(sequence), simulated)


@pytest.mark.parametrize("seed", range(8))
def test_whitespace_and_line_endings_are_ignored(sequence, simulated, seed):
    random = np.random.default_rng(seed)
    for path in sequence.glob("*.txt"):
        text = path.read_text().replace(" ", random.choice([" ", "\t", "   "]))
        text = text.replace("\n", random.choice(["\r\n", " \n", "\n\n", "\r"]))
        path.write_bytes((random.choice(["", "\ufeff", "\n"]) + text).encode())
    assert_frames_match(read_frames(sequence), simulated)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("poses.txt", "1 0 0 0 0 1 0 0 0 0 1 0\n", "none for frame 4"),
        ("poses.txt", "1 2 3\n" * 5, "rows of 3 numbers"),
        ("poses.txt", ("0 " * 12 + "\n") * 5, "rotation"),
        ("times.txt", "0,1\n" * 5, "decimal point"),
        ("calib.txt", "P0: 1 2 3\n", "Tr"),
        ("velodyne/000003.bin", "cut", "3 bytes"),
    ],
)
def test_error_names_the_invalid_file(sequence, name, content, cause):
    (sequence / name).write_text(content)
    with pytest.raises(LidarsegError, match=f"{name}.*{cause}"):
        read_frames(sequence)


@pytest.mark.parametrize(
    "directory", ["semantickitti/sequences/08", "kitti-raw/2011_09_26/2011_09_26_drive_0001_sync"]
)
def test_poses_align_real_scans(data, directory):
    frames = read_frames(data / directory)
    first_points, last_points = (read_scan(frames[n].path)[:, :3] for n in (0, 3))
    last_points = last_points[last_points[:, 2] > -1][
        ::20
    ]  # the road is aligned by any planar motion
    motion = np.linalg.inv(frames[0].pose) @ frames[3].pose
    tree = cKDTree(first_points)
    aligned_distance = np.median(tree.query(last_points @ motion[:3, :3].T + motion[:3, 3])[0])
    assert aligned_distance < min(0.2, np.median(tree.query(last_points)[0]) / 2)
    assert frames[3].stamp - frames[0].stamp == pytest.approx(0.31, abs=0.02)


def format_tum_row(scan, stamp=None):
    quaternion = Rotation.from_matrix(scan.pose[:3, :3]).as_quat()
    return [scan.stamp if stamp is None else stamp, *scan.pose[:3, 3], *quaternion]


POSE_FORMATS = {
    "tum": (format_tum_row, "# timestamp tx ty tz qx qy qz qw"),
    "euroc": (
        lambda scan: np.array(format_tum_row(scan))[[0, 1, 2, 3, 7, 4, 5, 6]],
        "#timestamp,p_RS_R_x [m],p_RS_R_y [m],p_RS_R_z [m],q_RS_w [],q_RS_x [],q_RS_y [],q_RS_z []",
    ),
    "other clock": (lambda scan: format_tum_row(scan, scan.stamp + 1.7e9), ""),
    "kitti": (lambda scan: scan.pose[:3].ravel(), "r11 r12 r13 tx r21 r22 r23 ty r31 r32 r33 tz"),
    "flat 4x4": (lambda scan: scan.pose.ravel(), ""),
    "4x4": (lambda scan: scan.pose, "Poses"),
    "3x4": (lambda scan: scan.pose[:3], ""),
}


@pytest.mark.parametrize("delimiter", [" ", ",", ", ", ";"])
@pytest.mark.parametrize("name", POSE_FORMATS)
def test_pose_formats_are_read_and_the_file_is_logged(sequence, simulated, caplog, name, delimiter):
    format_rows, header = POSE_FORMATS[name]
    rows = np.vstack([format_rows(scan) for scan in simulated])
    np.savetxt(sequence / "poses.txt", rows, delimiter=delimiter, header=header, comments="")
    (sequence / "calib.txt").unlink()
    with caplog.at_level("INFO"):
        assert_frames_match(read_frames(sequence), simulated)
    assert str(sequence / "poses.txt") in caplog.text


def test_tum_poses_at_another_rate_are_interpolated(sequence):
    (sequence / "calib.txt").unlink()
    np.savetxt(
        sequence / "poses.txt", [[t, 10 * t, 0, 0, 0, 0, 0, 1] for t in np.arange(15) * 0.03]
    )
    positions = [frame.pose[0, 3] for frame in read_frames(sequence)]
    np.testing.assert_allclose(positions, range(5), atol=1e-6)


@pytest.mark.parametrize(("first_number", "step"), [(1, 1), (17 * 10**17, 10**8)])
def test_scans_numbered_from_one_or_named_by_stamps(sequence, simulated, first_number, step):
    for index in reversed(range(5)):
        path = sequence / f"velodyne/{index:06}.bin"
        path.rename(path.with_stem(f"{first_number + index * step:06}"))
    assert_frames_match(read_frames(sequence), simulated)
    (sequence / "times.txt").unlink()
    stamps = [frame.stamp for frame in read_frames(sequence)]
    np.testing.assert_allclose(np.diff(stamps), 0.1, atol=1e-6)
    assert stamps[0] < 2e9
