"""Many recordings and many ranks, in real processes on loopback."""

import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from lidarseg_ros.batch.tasks import assign_output_names


@pytest.fixture
def recordings(sequence):
    return [sequence, shutil.copytree(sequence / "velodyne", sequence.parent / "no-poses")]


def read_files(directory):
    return {p.relative_to(directory): p.read_bytes() for p in directory.rglob("*") if p.is_file()}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_output_names_are_unique():
    paths = map(Path, ["/a/one/run.mcap", "/a/two/run.mcap", "/a/08", "/a/x.db3"])
    assert assign_output_names([*paths]) == ["one-run", "two-run", "08", "x.db3"]


def find_worker_pid(parent):
    for child in Path(f"/proc/{parent}/task/{parent}/children").read_text().split():
        if b"spawn_main" in Path(f"/proc/{child}/cmdline").read_bytes():
            return int(child)


def test_killed_worker_and_invalid_recording_fail_only_their_tasks(lidarseg, recordings, tmp_path):
    output, invalid_bag = tmp_path / "out", tmp_path / "invalid.mcap"
    invalid_bag.write_bytes(b"no bag")
    arguments = ["segment", recordings[0], invalid_bag, recordings[1], "-o", output, "--jobs", "1"]
    process = subprocess.Popen(
        [sys.executable, "-m", "lidarseg_ros", *arguments], stderr=subprocess.PIPE, text=True
    )
    deadline = time.monotonic() + 200
    while not any(output.glob(".lidarseg-*/.lidarseg-*/scans")) and time.monotonic() < deadline:
        time.sleep(0.01)
    os.kill(find_worker_pid(process.pid), signal.SIGKILL)
    stderr = process.communicate(timeout=200)[1]
    assert "08: failed: its worker died" in stderr and "2 of 3 recordings failed" in stderr
    assert not (output / "08").exists() and len([*(output / "no-poses").iterdir()]) == 5

    modification_time = (output / "no-poses/000000.label").stat().st_mtime_ns
    lidarseg("segment", *recordings, "-o", output)
    assert (output / "no-poses/000000.label").stat().st_mtime_ns == modification_time
    assert sorted(p.name for p in output.iterdir()) == [
        "08",
        "08.json",
        "no-poses",
        "no-poses.json",
    ]
    lidarseg("segment", recordings[0], "-o", tmp_path / "alone")
    assert read_files(output / "08") == read_files(tmp_path / "alone")
    expected = read_files(output)
    lidarseg(
        "segment", recordings[0], "-o", output, "--jobs", "1", "--temporal", "none", fails=True
    )
    assert read_files(output) == expected


@pytest.mark.skipif(
    [name for _, name in socket.if_nameindex()] != ["lo"], reason="Ray listens on every interface"
)
def test_ray_labels_equal_local_labels(
    lidarseg, lidarseg_process, recordings, tmp_path, monkeypatch
):
    pytest.importorskip("ray")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # makes it name itself 127.0.0.1
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    port = find_free_port()
    start = (
        f"start --head --block --port {port} --num-cpus 2 --num-gpus 0 --include-dashboard false"
    )
    head = subprocess.Popen(
        [Path(sys.executable).with_name("ray"), *start.split(), "--object-store-memory=80000000"],
        start_new_session=True,
    )
    try:
        lidarseg("segment", *recordings, "-o", tmp_path / "local")
        cluster = "--cluster", f"127.0.0.1:{port}"
        lidarseg_process("segment", *recordings, "-o", tmp_path / "ray", *cluster)
    finally:
        os.killpg(head.pid, signal.SIGKILL)
        head.wait()
    assert len(read_files(tmp_path / "ray")) == 12
    assert read_files(tmp_path / "ray") == read_files(tmp_path / "local")


def test_two_nodes_end_with_the_same_weights(sequence, tmp_path):
    pytest.importorskip("lightning")
    recipe = {"sources": [{"folders": ["08"]}], "batch_size": 2, "crop_width": 32, "steps": 4}
    recipe |= {"save_every": 2, "model": {"network": "randlanet", "options": {"voxel": 2}}}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    port = find_free_port()
    torchrun = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {port}"
    train = ["train", tmp_path / "recipe.yaml", "--data", sequence.parent, "-o", tmp_path / "run"]
    nodes = [
        subprocess.Popen(
            [
                sys.executable,
                *torchrun.split(),
                f"--node-rank={rank}",
                "-m",
                "lidarseg_ros",
                *train,
            ],
            env=os.environ
            | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        logs = [node.communicate(timeout=300)[1] for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0], logs
    checksums = [re.search(rf"Rank {n} of 2: weights (\w+)", r)[1] for n, r in enumerate(logs)]
    assert checksums[0] == checksums[1] and (tmp_path / "run/model.safetensors").exists()
