"""Hindsight maps of a simulated yard, and the commands `map` and `view`."""

import subprocess
import sys
import tracemalloc
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation

from lidarseg_ros.cli import app
from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.geometry.poses import build_pose
from lidarseg_ros.io.cloud_writer import write_cloud
from lidarseg_ros.io.scans import Scan, read_scan_file
from lidarseg_ros.io.trajectories import read_trajectory
from lidarseg_ros.labeller import Labeller
from lidarseg_ros.mapping.drive import LabelledDrive
from lidarseg_ros.mapping.hindsight import HindsightMap
from lidarseg_ros.mapping.parts import ScanRecord, split_into_parts
from lidarseg_ros.mapping.voxels import VoxelGrid
from lidarseg_ros.model.classes import build_colour_table
from lidarseg_ros.simulation.raycast import BOX, Solid, cast_rays
from lidarseg_ros.simulation.sensors import SENSORS

SENSOR = SENSORS["os1-64"]
UTM = build_pose([456_000.3, 5_430_000.7, 115.0], Rotation.from_euler("z", 2.0))
ROAD, WALL, PARKED, PASSING, WAITING = 40, 50, 10 | 1 << 16, 10 | 2 << 16, 10 | 3 << 16
OPTIONS = ("--device", "cpu")


def run_command(*arguments):
    app([*map(str, arguments), *OPTIONS], standalone_mode=False)


def transform_vectors(xyz, pose):
    return xyz[:, :3] @ pose[:3, :3].T + pose[:3, 3]


def translate_pose(x):
    return build_pose([x, 0, 0], Rotation.identity())


def build_car(x, y, label):
    return [
        Solid(BOX, x, y, 0.6, 4.3, 1.8, 0.7, label, 0.3),
        Solid(BOX, x - 0.2, y, 1.2, 2.2, 1.6, 0.5, label, 0.1),
    ]


def simulate_yard(time, x):
    """One car is parked, one passes, and one waits for 1.5 s before it drives away."""
    solids = [
        Solid(BOX, 0, 0, -0.5, 80, 40, 1, ROAD, 0.2),
        *(Solid(BOX, 0, y, 3, 70, 1, 6, WALL, 0.4) for y in (-11, 12)),
        *(Solid(BOX, end, 0, 3, 1, 24, 6, WALL, 0.4) for end in (-30, 33)),
        *build_car(8, -6, PARKED),
        *build_car(12 - 8 * time, 3.5, PASSING),
        *build_car(-7 - 6 * max(time - 1.5, 0), -3, WAITING),
    ]
    origin = np.array([x, 0, SENSOR.height])
    points, labels = cast_rays(np.array(solids), SENSOR, origin, 0.0, 0.0, round(10 * time))
    return Scan(points, None, None, build_pose(origin, Rotation.identity()), time), labels


def build_map(segmenter, directory, scans):
    directory.mkdir(exist_ok=True)
    segmenter.reset()
    drive = LabelledDrive(Labeller(segmenter), directory)
    for scan in scans:
        drive.add_scan(scan)
    (part,) = drive.split_into_parts()
    return HindsightMap(drive, part, 0.1)


def measure_kept_fraction(map_points, xyz):
    return np.mean(cKDTree(map_points).query(xyz, distance_upper_bound=0.1)[0] < 0.1)


@pytest.fixture(scope="module")
def yard():
    return [simulate_yard(index / 10, index / 5) for index in range(28)]


@pytest.fixture(scope="module")
def yard_map(yard, shared_segmenter, tmp_path_factory):
    scans = [scan._replace(pose=UTM @ scan.pose) for scan, _ in yard]
    return build_map(shared_segmenter, tmp_path_factory.mktemp("spool"), scans)


@pytest.mark.parametrize(
    ("label", "minimum", "maximum"),
    [(ROAD, 0.98, 1), (WALL, 0.98, 1), (PARKED, 0.95, 1), (PASSING, 0, 0.1), (WAITING, 0, 0.1)],
)
def test_map_keeps_only_what_never_moved(yard, yard_map, label, minimum, maximum):
    xyz = [transform_vectors(s.points[labels == label], UTM @ s.pose) for s, labels in yard[::3]]
    assert minimum <= measure_kept_fraction(yard_map.get_map().points, np.vstack(xyz)) <= maximum


def test_first_scan_gets_labels_from_the_later_ones(yard, yard_map):
    truth, hindsight = yard[0][1], yard_map.label_scan(yard_map.scans[0])
    assert hindsight.is_static[truth == WAITING].mean() < 0.1
    assert hindsight.is_static[truth == PARKED].mean() > 0.95
    semantic_map, is_wall = yard_map.get_map(), (truth == WALL) & hindsight.is_static
    xyz = transform_vectors(yard[0][0].points[is_wall], UTM @ yard[0][0].pose)
    nearest = cKDTree(semantic_map.points).query(xyz)[1]
    assert np.mean(semantic_map.probability[nearest] == hindsight.probability[is_wall]) > 0.7
    assert ((hindsight.probability > 0) == (hindsight.label > 0)).all()


