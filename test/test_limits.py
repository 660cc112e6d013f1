"""Small files that declare, or decompress to, more than the stated limits."""

import struct
import subprocess
import sys

import lz4.frame
import numpy as np
import pytest
import zstandard
from bag_builders import serialise_cloud, write_mcap, write_ros1_bag

from lidarseg_ros.inference.onnx_engine import OnnxEngine
from lidarseg_ros.io.cloud_writer import write_cloud
from lidarseg_ros.io.drivers import CLOUD
from lidarseg_ros.resources import get_resource_path

PCD = "FIELDS x y z a\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 {}\nPOINTS {}\nDATA {}\n"
READ_WITH_LIMITS = """
import resource, sys
from pathlib import Path
from lidarseg_ros import LidarsegError
from lidarseg_ros.io.recordings import open_recording

resource.setrlimit(resource.RLIMIT_DATA, (1500 << 20, 1500 << 20))
resource.setrlimit(resource.RLIMIT_CPU, (40, 40))
for path in sorted(Path(sys.argv[1]).iterdir()):
    try:
        print(path.name, len(list(open_recording(path))), "scans")
    except LidarsegError as error:
        print(error)
"""


def write_sparse_file(path, size, head=b""):
    with path.open("wb") as file:
        file.write(head)
        file.truncate(size)


def test_oversized_input_is_refused_under_memory_and_time_limits(tmp_path, monkeypatch):
    (tmp_path / "count.pcd").write_text(PCD.format(200_000_000, 1, "binary"))
    (tmp_path / "points.pcd").write_text(PCD.format(1, 8_000_001, "ascii"))
    (tmp_path / "bytes.pcd").write_text(PCD.format(1000, 8_000_000, "binary_compressed"))
    (tmp_path / "a.ply").write_text("ply\nformat ascii 1.0\nelement vertex 9000000\nend_header\n")
    write_sparse_file(tmp_path / "a.bin", 16 * 8_000_001)
    write_sparse_file(tmp_path / "bytes.xyz", 1 << 32)
    (tmp_path / "lines.xyz").write_bytes(b"1\n" * 17_000_000)
    write_sparse_file(tmp_path / "a.cdr", 1 << 32)
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.float32, (8_000_001, 3))
    write_cloud(tmp_path / "a.laz", dict.fromkeys("xyz", np.ones(3)))
    with (tmp_path / "a.laz").open("r+b") as file:
        file.seek(247)  # LAS 1.4's point count
        file.write(struct.pack("<Q", 10**9))
    zstd_bomb = zstandard.compress(bytes(1 << 24)) * 256
    schema = CLOUD, "ros2msg", b""
    write_mcap(tmp_path / "message.mcap", [], side_channels=[("/lidar", "cdr", schema, zstd_bomb)])
    lz4_bomb = lz4.frame.compress(bytes(1 << 24)) * 128
    monkeypatch.setattr(lz4.frame, "compress", lambda *_, **__: lz4_bomb)
    write_mcap(tmp_path / "chunk.mcap", [0], "LZ4")
    write_mcap(tmp_path / "unindexed.mcap", [0], "LZ4", use_statistics=False)
    monkeypatch.setattr("rosbags.rosbag1.writer.lz4_compress", lambda *_, **__: lz4_bomb)
    write_ros1_bag(tmp_path / "a.bag", [("/lidar", CLOUD, "", [serialise_cloud(0, "ros1")])], "LZ4")
    command = [sys.executable, "-c", READ_WITH_LIMITS, tmp_path]
    lines = subprocess.check_output(command, text=True, timeout=200).splitlines()
    for path, line in zip(sorted(tmp_path.iterdir()), lines, strict=True):
        assert path.name in line and "over the limit" in line


def test_onnx_external_data_is_read_beside_the_model(tmp_path, monkeypatch):
    onnx = pytest.importorskip("onnx")
    original, path = get_resource_path("models/compact.onnx"), tmp_path / "model/a.onnx"
    path.parent.mkdir()
    onnx.save(onnx.load(original), path, save_as_external_data=True, location="weights")
    (tmp_path / "weights").write_bytes(bytes((path.parent / "weights").stat().st_size))
    monkeypatch.chdir(tmp_path)
    engines = OnnxEngine(original, 1), OnnxEngine(path, 1)
    image = np.ones(next(iter(engines[0].inputs.values()))[1:], np.float32)
    np.testing.assert_allclose(
        *(engine.predict_pixel_logits(image) for engine in engines), atol=1e-4
    )


def test_help_and_training_import_no_reader_library():
    code = (
        "import sys, lidarseg_ros.cli, lidarseg_ros.io.datasets, lidarseg_ros.io.recordings;"
        "print(*sys.modules)"
    )
    modules = {*subprocess.check_output([sys.executable, "-c", code], text=True).split()}
    assert not modules & {"laspy", "mcap", "pypcd4", "rosbags", "trimesh", "velodyne_decoder"}


def test_damaged_laz_never_aborts_under_memory_limit(tmp_path):
    write_cloud(source := tmp_path / "source.laz", dict.fromkeys("xyz", np.arange(50.0)))
    original = source.read_bytes()
    for offset in range(375, len(original)):  # all that follows the fixed header
        (tmp_path / f"{offset}.laz").write_bytes(
            original[:offset] + b"\xfe" + original[offset + 1 :]
        )
    command = [sys.executable, "-c", READ_WITH_LIMITS, tmp_path]
    lines = subprocess.check_output(command, text=True, timeout=200).splitlines()
    for path, line in zip(sorted(tmp_path.iterdir()), lines, strict=True):
        assert path.name in line
