from io import BytesIO

import layouts
import numpy as np
import pytest
from mcap.reader import NonSeekingReader, SeekingReader
from mcap.stream_reader import StreamReader
from rosbags.highlevel import AnyReader
from scipy.spatial.transform import Rotation

from lidarseg_ros import LidarsegError
from lidarseg_ros.batch.bag_output import write_bag
from lidarseg_ros.batch.bag_types import create_channel, serialise_message
from lidarseg_ros.geometry.poses import build_pose
from lidarseg_ros.io import pointcloud2
from lidarseg_ros.io.bags.reader import Bag
from lidarseg_ros.io.bags.translation import TYPES
from lidarseg_ros.io.bags.writer import BUILD, create_bag
from lidarseg_ros.io.drivers import CLOUD
from lidarseg_ros.io.recordings import open_recording
from lidarseg_ros.labeller import Labeller
from lidarseg_ros.outputs.topics import LATCHED_TOPICS, SCAN_TOPICS, resolve_topic
from lidarseg_ros.settings import BagSettings

MOUNTING = build_pose([1.0, 0.2, 1.5], Rotation.from_euler("z", 1.0))


def write_input_bag(path, scans, topics):
    """Odometry tracks base_link, and each pose is recorded after its cloud."""
    with create_bag(path) as writer:
        for points, _, pose, stamp in scans:
            time = round((stamp + 50) * 1e9)
            odometry = BUILD.build_odometry(pose @ np.linalg.inv(MOUNTING), time)
            static = BUILD.build_tf(MOUNTING, time)
            odometry.header.frame_id = "world"
            odometry.child_frame_id = static.transforms[0].header.frame_id = "base_link"
            messages = {
                "/lidar": BUILD.build_cloud(points, time),
                "/ekf": odometry,
                "/tf_static": static,
            }
            for delay, topic in enumerate(topics):
                writer.write(topic, time + delay, messages[topic])


def read_bag(path):
    topics = {}
    with AnyReader([path]) as reader:
        for connection, time, raw in reader.messages():
            topics.setdefault(connection.topic, []).append((time, bytes(raw)))
    return topics


@pytest.mark.parametrize(
    "topics", [["/lidar", "/ekf", "/tf_static"], ["/lidar", "/ekf"], ["/lidar"]], ids=len
)
def test_bag_is_labelled_with_odometry_or_registration(
    lidarseg, simulated, segmenter, tmp_path, topics
):
    write_input_bag(tmp_path / "in", simulated, topics)
    lidarseg("segment", tmp_path / "in", "-o", tmp_path / "out", "--device", "cpu")
    written = read_bag(tmp_path / "out")
    clouds, original = written["/points_labelled"], read_bag(tmp_path / "in")
    assert {topic: written[topic] for topic in original} == original
    assert {topic: len(written[topic]) for topic in written.keys() - original} == {
        **dict.fromkeys(["/points_labelled", "/objects", "/object_markers"], len(simulated)),
        **dict.fromkeys(["/legend", "/label_info", "/semantic_map"], 1),
        "/lidarseg/odometry": len(simulated),
    }
    odometry = TYPES.deserialize_cdr(written["/lidarseg/odometry"][-1][1], "nav_msgs/msg/Odometry")
    assert odometry.header.frame_id == ("world" if len(topics) == 3 else "velodyne_odom")
    for (_, raw), scan in zip(clouds, simulated, strict=True):
        cloud = TYPES.deserialize_cdr(raw, "sensor_msgs/msg/PointCloud2")
        np.testing.assert_array_equal(pointcloud2.decode_cloud(cloud)[0], scan.points)
        expected = segmenter(scan.points, scan.pose if len(topics) == 3 else None, scan.stamp)
        assert (
            np.abs(pointcloud2.view_records(cloud)["probability"] - expected.probability).mean()
            < 1e-5
        )


def test_invalid_arguments_are_reported_and_nothing_is_written(lidarseg, simulated, tmp_path):
    bag, out = tmp_path / "in", tmp_path / "out"
    write_input_bag(bag, simulated[:1], ["/lidar", "/ekf"])
    assert "exists" in lidarseg("segment", bag, "-o", bag, fails=True)
    assert "/lidar" in lidarseg("segment", bag, "-o", out, "--topic", "/x", fails=True)
    assert "/ekf" in lidarseg("segment", bag, "-o", out, "--odom-topic", "/x", fails=True)
    next(bag.glob("*.db3")).write_bytes(b"not a database" * 99)
    assert str(bag) in lidarseg("segment", bag, "-o", out, fails=True)
    assert list(tmp_path.iterdir()) == [bag]


def test_every_layout_is_labelled_and_malformed_clouds_are_skipped(lidarseg, segmenter, tmp_path):
    cases = layouts.build_cases()
    with create_bag(tmp_path / "in.mcap") as writer:
        for time, case in enumerate(cases.values()):
            writer.write("/lidar", time, case.cloud)
    lidarseg("segment", tmp_path / "in.mcap", "-o", tmp_path / "out", "--device", "cpu")
    written = read_bag(tmp_path / "out")
    assert len(written["/lidar"]) == len(cases)
    layouts.assert_cases_labelled(cases, [raw for _, raw in written["/points_labelled"]], segmenter)