def test_memory_does_not_grow_on_a_looped_drive(yard, segmenter, tmp_path):
    lap, peaks, point_counts = [scan for scan, _ in yard[:3] + yard[1:2]], [], []
    for lap_count in (1, 2, 6):  # the first run compiles
        scans = (scan._replace(stamp=i / 10) for i, scan in enumerate(lap * lap_count))
        if lap_count > 1:
            tracemalloc.start()
        point_counts.append(len(build_map(segmenter, tmp_path, scans).get_map().label))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.15 * peaks[1]
    assert point_counts[2] < 1.15 * point_counts[1]


def test_voxel_holds_the_weighted_mean_and_the_majority():
    grid, labels = VoxelGrid(0.5, UTM[:3, 3]), np.array([1, 2, 3, 4, 4, 4, 4, 5], np.uint16)
    xyz = np.random.default_rng(0).uniform(-0.45, -0.05, (8, 3)).astype(np.float32)
    pose, weight = np.eye(4), np.linspace(1, 2, 8, dtype=np.float32)
    pose[:3, 3] = UTM[:3, 3].round()
    grid.insert_points(xyz, pose, weight, labels, np.ones(8), 0)
    expected = np.average(xyz, 0, weight) + pose[:3, 3]
    assert np.abs(grid.compute_positions() - expected).max() < 1e-5
    assert grid.compute_labels(np.arange(1))[0].tolist() == [4]
    assert grid.find_rows(np.r_[xyz[:1], -xyz[:1]], pose).tolist() == [0, -1]
    with pytest.raises(LidarsegError, match="524 km"):
        grid.find_rows(xyz, np.eye(4))


def build_records(positions, resets=(0,), posed=(), has_times=False):
    records = []
    for number, x in enumerate(positions):
        start = max(reset for reset in resets if reset <= number)
        local = translate_pose(x - positions[start])
        world = UTM @ translate_pose(x) if number in posed else local
        reason = "reset" if number == start else None
        values = number, number / 10, "", reason, has_times, number in posed
        records.append(ScanRecord(*values, world, local, np.eye(4)))
    return records


def test_only_poses_join_runs_into_one_part():
    records = build_records(range(8), resets=(0, 3, 5), posed=(2, 5, 6, 7))
    posed, unposed = split_into_parts(records)
    assert [scan.record.number for scan in unposed] == [3, 4]
    assert [scan.pose[0, 3] for scan in unposed] == [0, 1]
    for scan in posed:  # scans 0 and 1 precede the first pose
        assert np.allclose(scan.pose, UTM @ translate_pose(scan.record.number), 0, 1e-6)


@pytest.mark.parametrize(("step", "expected"), [(1.0, [True, False]), (0.0, [False, False])])
def test_first_sweep_is_skewed_only_in_motion(step, expected):
    (part,) = split_into_parts(build_records([0, step], has_times=True))
    assert [scan.is_skewed for scan in part] == expected


def test_map_is_deskewed(yard, segmenter, tmp_path):
    scans = []
    for index in range(4):  # at 10 m/s, the end walls move by up to 1 m during a sweep
        scan, _ = simulate_yard(index / 10, index)
        times = np.arctan2(scan.points[:, 1], scan.points[:, 0]) % (2 * np.pi) / (20 * np.pi)
        scan.points[:, 0] -= 10 * times
        scans.append(scan._replace(times=times))
    x, y, z = build_map(segmenter, tmp_path, scans).get_map().points.T
    is_end_wall = (x > 28) & (np.abs(y) < 9) & (z > 1)
    assert np.percentile(np.abs(x[is_end_wall] - 32.5), 95) < 0.05


@pytest.mark.parametrize("suffix", [".pcd", ".ply", ".las", ".laz"])
def test_map_command_keeps_utm_precision(sequence, simulated, segmenter, tmp_path, suffix):
    (sequence / "calib.txt").unlink()
    poses, output = np.array([UTM @ scan.pose for scan in simulated]), tmp_path / f"map{suffix}"
    np.savetxt(sequence / "poses.txt", poses[:, :3].reshape(-1, 12))
    for file in islice(sorted(sequence.glob("velodyne/*")), 2, None):
        file.unlink()
    run_command("map", sequence, "-o", output)
    cloud, trajectory = read_scan_file(output), read_trajectory(Path(f"{output}.tum"))
    road = simulated[1].points[simulated[1].labels == ROAD]
    assert measure_kept_fraction(cloud.points[:, :3], transform_vectors(road, poses[1])) > 0.98
    assert np.allclose(trajectory.poses, poses[:2], 0, 1e-5)
    assert trajectory.stamps.tolist() == [0, 0.1]
    table = cloud.table
    assert (
        ROAD in table["label"] and 0 < table["probability"].min() < table["probability"].max() <= 1
    )
    blue = table["rgb"].view(np.uint32) if suffix == ".pcd" else table["blue"]
    assert (blue & 0xFF == build_colour_table(segmenter.classes)[table["label"]] & 0xFF).all()


