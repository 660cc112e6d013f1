import json
import re
import zipfile

import numpy as np
import pytest
from PIL import Image
from rosbags.highlevel import AnyReader

from lidarseg_ros.io.datasets import find_labelled_scans
from lidarseg_ros.io.messages import to_pose_matrix


def test_segment_writes_what_the_api_gives(lidarseg, sequence, simulated, segmenter, tmp_path):
    lidarseg("segment", sequence, "-o", tmp_path / "out", "--device", "cpu")
    for number, scan in enumerate(simulated):
        written = np.fromfile(tmp_path / f"out/{number:06}.label", "<u4")
        assert np.mean(written == segmenter(scan.points, scan.pose, scan.stamp).label) > 0.9999
    assert len(list((tmp_path / "out").iterdir())) == len(simulated)


def test_segment_takes_one_scan_or_a_folder(lidarseg, sequence, tmp_path):
    lidarseg("segment", sequence / "velodyne/000000.bin", "-o", tmp_path / "one.label")
    lidarseg("segment", sequence / "velodyne", "-o", tmp_path / "all")
    assert (tmp_path / "one.label").read_bytes() == (tmp_path / "all/000000.label").read_bytes()


def test_segment_spares_true_labels(lidarseg, sequence, simulated):
    assert "exists" in lidarseg("segment", sequence, "-o", sequence / "labels", fails=True)
    assert (sequence / "labels/000000.label").read_bytes() == simulated[0].labels.tobytes()


@pytest.mark.parametrize(
    ("command", "output"), [("segment", "o"), ("convert", "o"), ("render", "o.gif")]
)
def test_a_cut_scan_is_named_and_nothing_is_written(lidarseg, sequence, tmp_path, command, output):
    (sequence / "velodyne/000004.bin").write_bytes(b"cut")
    assert "000004.bin" in lidarseg(command, sequence, "-o", tmp_path / output, fails=True)
    assert [path.name for path in tmp_path.iterdir()] == ["dataset"]


def test_a_bad_flag_gets_one_line(lidarseg, sequence, tmp_path):
    line = lidarseg("segment", sequence, "-o", tmp_path / "o", "--temporal", "x", fails=True)
    assert "temporal" in line and "bayes" in line


def test_render(lidarseg, sequence, tmp_path):
    lidarseg("render", sequence, "-o", tmp_path / "a.gif", "--count", 3, "--versus-single")
    assert (Image.open(tmp_path / "a.gif").n_frames, Image.open(tmp_path / "a.gif").width) == (
        3,
        2048,
    )
    lidarseg("render", sequence, "-o", tmp_path / "a.png", "--labels", sequence / "labels")
    picture = np.array(Image.open(tmp_path / "a.png").convert("RGB"))
    road_ahead = picture[270:290, 570:600].reshape(-1, 3)
    assert (road_ahead == [0x7D, 0x7F, 0x8C]).all(axis=1).mean() > 0.5


def test_convert_keeps_points_poses_and_times(lidarseg, sequence, simulated, tmp_path):
    lidarseg("convert", sequence, "-o", tmp_path / "bag")
    topics = {}
    with AnyReader([tmp_path / "bag"]) as reader:
        for connection, time, raw in reader.messages():
            message = reader.deserialize(raw, connection.msgtype)
            topics.setdefault(connection.topic, []).append((time, message))
    rows = zip(simulated, topics["/velodyne_points"], topics["/odom"], topics["/tf"], strict=True)
    for scan, (time, cloud), (_, odometry), (_, tf) in rows:
        assert cloud.data.tobytes() == scan.points.tobytes()
        assert time / 1e9 == pytest.approx(scan.stamp + 1)
        pose, transform = odometry.pose.pose, tf.transforms[0].transform
        np.testing.assert_allclose(
            to_pose_matrix(pose.position, pose.orientation), scan.pose, atol=1e-9
        )
        np.testing.assert_allclose(
            to_pose_matrix(transform.translation, transform.rotation), scan.pose, atol=1e-9
        )
    assert "exists" in lidarseg("convert", sequence, "-o", tmp_path / "bag", fails=True)


def test_true_labels_score_100_and_absent_classes_are_named(lidarseg, sequence):
    printed = lidarseg("evaluate", sequence.parents[1], "--predictions", sequence / "labels")
    assert "mIoU 100.0" in printed and "absent" in printed


def test_a_submission_has_the_benchmarks_layout(lidarseg, sequence, simulated, tmp_path):
    lidarseg("evaluate", sequence, "--submission", tmp_path / "s.zip")
    archive = zipfile.ZipFile(tmp_path / "s.zip")
    assert archive.namelist()[:3] == ["sequences/", "sequences/08/", "sequences/08/predictions/"]
    labels = np.frombuffer(archive.read("sequences/08/predictions/000004.label"), "<u4")
    assert np.mean(labels == simulated[4].labels & 0xFFFF) > 0.8


def test_plots(lidarseg, sequence, simulated, tmp_path):
    pytest.importorskip("matplotlib")
    printed = lidarseg("evaluate", sequence, "--confusion", tmp_path / "confusion.png")
    assert "Flicker" in printed and "Calibration error" in printed
    printed = lidarseg("stats", sequence.parents[1], "-o", tmp_path / "stats.png")
    assert f"{sum(len(scan.points) for scan in simulated):,}" in printed
    assert [Image.open(tmp_path / f"{n}.png").format for n in ("confusion", "stats")] == ["PNG"] * 2


def test_bench_reports_every_stage(lidarseg):
    printed = lidarseg("bench", "--scans", 3, "--sensor", "vlp16", "--no-yardstick")
    rows = re.findall(r"^ *([a-z ]+?) +(\d+\.\d) +(\d+\.\d) *$", printed, re.MULTILINE)
    medians = {stage: float(median) for stage, median, _ in rows}
    total = medians.pop("points in to labels out")
    assert {"projection", "motion", "network", "fusion", "labels"} <= medians.keys()
    assert medians["network"] > 0 and total >= max(medians.values())
    assert all(float(median) <= float(percentile) for _, median, percentile in rows)


def test_nuscenes_is_read_in_its_own_layout(tmp_path):
    points = np.arange(30, dtype=np.float32).reshape(2, 3, 5)
    tables = {
        "scene": [{"token": "S", "name": "scene-0061"}],
        "sample": [{"token": "K", "scene_token": "S"}],
        "sample_data": [
            {"token": f"d{n}", "sample_token": "K", "timestamp": 9 - n, "filename": f"{n}.pcd.bin"}
            for n in range(3)
        ],
        "lidarseg": [
            {"sample_data_token": f"d{n}", "filename": f"{n}_lidarseg.bin"} for n in (0, 1)
        ],
    }
    (tmp_path / "v1.0-mini").mkdir()
    for name, rows in tables.items():
        (tmp_path / f"v1.0-mini/{name}.json").write_text(json.dumps(rows))
    for n in (0, 1):
        points[n].tofile(tmp_path / f"{n}.pcd.bin")
        np.uint8([17, 24, n]).tofile(tmp_path / f"{n}_lidarseg.bin")
    earlier, _ = find_labelled_scans(tmp_path / "v1.0-mini")
    assert find_labelled_scans(tmp_path / "v1.0-mini/scene-00*")[0] == earlier
    assert (earlier.sequence, earlier.read_labels().tolist()) == ("scene-0061", [17, 24, 1])
    np.testing.assert_array_equal(earlier.read()[0], points[1, :, :4])
