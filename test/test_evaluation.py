import zipfile

import numpy as np
import pytest

from lidarseg_ros import Segmenter
from lidarseg_ros.cli.samples import load_sample_scans
from lidarseg_ros.evaluation.benchmark_classes import select_benchmark_classes
from lidarseg_ros.evaluation.timing import time_stages
from lidarseg_ros.evaluation.workloads import emulate_stock_driver, repeat_points
from lidarseg_ros.io.scans import Scan
from lidarseg_ros.model.classes import NUSCENES, SEMANTIC_KITTI, SEMANTIC_KITTI_OBJECTS
from lidarseg_ros.model.metadata import ModelMetadata
from lidarseg_ros.simulation.drive import drive
from lidarseg_ros.simulation.sensors import SENSORS

BUILDING, OTHER_OBJECT, OUTLIER = 50, 99, 1


@pytest.fixture(scope="module")
def constant_model(tmp_path_factory):
    """A model whose logits are 9 for building, 8 for other-object, 3 for outlier and else 0."""
    torch = pytest.importorskip("torch")
    from lidarseg_ros.networks import build_network
    from lidarseg_ros.networks.serialisation import save_weights

    classes = SEMANTIC_KITTI_OBJECTS[::-1]
    metadata = ModelMetadata(
        classes=classes,
        macro_classes={"objects": ("other-object", "pole"), "noise": ("outlier",)},
        projection={"height": 16, "width": 64},
    )
    network, logits = build_network(metadata), {BUILDING: 9, OTHER_OBJECT: 8, OUTLIER: 3}
    network.head.weight.data.zero_()
    network.head.bias.data = torch.tensor([logits.get(entry.id, 0.0) for entry in classes])
    save_weights(network, metadata, path := tmp_path_factory.mktemp("model") / "m.safetensors")
    return path


def mask_elevated(points):
    """The ground stage returns flat surfaces at ground level to a ground class."""
    return points[:, 2] > -1


def test_benchmark_omits_other_object_and_outlier():
    assert select_benchmark_classes(SEMANTIC_KITTI_OBJECTS[::-1]) == SEMANTIC_KITTI[::-1]


def test_other_class_lists_keep_ids_1_and_99():
    classes = (*NUSCENES, *SEMANTIC_KITTI_OBJECTS[-2:])
    assert select_benchmark_classes(classes) == classes


def test_evaluate_uses_the_benchmark_classes(
    lidarseg, constant_model, sequence, simulated, tmp_path
):
    for path, scan in zip(sorted(sequence.glob("labels/*")), simulated, strict=True):
        labels, mask = np.zeros_like(scan.labels), mask_elevated(scan.points)
        labels[mask] = np.resize([BUILDING, OTHER_OBJECT, OUTLIER], mask.sum())
        labels.tofile(path)
    command = "evaluate", sequence, "--model", constant_model, "--temporal", "none"
    assert "mIoU 100.0 over the 1 classes" in lidarseg(*command)
    assert "mIoU 11.1 over the 3 classes" in lidarseg(*command, "--all-classes")
    lidarseg(*command, "--submission", tmp_path / "s.zip")
    stored = zipfile.ZipFile(tmp_path / "s.zip").read("sequences/08/predictions/000004.label")
    assert set(np.frombuffer(stored, "<u4")[mask]) == {BUILDING}


def create_scans(sensor_name):
    return [Scan(s.points, None, None, s.pose, s.stamp) for s in drive(SENSORS[sensor_name], 2)]


@pytest.mark.parametrize("sensor_name", ["vlp16", "hdl32"])
def test_stock_driver_scans_have_rings_and_times_and_no_pose(sensor_name):
    scan = emulate_stock_driver(create_scans(sensor_name))[1]
    x, y, z, _ = scan.points.T
    elevations = np.radians(np.sort(SENSORS[sensor_name].elevations))
    beams = np.abs(np.arctan2(z, np.hypot(x, y))[:, None] - elevations).argmin(axis=1)
    assert scan.pose is None and np.mean(scan.ring == beams) > 0.99
    assert np.ptp(scan.times) == pytest.approx(0.1, abs=0.002)
    assert scan.times[y > 0].max() <= scan.times[y < 0].min()


def test_motion_compensated_scans_get_about_their_sensors_ring_count(data):
    (scan,) = emulate_stock_driver(load_sample_scans(data / "semantickitti/sequences/00", "", 1))
    assert len(np.unique(scan.ring)) == pytest.approx(64, abs=8)


def test_timing_passes_recorded_rings_and_times(segmenter, monkeypatch):
    scans = [
        s._replace(ring=np.full(len(s.points), 7), times=np.ones(len(s.points)))
        for s in create_scans("vlp16")
    ]
    calls, process_scan = [], Segmenter.process_scan

    def record_call(self, inputs):
        calls.append(inputs)
        return process_scan(self, inputs)

    monkeypatch.setattr(Segmenter, "process_scan", record_call)
    time_stages(segmenter, [repeat_points(s, 2) for s in emulate_stock_driver(scans)], 1, None)
    points, pose, _, ring, times, *_ = calls[-1]
    assert pose is None and len(points) == len(ring) == len(times) == 2 * len(scans[1].points)
    assert set(ring) == {7} and set(times) == {1}