def test_map_of_georeferenced_clouds_stays_in_their_frame(yard, tmp_path):
    clouds = [transform_vectors(scan.points, UTM @ scan.pose) for scan, _ in yard[:10:2]]
    for index, xyz in enumerate(clouds):
        fields, viewpoint = dict(zip("xyz", xyz.T, strict=True)), UTM @ yard[2 * index][0].pose
        write_cloud(tmp_path / f"scans/{index}.pcd", fields, viewpoint=viewpoint)
    run_command("map", tmp_path / "scans", "-o", tmp_path / "map.laz")
    points = read_scan_file(tmp_path / "map.laz").points[:, :3]
    assert measure_kept_fraction(points, clouds[-1][yard[8][1] == WALL]) > 0.98
    position = read_trajectory(tmp_path / "map.laz.tum").poses[-1, :3, 3]
    assert np.linalg.norm(position - (UTM @ yard[8][0].pose)[:3, 3]) < 0.1


def test_unrelated_scans_become_parts_under_the_output_policy(yard, simulated, tmp_path, caplog):
    scans, output = tmp_path / "scans", tmp_path / "out/map.pcd"
    scans.mkdir()
    clouds = [yard[0][0].points, np.zeros((0, 4), np.float32), yard[1][0].points]
    for index, points in enumerate([*clouds, simulated[0].points]):
        points.tofile(scans / f"{index}.bin")
    run_command("map", scans, "-o", output)
    names = ["map.part2.pcd", "map.part2.pcd.tum", "map.pcd", "map.pcd.tum"]
    assert sorted(file.name for file in output.parent.iterdir()) == names
    assert "2 parts" in caplog.text and "scan 3" in caplog.text
    positions = read_trajectory(Path(f"{output}.tum")).poses[:, :3, 3]
    assert np.allclose(positions, [[0, 0, 0], [0.2, 0, 0]], atol=0.05)

    with pytest.raises(LidarsegError, match="--overwrite"):
        run_command("map", scans, "-o", output)
    run_command("map", scans / "0.bin", "-o", output, "--overwrite")
    assert sorted(file.name for file in output.parent.iterdir()) == names[2:]
    Path(f"{output}.tum").write_text("user data")
    with pytest.raises(LidarsegError, match=r"map\.pcd\.tum: exists and is not recognised"):
        run_command("map", scans, "-o", output, "--overwrite")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("map", "-o", "a.txt"), "suffix"),
        (("map", "-o", "a.pcd", "--voxel-size", "nan"), "--voxel-size nan"),
        (("map", "-o", "a.pcd", "--temporal", "none"), "has no pose"),
        (("view", "-o", "a.png"), "suffix"),
        (("view", "-o", "a.rrd", "--start", "1"), "fewer than 2 scans"),
    ],
)
def test_invalid_request_writes_nothing(yard, tmp_path, monkeypatch, arguments, message):
    if arguments[0] == "view":
        pytest.importorskip("rerun")
    monkeypatch.chdir(tmp_path)
    yard[0][0].points.tofile("scan.bin")
    with pytest.raises(LidarsegError, match=message):
        run_command(*arguments, "scan.bin")
    assert [file.name for file in tmp_path.iterdir()] == ["scan.bin"]


def test_view_saves_scans_objects_and_map(sequence, simulated, tmp_path):
    reader_type = pytest.importorskip("rerun.chunk").RrdReader
    output = tmp_path / "drive.rrd"
    run_command("view", sequence, "-o", output, "--count", 1)
    with pytest.raises(LidarsegError, match="--overwrite"):
        run_command("view", sequence, "-o", output)
    run_command("view", sequence, "-o", output, "--start", 1, "--overwrite")
    columns = {}
    for chunk in reader_type(output).stream():
        batch = chunk.to_record_batch()
        for name in batch.schema.names:
            columns.setdefault((chunk.entity_path, name), []).extend(batch[name])
    assert sorted(cell.as_py() for cell in columns["/sensor/scan", "scan"]) == [1, 2, 3, 4]
    assert len(columns["/sensor/scan", "Points3D:positions"][0]) > 0.9 * len(simulated[1].points)
    assert ROAD in columns["/map", "Points3D:class_ids"][0].as_py()
    assert len(columns["/sensor/objects", "Boxes3D:centers"][-1]) > 0
    (strip,) = columns["/trajectory", "LineStrips3D:strips"][0].as_py()
    assert np.allclose(np.linalg.norm(strip, axis=1), [0, 0.8, 1.6, 2.4], atol=0.05)


def test_view_without_a_display_names_the_alternative(monkeypatch):
    viewer = pytest.importorskip("lidarseg_ros.visualisation.viewer")
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(LidarsegError, match=r"-o drive\.rrd"):
        viewer.check_display()


def test_real_drive_loses_its_traffic(data, tmp_path):
    sequence, output = data / "scoring/sequences/argoverse", tmp_path / "map.pcd"
    run_command("map", sequence, "-o", output)
    script = Path(__file__).parents[1] / "scripts/check_map"
    lines = subprocess.check_output([sys.executable, script, sequence, output], text=True)
    parked, driving, _ = (float(line.split(": ")[1].split("%")[0]) for line in lines.splitlines())
    assert parked >= 92 and driving <= 5
