import numpy as np
import pytest

from lidarseg_ros.evaluation.confusion import ConfusionMatrix
from lidarseg_ros.model.classes import SEMANTIC_KITTI, SEMANTIC_KITTI_MOVING

CAR, ROAD = 0, 8


def build_confusion(truth, predicted, classes=SEMANTIC_KITTI, distances=5):
    scores, points = ConfusionMatrix(classes), np.zeros((len(truth), 4), np.float32)
    points[:, 0] = distances
    scores.add(points, np.uint32(truth), np.uint32(predicted))
    return scores


def test_iou_by_the_benchmarks_rules():
    # A moving car with an instance id is a car; lane marking is road; 0 and 99 are ignored.
    scores = build_confusion([10, 252 | 5 << 16, 10, 40, 60, 0, 99], [10, 10, 0, 10, 40, 10, 40])
    assert scores.compute_iou()[[CAR, ROAD]].tolist() == [50, 50]
    assert np.isnan(scores.compute_iou()).sum() == 17
    assert (scores.compute_mean_iou(), scores.compute_accuracy()) == (50, 60)


def test_distance_bands_are_scored_separately():
    scores = build_confusion([10, 10], [10, 40], distances=[5, 60])
    assert [scores.compute_iou(band)[CAR] for band in (0, 4)] == [100, 0]


@pytest.mark.parametrize(("classes", "iou"), [(SEMANTIC_KITTI, 100), (SEMANTIC_KITTI_MOVING, 25)])
def test_moving_cars_are_their_own_class_among_25(classes, iou):
    assert build_confusion([10, 252], [10, 10], classes).compute_mean_iou() == iou
    assert len(classes) in (19, 25)
