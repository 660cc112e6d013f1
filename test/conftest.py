import io
import logging
import os
import signal
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import pytest

from lidarseg_ros import Segmenter, cli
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
    """For each scan, the mask of the points whose label is not the class of their site."""
    masks, process_scan = [], Segmenter.process_scan

    def record_changes(self, inputs):
        result, scan = process_scan(self, inputs)
        sites = scan.point_sites
        if not len(sites):
            sites = scan.pixel_sites[scan.find_point_pixels()]
        site_labels = np.array([entry.id for entry in self.classes])[scan.site_classes]
        masks.append(result.label != site_labels[sites] * (scan.pixels >= 0))
        return result, scan

    monkeypatch.setattr(Segmenter, "process_scan", record_changes)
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


def run_main(arguments):
    """Run `lidarseg` in this process, restore the global state, and return the exit status."""
    logger, sigterm_handler = logging.getLogger("lidarseg_ros"), signal.getsignal(signal.SIGTERM)
    level = logger.level
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", ["lidarseg", *map(str, arguments)])
            patch.setattr(logger, "handlers", [])
            cli.main()
    except SystemExit as error:
        if isinstance(error.code, str):
            print(error.code, file=sys.stderr)
        return error.code
    finally:
        logger.setLevel(level)
        signal.signal(signal.SIGTERM, sigterm_handler)


@pytest.fixture(scope="session")
def lidarseg():
    """Run the command, and return its stdout or, with `fails`, the last line of its stderr."""

    def run_command(*arguments, fails=False):
        with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
            status = run_main(arguments)
        assert bool(status) == fails, stdout.getvalue() + stderr.getvalue()
        assert "Traceback" not in stderr.getvalue()
        return stderr.getvalue().splitlines()[-1] if fails else stdout.getvalue()

    return run_command


@pytest.fixture(scope="session")
def lidarseg_process():
    """Return the stdout of a subprocess, for commands whose global state lasts: Ray and rclpy."""

    def run_command(*arguments):
        command = [sys.executable, "-m", "lidarseg_ros", *map(str, arguments)]
        process = subprocess.run(command, capture_output=True, text=True, timeout=400)
        assert process.returncode == 0 and "Traceback" not in process.stderr, process.stderr
        return process.stdout

    return run_command