def decode_bag(path):
    """Decode with the definitions that the bag stores."""
    topics = {}
    with AnyReader([path]) as reader:
        for connection, _, raw in reader.messages():
            message = reader.deserialize(raw, connection.msgtype)
            topics.setdefault(connection.topic, []).append(message)
    return topics


def test_labelled_drive_has_all_outputs_twist_and_base_link(
    sequence, simulated, segmenter, tmp_path
):
    path, settings = tmp_path / "out.mcap", BagSettings(outputs="all", map_period=0.2)
    list(write_bag(open_recording(sequence), path, Labeller(segmenter), settings=settings))
    topics = decode_bag(path)
    assert topics.keys() >= set(map(resolve_topic, SCAN_TOPICS | LATCHED_TOPICS))
    assert len(topics["/semantic_map"]) == 3 and topics["/objects"][-1].detections
    (static,) = topics["/tf_static"][0].transforms
    assert (static.header.frame_id, static.child_frame_id) == ("base_link", "velodyne")
    (moving,) = topics["/tf"][0].transforms
    assert (moving.header.frame_id, moving.child_frame_id) == ("odom", "base_link")
    assert topics["/tracked_objects"][-1].header.frame_id == "odom"
    assert len(topics["/tracked_objects"][-1].objects) == len(topics["/objects"][-1].detections)
    assert 1 < np.nanmin(topics["/obstacle_scan"][-1].ranges) < 10
    expected_speed = np.linalg.norm(simulated[1].pose[:3, 3] - simulated[0].pose[:3, 3]) / 0.1
    for message in topics["/odom"] + topics["/lidarseg/odometry"][1:]:
        assert (message.header.frame_id, message.child_frame_id) == ("odom", "velodyne")
        assert message.twist.twist.linear.x == pytest.approx(expected_speed, rel=0.1)


def test_input_topic_named_like_an_output_is_kept(simulated, segmenter, tmp_path, caplog):
    with create_bag(tmp_path / "in") as writer:
        writer.write("/lidar", 1, BUILD.build_cloud(simulated[0].points[::8], 1))
        writer.write("/objects", 1, BUILD.build_header(1, "camera"))
    recording = open_recording(tmp_path / "in")
    list(write_bag(recording, tmp_path / "out", Labeller(segmenter)))
    assert read_bag(tmp_path / "out")["/objects"] == read_bag(tmp_path / "in")["/objects"]
    assert "/objects is not written" in caplog.text
    settings = BagSettings(outputs="points_statik")
    with pytest.raises(LidarsegError, match="the nearest is 'points_static'"):
        list(write_bag(recording, tmp_path / "other", Labeller(segmenter), settings=settings))


def test_row_step_of_the_whole_cloud_is_labelled(data, segmenter, tmp_path):
    recording = open_recording(data / "odd-inputs/row-step-is-whole-cloud.mcap")
    list(write_bag(recording, tmp_path / "out", Labeller(segmenter)))
    (cloud,) = decode_bag(tmp_path / "out")["/points_labelled"]
    assert (cloud.height, cloud.row_step) == (16, 240 * cloud.point_step)
    assert pointcloud2.view_records(cloud)["label"].all()


def test_mcap_equals_sqlite_and_its_indexes_locate_every_message(tmp_path, simulated):
    clouds = [BUILD.build_cloud(simulated[0].points[::step], step) for step in (1, 7, 2, 999)]
    clouds[1].is_dense = False
    expected = [bytes(TYPES.serialize_cdr(cloud, CLOUD)) for cloud in clouds]
    for name in ("a.mcap", "a.db3"):
        with create_bag(tmp_path / name) as writer:
            for time, cloud in enumerate(clouds, 5):
                channel = create_channel(f"/lidar{time % 2}", CLOUD, False)
                writer.write_parts(channel, time, serialise_message(cloud))
        assert [data for _, _, data in Bag(tmp_path / name).read_records()] == expected

    contents, located = (tmp_path / "a.mcap").read_bytes(), {}
    for reader_type in (NonSeekingReader, SeekingReader):
        messages = reader_type(BytesIO(contents), validate_crcs=True).iter_messages()
        assert [message.data for _, _, message in messages] == expected
    reader = SeekingReader(BytesIO(contents))
    assert [record.name for record in reader.iter_metadata()] == ["rosbag2"]
    summary = reader.get_summary()
    assert (summary.statistics.message_start_time, summary.statistics.message_end_time) == (5, 8)
    assert len(summary.chunk_indexes) == summary.statistics.chunk_count > 1

    def read_record(data):
        return next(StreamReader(BytesIO(data), skip_magic=True, emit_chunks=True).records)

    for index in summary.chunk_indexes:
        chunk = read_record(contents[index.chunk_start_offset :][: index.chunk_length])
        for index_offset in index.message_index_offsets.values():
            for time, offset in read_record(contents[index_offset:]).records:
                located[time] = read_record(chunk.data[offset:]).data
    assert located == dict(enumerate(expected, 5))
