import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lidarseg_ros import Segmenter
from lidarseg_ros.ground.obstacles import ObstacleSeparator
from lidarseg_ros.simulation.drive import drive
from lidarseg_ros.simulation.sensors import SENSORS

# A LiDAR with x forward, seen by a camera with z forward, as in KITTI.
TO_CAMERA = np.array([[0, -1, 0, 0.1], [0, 0, -1, -0.07], [1, 0, 0, -0.3], [0, 0, 0, 1.0]])


def pytest_configure():
    """Give each xdist worker its own ROS domain and cores; ONNX Runtime spins on shared ones."""
    if worker := os.environ.get("PYTEST_XDIST_WORKER"):
        cores, count = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        index = int(worker.removeprefix("gw"))
        os.sched_setaffinity(0, cores[index::count] or cores)
        os.environ["ROS_DOMAIN_ID"] = str(index)


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("LIDARSEG_TEST_DATA"):
        pytest.skip("LIDARSEG_TEST_DATA does not name the real scans")
    return Path(os.environ["LIDARSEG_TEST_DATA"])


@pytest.fixture(scope="session")
def simulated():
    return list(drive(SENSORS["hdl64"], 5, seed=7))


@pytest.fixture(scope="session")
def shared_segmenter():
    return Segmenter(device="cpu")


@pytest.fixture
def segmenter(shared_segmenter):
    shared_segmenter.reset()
    return shared_segmenter


@pytest.fixture
def relabelled(monkeypatch):
    """For each scan, the mask of the points whose label the ground stage changed."""
    masks, separate_obstacles = [], ObstacleSeparator.separate_obstacles

    def record_changes(self, scan, prediction):
        labels = separate_obstacles(self, scan, prediction)
        class_ids = np.array([entry.id for entry in self.classes], np.uint32)
        masks.append(labels.label != prediction.decode_labels(class_ids)[0])
        return labels

    monkeypatch.setattr(ObstacleSeparator, "separate_obstacles", record_changes)
    return masks


@pytest.fixture
def sequence(tmp_path, simulated):
    """The simulated drive in SemanticKITTI's layout."""
    directory = tmp_path / "dataset/sequences/08"
    for name in ("velodyne", "labels"):
        (directory / name).mkdir(parents=True)
    for number, scan in enumerate(simulated):
        scan.points.tofile(directory / f"velodyne/{number:06}.bin")
        scan.labels.tofile(directory / f"labels/{number:06}.label")
    cameras = [TO_CAMERA @ scan.pose @ np.linalg.inv(TO_CAMERA) for scan in simulated]
    np.savetxt(directory / "poses.txt", [pose[:3].ravel() for pose in cameras])
    np.savetxt(directory / "times.txt", [scan.stamp for scan in simulated])
    (directory / "calib.txt").write_text(f"Tr: {' '.join(map(str, TO_CAMERA[:3].ravel()))}\n")
    return directory


@pytest.fixture(scope="session")
def lidarseg():
    """Run the command, and return its stdout or, with `fails`, the last line of its stderr."""

    def run(*arguments, fails=False):
        command = [sys.executable, "-m", "lidarseg_ros", *map(str, arguments)]
        process = subprocess.run(command, capture_output=True, text=True, timeout=400)
        assert (process.returncode != 0) == fails, process.stdout + process.stderr
        assert "Traceback" not in process.stderr
        return process.stderr.splitlines()[-1] if fails else process.stdout

    return run
