"""Bags and captures as recorders, bridges and drivers write them."""

import sqlite3
import struct
from contextlib import closing

import numpy as np
import pytest
from bag_builders import (
    POINTS,
    build_vlp16_packet,
    serialise_cloud,
    write_mcap,
    write_ros1_bag,
)
from mcap.reader import make_reader
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from typer.testing import CliRunner

from lidarseg_ros import LidarsegError
from lidarseg_ros.batch.bag_output import write_bag
from lidarseg_ros.cli import app
from lidarseg_ros.io.bags.reader import Bag
from lidarseg_ros.io.bags.translation import TYPES
from lidarseg_ros.io.bags.writer import BUILD, create_bag
from lidarseg_ros.io.drivers import CLOUD, LIVOX_SCANS, VELODYNE_SCAN
from lidarseg_ros.io.recordings import open_recording

pytestmark = pytest.mark.filterwarnings("ignore:Setting the:DeprecationWarning")  # the decoder's


def read_points(path):
    return [scan.points for scan in open_recording(path)]


def write_db3(path, indices=range(6)):
    with create_bag(path) as writer:
        for index in indices:
            time = (10 + index) * 10**8
            writer.write("/lidar", time, BUILD.build_cloud(POINTS[index], time))
    return path


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "options",
    [None, {}, {"chunk_size": 20_000}, {"use_chunking": False}, {"use_statistics": False}],
    ids=["db3", "mcap", "large chunks", "no chunks", "no index"],
)
def test_messages_stored_out_of_order_are_read_in_time_order(tmp_path, options, seed):
    order = np.random.default_rng(seed).permutation(6).tolist()
    if options is None:
        path = write_db3(tmp_path / "a.db3", order)
    else:
        path = write_mcap(tmp_path / "a.mcap", order, **options)
    np.testing.assert_array_equal(read_points(path), POINTS)


def test_blank_serialization_format_is_cdr(tmp_path):
    with closing(sqlite3.connect(write_db3(tmp_path / "a.db3"))) as database, database:
        database.execute("UPDATE topics SET serialization_format = ''")
    np.testing.assert_array_equal(read_points(tmp_path / "a.db3"), POINTS)


def test_bag_suffixes_may_be_upper_case(tmp_path):
    list(write_bag(open_recording(write_mcap(tmp_path / "A.MCAP")), tmp_path / "B.DB3"))
    assert (tmp_path / "B.DB3").is_file()
    np.testing.assert_array_equal(read_points(tmp_path / "B.DB3"), POINTS)


def test_ros1_connections_without_definition(tmp_path, caplog):
    clouds = [serialise_cloud(index, "ros1") for index in range(6)]
    connections = [
        ("/lidar", CLOUD, "", clouds),
        ("/raw", "vendor/msg/Scan", "", [(1, b"abc")] * 2),
    ]
    recording = open_recording(write_ros1_bag(tmp_path / "a.bag", connections))
    list(write_bag(recording, tmp_path / "b.mcap"))
    np.testing.assert_array_equal(read_points(tmp_path / "b.mcap"), POINTS)
    assert caplog.text.count("/raw cannot be copied: the bag has no definition of vendor") == 1


def test_mcap_channels_of_any_type_are_copied_unchanged(tmp_path):
    channels = [
        (
            "/feedback",
            "cdr",
            ("nav/action/Go_FeedbackMessage", "ros2msg", b"int8 a"),
            b"\0\1\0\0\5",
        ),
        ("/event", "cdr", ("std_srvs/srv/Empty_Event", "ros2idl", b"module a {};"), b"\0\1\0\0"),
        ("/json", "json", ("foxglove.Log", "jsonschema", b'{"type": "object"}'), b"{}"),
        ("/proto", "protobuf", ("a/b", "protobuf", b"\xff\x00\xfe"), b"\x08\x01"),
        ("/schemaless", "json", None, b"[1]"),
    ]
    recording = open_recording(write_mcap(tmp_path / "a.mcap", side_channels=channels))
    list(write_bag(recording, tmp_path / "b.mcap"))
    with (tmp_path / "b.mcap").open("rb") as file:
        copies = [
            (c.topic, c.message_encoding, s and (s.name, s.encoding, s.data), message.data)
            for s, c, message in make_reader(file, validate_crcs=True).iter_messages()
        ]
    assert copies[: len(channels)] == channels


@pytest.mark.parametrize("compression", ["NONE", "ZSTD", "LZ4"])
@pytest.mark.parametrize("is_truncated", [False, True])
def test_damaged_chunk_loses_only_its_messages_and_fails_the_command(
    tmp_path, compression, is_truncated
):
    path = write_mcap(tmp_path / "a.mcap", compression=compression)
    with path.open("rb") as file:
        start = make_reader(file).get_summary().chunk_indexes[2].chunk_start_offset + 3000
    data = bytearray(path.read_bytes())
    data[start : start + 50] = bytes(50)
    path.write_bytes(data[:-30] if is_truncated else data)
    result = CliRunner().invoke(app, ["convert", str(path), "-o", str(tmp_path / "b.mcap")])
    assert isinstance(result.exception, LidarsegError)
    assert "the chunk at 1.200 s is skipped" in str(result.exception)
    np.testing.assert_array_equal(read_points(tmp_path / "b.mcap"), POINTS[[0, 1, 3, 4, 5]])


