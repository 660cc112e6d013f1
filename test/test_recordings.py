import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import time

import numpy as np
import pytest
import zstandard
from mcap.writer import Writer as McapWriter
from rosbags import rosbag1, rosbag2
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from lidarseg_ros import LidarsegError
from lidarseg_ros.batch.bag_output import write_bag
from lidarseg_ros.io import pointcloud2
from lidarseg_ros.io.bags.reader import Bag
from lidarseg_ros.io.bags.translation import TYPES
from lidarseg_ros.io.bags.writer import BUILD, create_bag
from lidarseg_ros.io.drivers import CLOUD
from lidarseg_ros.io.recordings import open_recording
from lidarseg_ros.labeller import Labeller

SCANS = np.random.default_rng(0).normal(0, 9, (8, 33_000, 4)).astype(np.float32)
ROS1, NOTE = get_typestore(Stores.ROS1_NOETIC), "my_msgs/msg/Note"
ROS1.register(get_types_from_msg("Header header\nstring text", NOTE))
BAG_NAMES = ["in.db3", "in.mcap", "ros1.mcap", "in.bag", "lz4.bag", "bz2.bag"]


def write_recording(path, topics=("/lidar",)):
    clouds = [
        (n * 10**8, BUILD.build_cloud(points, n * 10**8)) for n, points in enumerate(SCANS, 1)
    ]
    if path.suffix == ".bag":
        writer = rosbag1.Writer(path)
        writer.chunk_threshold = 100_000
        if path.stem != "in":
            writer.set_compression(writer.CompressionFormat[path.stem.upper()])
        with writer:
            lidar = writer.add_connection("/lidar", CLOUD, typestore=ROS1)
            notes = writer.add_connection("/notes", NOTE, typestore=ROS1, latching=1)
            header = ROS1.types["std_msgs/msg/Header"](3, BUILD.build_time(5), "here")
            writer.write(notes, 5, ROS1.serialize_ros1(ROS1.types[NOTE](header, "hello"), NOTE))
            for stamp, cloud in clouds:
                writer.write(
                    lidar, stamp, TYPES.cdr_to_ros1(TYPES.serialize_cdr(cloud, CLOUD), CLOUD)
                )
    elif path.name == "ros1.mcap":
        with path.open("wb") as file:
            writer = McapWriter(file, chunk_size=100_000)
            writer.start("ros1")
            definition = ROS1.generate_msgdef(CLOUD)[0].encode()
            schema = writer.register_schema("sensor_msgs/PointCloud2", "ros1msg", definition)
            lidar = writer.register_channel("/lidar", "ros1", schema)
            for stamp, cloud in clouds:
                data = TYPES.cdr_to_ros1(TYPES.serialize_cdr(cloud, CLOUD), CLOUD)
                writer.add_message(lidar, stamp, bytes(data), stamp)
            writer.finish()
    else:
        with create_bag(path) as writer:
            for stamp, cloud in clouds:
                for topic in topics:
                    writer.write(topic, stamp, cloud)
    return path


def read_points(path):
    return [scan.points for scan in open_recording(path)]


@pytest.mark.parametrize("name", BAG_NAMES)
def test_each_storage_is_read_and_converted(tmp_path, name):
    np.testing.assert_array_equal(read_points(write_recording(tmp_path / name)), SCANS)
    assert len(list(write_bag(open_recording(tmp_path / name), tmp_path / "out"))) == len(SCANS)
    with AnyReader([tmp_path / "out"]) as reader:
        messages = [(c, reader.deserialize(raw, c.msgtype)) for c, _, raw in reader.messages()]
    assert messages[-1][1].data.tobytes() == SCANS[-1].tobytes()
    if name.endswith(".bag"):
        connection, note = messages[0]
        assert (note.header.frame_id, note.text) == ("here", "hello")
        assert connection.ext.offered_qos_profiles[0].durability.name == "TRANSIENT_LOCAL"


@pytest.mark.parametrize("name", BAG_NAMES)
def test_truncated_bag_is_read_with_a_warning(tmp_path, caplog, name):
    path = write_recording(tmp_path / name)
    original = path.read_bytes()
    for fraction in np.random.default_rng(0).uniform(0.4, 0.95, 3):
        path.write_bytes(original[: int(fraction * len(original))])
        caplog.clear()
        scans = read_points(path)
        assert fraction * len(SCANS) - 3 < len(scans) < len(SCANS) and "truncated" in caplog.text
        np.testing.assert_array_equal(scans, SCANS[: len(scans)])
    for invalid_data in (b"", original[:50], b"something else" * 99):
        path.write_bytes(invalid_data)
        with pytest.raises(LidarsegError, match=name):
            read_points(path)


def test_the_log_of_a_killed_recorder_is_read(tmp_path):
    database = sqlite3.connect(write_recording(tmp_path / "in.db3"), isolation_level=None)
    database.execute("PRAGMA journal_mode=WAL")
    database.execute("INSERT INTO messages SELECT 99, topic_id, 9e9, data FROM messages LIMIT 1")
    (tmp_path / "recovered").mkdir()
    for name in ("in.db3", "in.db3-wal"):
        shutil.copy(tmp_path / name, tmp_path / "recovered")
    database.close()
    assert len(read_points(tmp_path / "recovered")) == len(SCANS) + 1


