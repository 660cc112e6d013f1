"""Labelled clouds and SemanticKITTI sequences, as `segment` and `convert` write them."""

import laspy
import numpy as np
import pytest
from pypcd4 import PointCloud
from scipy.spatial.transform import Rotation
from typer.testing import CliRunner

from lidarseg_ros import LidarsegError
from lidarseg_ros.batch.job import JobSettings
from lidarseg_ros.batch.tasks import Outcome, Task, run_task
from lidarseg_ros.cli import app
from lidarseg_ros.geometry.poses import build_pose
from lidarseg_ros.io.bags.reader import Bag
from lidarseg_ros.io.bags.writer import BUILD, create_bag
from lidarseg_ros.io.cloud_writer import write_cloud
from lidarseg_ros.io.datasets import find_labelled_scans
from lidarseg_ros.io.kitti import read_frames
from lidarseg_ros.io.paths import CLOUD_SUFFIXES
from lidarseg_ros.io.pointcloud2 import view_records
from lidarseg_ros.io.scans import read_scan_file
from lidarseg_ros.model.classes import get_class_ids
from lidarseg_ros.settings import SegmenterSettings

UTM_ORIGIN = np.array([450_000, 5_400_000, 100])


def run_command(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def write_drive(path, scans, pose_indices=(), in_map_frame=False):
    with create_bag(path) as writer:
        writer.write("/tf_static", 1, BUILD.build_tf(np.eye(4), 1, ("base_link", "velodyne")))
        for index, scan in enumerate(scans):
            time, pose = round((scan.stamp + 50) * 1e9), scan.pose.copy()
            pose[:3, 3] += UTM_ORIGIN
            points = np.vstack([scan.points[::2], np.full((1, 4), np.nan)])
            if in_map_frame:
                points[:, :3] = points[:, :3] @ pose[:3, :3].T + pose[:3, 3]
            cloud = BUILD.build_cloud(points, time)
            cloud.header.frame_id = "map" if in_map_frame else "velodyne"
            writer.write("/lidar", time, cloud)
            if index in pose_indices:
                writer.write("/tf", time, BUILD.build_tf(pose, time, ("map", "base_link")))
    return path


@pytest.fixture
def scan_path(tmp_path, simulated):
    simulated[0].points[::2].tofile(tmp_path / "scan.bin")
    return tmp_path / "scan.bin"


@pytest.mark.parametrize("point_count", [0, 1, 300])
@pytest.mark.parametrize("suffix", CLOUD_SUFFIXES)
def test_written_fields_are_read_back(tmp_path, suffix, point_count):
    random = np.random.default_rng(point_count)
    coordinates = random.normal(UTM_ORIGIN, 30, (point_count, 3))
    fields = {
        "label": random.integers(100, size=point_count, dtype=np.uint32),
        "probability": random.random(point_count, np.float32),
        "moving": random.random(point_count) < 0.5,
        "track_id": random.integers(2**32, size=point_count, dtype=np.uint32),
        "t": random.integers(2**50, size=point_count).astype(">i8"),
    }
    colours = {"rgb": np.full(point_count, 0x3D8BFF, np.uint32)}
    path = tmp_path / f"a{suffix}"
    write_cloud(path, dict(zip("xyz", coordinates.T, strict=True)) | fields | colours)
    scan = read_scan_file(path)
    tolerance = 0.00051 if suffix.startswith(".la") else 0
    np.testing.assert_allclose(scan.points[:, :3], coordinates, rtol=0, atol=tolerance)
    for name, values in fields.items():
        np.testing.assert_array_equal(scan.table[name], values)
    if suffix == ".pcd":
        assert (PointCloud.from_path(path).pc_data["rgb"].view(np.uint32) == 0x3D8BFF).all()
    else:
        assert (scan.table["green"] == (0x8B if suffix == ".ply" else 0x8B8B)).all()


@pytest.mark.parametrize("suffix", CLOUD_SUFFIXES)
def test_cloud_writer_follows_the_output_policy(tmp_path, suffix):
    path, fields = tmp_path / f"a{suffix}", dict.fromkeys("xyz", np.ones(3))
    path.write_text("user data")
    with pytest.raises(LidarsegError, match="not recognised"):
        write_cloud(path, fields, overwrite=True)
    path.unlink()
    write_cloud(path, fields)
    with pytest.raises(LidarsegError, match="--overwrite"):
        write_cloud(path, fields)
    with pytest.raises(LidarsegError, match="is an input"):
        run_command("segment", path, "-o", path, "--overwrite")
    write_cloud(path, fields, overwrite=True)
    assert [*tmp_path.iterdir()] == [path]


def test_pcd_keeps_the_viewpoint(tmp_path):
    viewpoint = build_pose([1, 2, 3], Rotation.from_rotvec([0.1, 0.2, 0.3]))
    write_cloud(tmp_path / "a.pcd", dict.fromkeys("xyz", np.ones(3) * 2), viewpoint=viewpoint)
    np.testing.assert_allclose(read_scan_file(tmp_path / "a.pcd").viewpoint, viewpoint)


def test_las_keeps_its_georeference_and_fields(tmp_path, simulated):
    source = laspy.create(point_format=1, file_version="1.2")
    source.header.scales, source.header.offsets = [0.0025] * 3, UTM_ORIGIN
    source.header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr('PROJCS["UTM 32N"]'))
    source.x, source.y, source.z = (simulated[0].points[::9, :3] + UTM_ORIGIN).T
    source.classification = source.intensity = np.arange(len(source.x), dtype=np.uint8) % 9
    source.write(tmp_path / "a.las")
    run_command("segment", tmp_path / "a.las", "-o", tmp_path / "b.laz")
    written = laspy.read(tmp_path / "b.laz")
    assert written.header.vlrs.get("WktCoordinateSystemVlr")[0].string == 'PROJCS["UTM 32N"]'
    assert written.header.global_encoding.wkt and written.point_format.id == 7
    for name in ("X", "Y", "Z", "classification", "intensity"):
        np.testing.assert_array_equal(written[name], source[name])