@pytest.mark.parametrize("name", ["a.mcap", "a.db3", "a.bag"])
def test_corrupted_bags_give_scans_or_one_line(tmp_path, name):
    path, random = tmp_path / name, np.random.default_rng(0)
    if name == "a.bag":
        write_ros1_bag(path, [("/lidar", CLOUD, "", [serialise_cloud(0, "ros1")])], "LZ4")
    else:
        (write_mcap if name == "a.mcap" else write_db3)(path, range(2))
    original, error_count = np.fromfile(path, np.uint8), 0
    for _ in range(40):
        data = original.copy()
        data[random.integers(len(data), size=30)] = random.integers(256, size=30)
        data.tofile(path)
        try:
            assert all(points.shape[1:] == (4,) for points in read_points(path))
        except LidarsegError as error:
            assert name in str(error) and "\n" not in str(error)
            error_count += 1
    assert error_count


@pytest.mark.parametrize("frame", ["livox", "livox_frame", "lidar_1"])
@pytest.mark.parametrize("message_type", LIVOX_SCANS)
def test_livox_custom_messages_are_read_with_point_times(tmp_path, message_type, frame):
    is_ros1 = message_type == LIVOX_SCANS[0]
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    point_type = message_type.replace("CustomMsg", "CustomPoint")
    point_fields = "uint32 offset_time,float32 x,float32 y,float32 z,uint8 reflectivity,uint8 tag,"
    fields = "std_msgs/Header header,uint64 timebase,uint32 point_num,uint8 lidar_id,uint8[3] rsvd,"
    for name, text in [
        (point_type, point_fields + "uint8 line"),
        (message_type, fields + "CustomPoint[] points"),
    ]:
        store.register(get_types_from_msg(text.replace(",", "\n"), name))
    header = store.types["std_msgs/msg/Header"](*[7] * is_ros1, BUILD.build_time(5 * 10**9), frame)
    points = [store.types[point_type](i * 1000, *POINTS[0, i, :3], i, 0, i % 4) for i in range(99)]
    message = store.types[message_type](header, 5 * 10**9, 99, 0, np.zeros(3, np.uint8), points)
    if is_ros1:
        records = [(1, store.serialize_ros1(message, message_type))]
        path = write_ros1_bag(tmp_path / "a.bag", [("/livox", message_type, "", records)])
    else:
        data = bytes(store.serialize_cdr(message, message_type))
        channel = "/livox", "cdr", (message_type, "ros2msg", b""), data
        path = write_mcap(tmp_path / "a.mcap", [], side_channels=[channel])
    (scan,) = open_recording(path)
    np.testing.assert_array_equal(scan.points, np.c_[POINTS[0, :99, :3], np.arange(99)])
    np.testing.assert_array_equal(scan.times, 5e9 + 1000 * np.arange(99))
    assert (scan.stamp, scan.frame, scan.ring) == (5.0, frame, None)


@pytest.mark.parametrize("stamped_packet", [0, 74])
def test_velodyne_point_times_are_relative_to_the_header(tmp_path, stamped_packet):
    times = [10**10 + index * 1_327_000 for index in range(75)]
    packets = [
        TYPES.types["velodyne_msgs/msg/VelodynePacket"](
            BUILD.build_time(time), np.frombuffer(build_vlp16_packet(index), np.uint8)
        )
        for index, time in enumerate(times)
    ]
    header = BUILD.build_header(times[stamped_packet], "velodyne")
    with create_bag(tmp_path / "a.db3") as writer:
        writer.write("/packets", 1, TYPES.types[VELODYNE_SCAN](header, packets))
    list(write_bag(open_recording(tmp_path / "a.db3"), tmp_path / "b.db3"))
    (cloud,) = Bag(tmp_path / "b.db3").read_messages("/velodyne_points")
    layout = [(field.name, field.offset, field.datatype) for field in cloud.fields[3:]]
    assert layout == [("intensity", 12, 7), ("ring", 16, 4), ("time", 18, 7)]
    (scan,) = open_recording(tmp_path / "b.db3")
    expected = np.array([0, 0.0995]) - stamped_packet * 0.001327
    np.testing.assert_allclose([scan.times.min(), scan.times.max()], expected, atol=1e-3)


def test_velodyne_capture_is_split_into_sweeps(tmp_path):
    path = tmp_path / "a.pcap"
    ip = struct.pack("!BBHIBBH8x", 0x45, 0, 1234, 0, 64, 17, 0)
    headers = bytes(12) + b"\x08\x00" + ip + struct.pack("!4H", 2368, 2368, 1214, 0)
    file_header = struct.pack("<IHH4I", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 1)
    records = [
        struct.pack("<4I", 100, index * 1327, 1248, 1248) + headers + build_vlp16_packet(index)
        for index in range(3 * 75)
    ]
    path.write_bytes(file_header + b"".join(records))
    scans = list(recording := open_recording(path))
    assert len(recording) == len(scans) == 3
    assert sum(len(scan.points) for scan in scans) == 3 * 75 * 384
    np.testing.assert_allclose(np.diff([scan.stamp for scan in scans]), 0.1, atol=0.004)
    np.testing.assert_allclose(np.linalg.norm(scans[1].points[:, :3], axis=1), 10, atol=0.02)
    assert len(np.unique(scans[1].ring)) == 16
    for data in (file_header, b"not a capture" * 9):
        path.write_bytes(data)
        with pytest.raises(LidarsegError, match=r"a\.pcap: .*Velodyne"):
            open_recording(path)
