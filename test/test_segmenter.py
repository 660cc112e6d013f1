import subprocess
import sys

import numpy as np
import pytest
from degenerate_inputs import INVALID_POINTS

from lidarseg_ros import LidarsegError, Segmenter
from lidarseg_ros.evaluation.runner import evaluate_segmenter
from lidarseg_ros.inputs import MAX_POINTS
from lidarseg_ros.io.datasets import find_labelled_scans
from lidarseg_ros.simulation.drive import drive
from lidarseg_ros.simulation.sensors import SENSORS


def test_api_imports_neither_ros_nor_torch():
    code = (
        "import sys, numpy; from lidarseg_ros import Segmenter; Segmenter()(numpy.ones((5, 4)));"
        "print({'torch', 'rclpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("name", SENSORS)
def test_accuracy_on_simulated_sensors(segmenter, name):
    scan = next(drive(SENSORS[name], 1, seed=1))
    result = segmenter(scan.points)
    assert (result.label.dtype, result.probability.dtype) == (np.uint32, np.float32)
    assert np.mean(result.label == scan.labels & 0xFFFF) > 0.8
    assert (result.probability >= 1 / 19).all() and (result.probability <= 1).all()


@pytest.fixture(scope="module")
def real_scores(shared_segmenter, data):
    scans = find_labelled_scans(data / "semantickitti/sequences/08")
    return evaluate_segmenter(shared_segmenter, scans)


def test_accuracy_on_real_scans(real_scores):
    common = real_scores.confusion.get_matrix().sum(axis=1) >= 500
    assert real_scores.confusion.compute_iou()[common].mean() > 48


def test_flicker_on_real_scans(real_scores):
    assert real_scores.flicker.compute_percent() < 2.5


def test_invalid_points_get_label_zero_without_affecting_others(segmenter, simulated):
    points = simulated[0].points
    clean = segmenter(points)
    segmenter.reset()
    mixed = segmenter(np.vstack([INVALID_POINTS, points]))
    assert not mixed.label[:5].any() and not mixed.probability[:5].any()
    np.testing.assert_array_equal(mixed.label[5:], clean.label)


def test_labels_are_independent_of_point_order(segmenter, simulated):
    points = simulated[0].points + np.float32([1, 0, 1.73, 0])
    order = np.random.default_rng(0).permutation(len(points))
    expected = segmenter(points).label[order]
    segmenter.reset()
    np.testing.assert_array_equal(segmenter(points[order]).label, expected)


@pytest.mark.parametrize(
    ("change", "agreement"),
    [
        (lambda p: p.astype(">f8"), 1),
        (np.asfortranarray, 1),
        (lambda p: p * [1, 1, 1, 255], 0.999),
        (lambda p: np.c_[p[:, :3], 7000 * p[:, 3] ** 2], 0.97),
        (lambda p: np.c_[p[:, :3], np.where(p[:, 3] > 0.9, np.nan, p[:, 3])], 0.97),
        (lambda p: p[:, :3], 0.9),
        (lambda p: p[:, [1, 0, 2, 3]] * [-1, 1, 1, 1], 0.95),
        (lambda p: p + np.array([1.2, 0, 1.73, 0]), 0.95),
    ],
)
def test_equivalent_inputs_give_similar_labels(segmenter, simulated, change, agreement):
    expected = segmenter(simulated[0].points).label
    segmenter.reset()
    assert np.mean(segmenter(change(simulated[0].points)).label == expected) >= agreement


FORK_DURING_UPDATE = """
import os, signal
from lidarseg_ros import Segmenter
from lidarseg_ros.simulation.drive import drive
from lidarseg_ros.simulation.sensors import SENSORS

segmenter, scans = Segmenter(device="cpu", threads=2), list(drive(SENSORS["vlp16"], 6))
segmenter(scans[0].points, scans[0].pose)
for scan, following in zip(scans[1:], scans[2:]):
    segmenter(scan.points, scan.pose)
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(not segmenter(following.points, following.pose).label.all())
    print(os.waitpid(child, 0)[1])
"""


def test_forked_child_continues_the_stream():
    output = subprocess.check_output([sys.executable, "-c", FORK_DURING_UPDATE], timeout=500)
    assert output.split() == [b"0"] * 4


def test_inputs_and_results_are_not_aliased(segmenter, simulated):
    points, pose = simulated[0].points.copy(), simulated[0].pose.copy()
    first = segmenter(points, pose)
    copies = first.label.copy(), first.probability.copy()
    np.testing.assert_array_equal(points, simulated[0].points)
    points[:], pose[:], first.pixels[:], first.pose[:], first.moving[:] = 0, 0, 10**9, 0, True
    second = segmenter(simulated[1].points, simulated[1].pose)
    np.testing.assert_array_equal((first.label, first.probability), copies)
    segmenter.reset()
    segmenter(simulated[0].points, simulated[0].pose)
    np.testing.assert_array_equal(
        segmenter(simulated[1].points, simulated[1].pose).label, second.label
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([np.zeros((5, 2))], "shape"),
        ([np.zeros(8)], "shape"),
        ([[["a", "b", "c"]]], "points"),
        ([np.broadcast_to(np.float32(0), (MAX_POINTS + 1, 4))], "limit"),
        ([np.ones((5, 4)), np.eye(3)], "4x4"),
        ([np.ones((5, 4)), np.zeros((4, 4))], "rotation"),
        ([np.ones((5, 4)), None, None, [1, 2]], "ring"),
    ],
)
def test_invalid_input_error_names_cause(segmenter, arguments, cause):
    with pytest.raises(LidarsegError, match=cause):
        segmenter(*arguments)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"temporal": "lstm"}, "temporal.*bayes"),
        ({"devise": "cpu"}, "devise"),
        ({"fov_up": -5, "fov_down": 5}, "fov_up"),
    ],
)
def test_invalid_setting_error_names_cause(settings, cause):
    with pytest.raises(LidarsegError, match=cause):
        Segmenter(**settings)