def test_las_without_a_georeference_has_the_wkt_bit(tmp_path):
    write_cloud(tmp_path / "a.las", dict.fromkeys("xyz", np.ones(3)))
    header = laspy.read(tmp_path / "a.las").header
    assert header.point_format.id == 7 and header.global_encoding.wkt


@pytest.mark.parametrize("suffix", [".las", ".laz"])
def test_las_keeps_geotiff_keys_in_a_point_format_that_allows_them(tmp_path, simulated, suffix):
    # A header, then the model type, the projected CRS and the vertical CRS
    keys = np.array([1, 1, 0, 3, 1024, 0, 1, 1, 3072, 0, 1, 25832, 4096, 0, 1, 7837], "<u2")
    source = laspy.create(point_format=1, file_version="1.2")
    source.header.offsets = UTM_ORIGIN
    source.header.vlrs.append(laspy.VLR("LASF_Projection", 34735, "", keys.tobytes()))
    source.x, source.y, source.z = (simulated[0].points[::9, :3] + UTM_ORIGIN).T
    source.classification = np.arange(len(source.x), dtype=np.uint8) % 32
    source.scan_angle_rank = np.full(len(source.x), -7)
    source.write(tmp_path / "a.las")
    run_command("segment", tmp_path / "a.las", "-o", tmp_path / f"b{suffix}")
    written = laspy.read(tmp_path / f"b{suffix}")
    assert written.point_format.id == 3 and not written.header.global_encoding.wkt
    assert written.header.vlrs.get("GeoKeyDirectoryVlr")[0].record_data_bytes() == keys.tobytes()
    assert 40 in written["label"] and written["red"].any()
    for name in ("X", "Y", "Z", "classification", "scan_angle_rank"):
        np.testing.assert_array_equal(written[name], source[name])


@pytest.mark.parametrize("suffix", [".PCD", ".ply", ".las"])
def test_segment_writes_the_labelled_cloud(scan_path, segmenter, tmp_path, suffix):
    run_command("segment", scan_path, "-o", tmp_path / f"a{suffix}", "--device", "cpu")
    points, scan = read_scan_file(scan_path).points, read_scan_file(tmp_path / f"a{suffix}")
    np.testing.assert_allclose(scan.points[:, :3], points[:, :3], atol=1e-3)
    assert np.mean(scan.table["label"] == segmenter(points).label) > 0.999
    assert {"intensity", "probability", "moving", "track_id"} < {*scan.table.dtype.names}


@pytest.mark.parametrize("name", ["a.pcd", "a.mcap"])
def test_keep_and_remove_select_classes(scan_path, segmenter, tmp_path, name):
    flags = ["--keep", "ground,50", "--keep", "car", "--remove", "road", "--device", "cpu"]
    run_command("segment", scan_path, "-o", tmp_path / name, *flags)
    if name == "a.pcd":
        table = read_scan_file(tmp_path / name).table
    else:
        table = view_records(next(Bag(tmp_path / name).read_messages("/points_filtered")))
    kept_ids = {*get_class_ids(["ground"], segmenter.classes), 50, 10} - {40}
    expected_count = np.isin(segmenter(read_scan_file(scan_path).points).label, [*kept_ids]).sum()
    assert {*table["label"].ravel()} <= kept_ids
    assert table.size == pytest.approx(expected_count, abs=20) and table.size > 1000


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["out", "--remove", "ground"], "--format pcd"),
        (["a.pcd", "--keep", "cra"], "cra"),
        (["a.pcd", "--format", "ply"], "contradicts"),
        (["a.npy"], "a directory, a bag"),
    ],
)
def test_impossible_requests_write_nothing(scan_path, tmp_path, flags, cause):
    with pytest.raises(LidarsegError, match=cause):
        run_command("segment", scan_path, "-o", tmp_path / flags[0], *flags[1:])
    assert [*tmp_path.iterdir()] == [scan_path]