@pytest.mark.parametrize("metadata", [None, "", "rosbag2_bagfile_information:\n  version:\n"])
def test_bag_directory_needs_no_metadata(tmp_path, metadata):
    directory = tmp_path / "my bag #1?"
    write_recording(tmp_path / "in").rename(directory)
    (directory / "metadata.yaml").unlink()
    if metadata is not None:
        (directory / "metadata.yaml").write_text(metadata)
    (directory / "in_1.db3.zstd").write_bytes(
        zstandard.compress((directory / "in.db3").read_bytes())
    )
    np.testing.assert_array_equal(read_points(directory), [*SCANS, *SCANS])


def test_compressed_messages_are_read(tmp_path):
    writer = rosbag2.Writer(tmp_path / "in", version=9)
    writer.set_compression(rosbag2.CompressionMode.MESSAGE, rosbag2.CompressionFormat.ZSTD)
    with writer:
        lidar = writer.add_connection("/lidar", CLOUD, typestore=TYPES)
        writer.write(lidar, 1, TYPES.serialize_cdr(BUILD.build_cloud(SCANS[0], 1), CLOUD))
    np.testing.assert_array_equal(read_points(tmp_path / "in"), SCANS[:1])


def test_several_cloud_topics_are_listed(tmp_path):
    path = write_recording(tmp_path / "in.db3", ["/front", "/rear"])
    with pytest.raises(LidarsegError, match="one of: /front, /rear"):
        open_recording(path)
    assert len(list(open_recording(path, "rear"))) == len(SCANS)


def test_output_is_never_the_input_or_inside_it(lidarseg, tmp_path):
    bag, scan = write_recording(tmp_path / "in"), tmp_path / "a.bin"
    SCANS[0].tofile(scan)
    assert "inside" in lidarseg("convert", bag, "-o", bag / "more.db3", fails=True)
    assert "a directory" in lidarseg("segment", scan, "-o", scan, "--overwrite", fails=True)
    assert scan.read_bytes() == SCANS[0].tobytes()


@pytest.mark.parametrize("output", ["labels", "out.mcap"])
def test_interrupted_run_reports_its_scan_count(tmp_path, simulated, output):
    (tmp_path / "in").mkdir()
    simulated[0].points.tofile(tmp_path / "in/0.bin")
    for number in range(1, 500):
        (tmp_path / f"in/{number}.bin").symlink_to("0.bin")
    command = [sys.executable, "-m", "lidarseg_ros", "segment", "in", "-o", output]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        for _ in range(2000):
            temporary_sizes = [p.stat().st_size for p in tmp_path.glob(".lidarseg-*/bag/*.mcap")]
            if any(tmp_path.glob(".lidarseg-*/labels/2.label")) or sum(temporary_sizes) > 20e6:
                break
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
        stderr = process.communicate(timeout=60)[1]
    assert (
        process.returncode and "Traceback" not in stderr and not list(tmp_path.rglob(".lidarseg-*"))
    )
    pattern = (
        rf"error: terminated by SIGTERM. Stopped after \d+ of 500 scans: {output} was not written"
    )
    assert re.fullmatch(pattern, stderr.splitlines()[-1]) and not (tmp_path / output).exists()


@pytest.mark.parametrize(
    ("name", "count", "beam_count"),
    [
        ("vlp16-packets", 4, 16),
        ("vlp32-packets", 5, 32),
        ("ouster-ros1.mcap", 2, 64),
        ("pointcloud2.cdr", 1, 32),
        ("nuscenes.pcd.bin", 1, 32),
        ("livox.pcd", 1, None),
    ],
)
def test_real_recordings_are_labelled(data, tmp_path, segmenter, name, count, beam_count):
    recording = open_recording(data / "recordings" / name)
    list(write_bag(recording, tmp_path / "out", Labeller(segmenter)))
    clouds = list(Bag(tmp_path / "out").read_messages("/points_labelled"))
    assert len(clouds) == count
    assert segmenter.sensor.beams == (beam_count and pytest.approx(beam_count, rel=0.2))
    labels = pointcloud2.view_records(clouds[-1])["label"]
    is_distant = np.linalg.norm(pointcloud2.decode_cloud(clouds[-1])[0][:, :3], axis=1) > 4
    assert labels.ravel()[is_distant].all() and len(np.unique(labels)) > 4
    if hasattr(recording, "bag"):
        expected = {channel.topic: size for channel, size in recording.bag.counts.items()}
        written = {channel.topic: size for channel, size in Bag(tmp_path / "out").counts.items()}
        assert written.items() >= (expected | {"/points_labelled": count}).items()


def test_no_ground_is_detected_in_a_room_whose_floor_is_occluded(data, segmenter):
    for scan in open_recording(data / "recordings/ouster-ros1.mcap"):
        segmenter(scan.points)
        assert segmenter.sensor.height is None