def test_a_bag_becomes_one_cloud_for_each_scan(tmp_path, simulated):
    bag = write_drive(tmp_path / "a.mcap", simulated[:2])
    with pytest.raises(LidarsegError, match="the input has 2; use -o DIRECTORY --format pcd"):
        run_command("segment", bag, "-o", tmp_path / "a.pcd")
    settings, job = SegmenterSettings(threads=1), JobSettings(format="laz")
    task = Task(bag, tmp_path / "out/a", settings, (None, None), False, job)
    assert [run_task(task), run_task(task)] == [Outcome(2), Outcome(0)]
    assert [frame.path.name for frame in read_frames(task.output)] == ["000000.laz", "000001.laz"]
    changed = task._replace(job=JobSettings(format="laz", keep="car"))
    assert "--keep" in run_task(changed).error_message


@pytest.mark.parametrize(
    ("pose_indices", "in_map_frame", "tolerance"),
    [(range(5), False, 1e-6), (range(5), True, 1e-6), ((), False, 0.15), ((2, 3), False, 0.15)],
    ids=["given", "map frame", "estimated", "with gaps"],
)
def test_convert_writes_a_sequence_with_poses(
    tmp_path, simulated, pose_indices, in_map_frame, tolerance
):
    bag = write_drive(tmp_path / "a.mcap", simulated, pose_indices, in_map_frame)
    run_command("convert", bag, "-o", tmp_path / "00", "--format", "semantickitti")
    frames = read_frames(tmp_path / "00")
    for frame, scan in zip(frames, simulated, strict=True):
        np.testing.assert_allclose(frame.read().points, scan.points[::2], atol=1e-5)
        motion = np.linalg.inv(frames[0].pose) @ frame.pose
        expected = np.linalg.inv(simulated[0].pose) @ scan.pose
        np.testing.assert_allclose(motion, expected, atol=tolerance)
        assert frame.stamp == pytest.approx(scan.stamp, abs=1e-6)
    assert not (tmp_path / "00/labels").exists()


def test_converted_labels_are_readable_and_never_replaced(tmp_path, simulated):
    bag, output = write_drive(tmp_path / "a.mcap", simulated[:2], range(2)), tmp_path / "00"
    output.mkdir()
    run_command("convert", bag, "-o", output, "--labels")
    for stored, scan in zip(find_labelled_scans(output), simulated[:2], strict=True):
        assert np.mean(stored.read_labels() == scan.labels[::2] & 0xFFFF) > 0.7
    assert "mIoU 100.0" in run_command("evaluate", output, "--predictions", output / "labels")
    with pytest.raises(LidarsegError, match="corrected labels"):
        run_command("convert", bag, "-o", output, "--labels", "--overwrite")


@pytest.mark.parametrize(
    ("maximum", "outlier", "expected_divisor"),
    [(1, 1, 1), (1, 900, 1), (255, 255, 255), (100, 255, 255), (2000, 65535, 2000), (0, 0, 1)],
)
def test_sequence_intensities_share_one_scale(tmp_path, maximum, outlier, expected_divisor):
    scans = np.ones((2, 1000, 4), np.float32)
    scans[0, :, 3] = np.linspace(0, maximum / 300, 1000)  # alone, it would pass for 0 to 1
    scans[1, :, 3] = np.linspace(0, 2 * maximum, 1000).clip(max=maximum)
    scans[1, :2, 3] = outlier, np.nan
    for index, points in enumerate([*scans, scans[0, :0]]):
        np.save(tmp_path / f"{index}.npy", points)
    flags = ["--format", "semantickitti", "--temporal", "none"]
    run_command("convert", tmp_path, "-o", tmp_path / "00", *flags)
    for index, points in enumerate(scans):
        written = np.fromfile(tmp_path / f"00/velodyne/{index:06}.bin", "<f4").reshape(-1, 4)
        np.testing.assert_allclose(written, points / [1, 1, 1, expected_divisor], rtol=1e-6)


def test_obstacle_outputs_of_a_bag_follow_its_base_frame_and_the_height_limit(tmp_path, simulated):
    source, output = write_drive(tmp_path / "in.mcap", simulated[:1]), tmp_path / "out.mcap"
    arguments = "--outputs", "obstacle_scan,points_obstacles", "--max-obstacle-height", 1
    run_command("segment", source, "-o", output, *arguments)
    labelled, obstacles, scan = (
        next(Bag(output).read_messages(topic))
        for topic in ("/points_labelled", "/points_obstacles", "/obstacle_scan")
    )
    table = view_records(labelled)[0]
    expected = table[(table["obstacle"] == 1) & (table["height"] <= 1)]
    assert 0 < len(expected) < table["obstacle"].sum()
    assert view_records(obstacles)[0].tolist() == expected.tolist()
    assert scan.header.frame_id == "base_link"
    assert np.nanmin(scan.ranges) == pytest.approx(np.hypot(expected["x"], expected["y"]).min())
    with pytest.raises(LidarsegError, match="applies to topics of a bag"):
        run_command("segment", source, "-o", tmp_path / "a.pcd", *arguments[2:])
