import logging

import numpy as np
import pytest
from projection import project_scan
from scipy.spatial import cKDTree

from lidarseg_ros import Segmenter
from lidarseg_ros.evaluation.temporal_metrics import CalibrationMetric, FlickerMetric
from lidarseg_ros.fusion.bayes_filter import BayesFilter
from lidarseg_ros.inputs import InputScan
from lidarseg_ros.model.class_table import ClassTable
from lidarseg_ros.model.classes import SEMANTIC_KITTI_OBJECTS, get_class_indices
from lidarseg_ros.model.metadata import ModelMetadata
from lidarseg_ros.odometry.matching import build_motion_image, match_pixels
from lidarseg_ros.preprocessing.preprocessor import ScanPreprocessor
from lidarseg_ros.runtime.concurrency import InlineExecutor
from lidarseg_ros.scan_data import Motion
from lidarseg_ros.settings import SegmenterSettings
from lidarseg_ros.simulation.drive import drive
from lidarseg_ros.simulation.sensors import SENSORS
from lidarseg_ros.simulation.street import LANE

FUSED = ["bayes", "convlstm", "auto"]
CAR, PERSON, ROAD, MOVING_CAR = 10, 30, 40, 252


def project_image(points):
    return project_scan(points, 64, 512).image


def test_matched_pixels_have_same_world_position(simulated):
    earlier, later = simulated[0], simulated[2]
    previous, image = project_image(earlier.points), project_image(later.points)
    previous_from_current = np.linalg.inv(earlier.pose) @ later.pose
    matches = match_pixels(image, previous, previous_from_current)
    is_matched = matches >= 0
    assert is_matched[image.range > 0].mean() > 0.6 and not is_matched[image.range == 0].any()
    moved = (
        image.points[is_matched, :3] @ previous_from_current[:3, :3].T
        + previous_from_current[:3, 3]
    )
    assert np.median(np.linalg.norm(moved - previous.points[matches[is_matched], :3], axis=1)) < 0.1


@pytest.mark.parametrize("seed", range(5))
def test_motion_image_holds_shortest_offset_to_match(seed):
    matches = np.random.default_rng(seed).integers(-1, 4 * 16, 4 * 16, np.int32)
    scan = project_scan(np.ones((1, 4)), 4, 16)
    scan.motion, scan.matches = Motion(np.eye(4), np.eye(6)), matches
    column_offsets, row_offsets, matched = build_motion_image(scan)
    rows, columns = np.indices((4, 16))
    targets = (rows + row_offsets) * 16 + (columns + column_offsets) % 16
    np.testing.assert_array_equal(np.where(matched, targets, -1).ravel(), matches)
    assert np.abs(column_offsets).max() <= 8


def test_new_occluder_has_no_matches(simulated):
    points = simulated[0].points
    wall = points[np.abs(np.linalg.norm(points[:, :3], axis=1) - 14) < 6]
    assert (match_pixels(project_image(wall / 4), project_image(wall), np.eye(4)) == -1).all()


def test_map_keeps_parked_cars_but_no_trails_without_moving_flags():
    classes, pixels = SEMANTIC_KITTI_OBJECTS, np.arange(64 * 512, dtype=np.int32)
    preprocessor = ScanPreprocessor(ModelMetadata(), SegmenterSettings(), in_ray_frame=True)
    fusion, moving, parked = BayesFilter(ClassTable(classes), 1.0, InlineExecutor()), [], []
    for points, truth, pose, stamp in drive(SENSORS["os1-64"], 12, seed=2, moving_ids=True):
        scan = preprocessor.process_scan(InputScan(points, pose, stamp))
        scan.site_points, scan.site_pixels = scan.image.points, pixels
        scan.pixel_sites = np.where(scan.image.source >= 0, pixels, np.int32(-1))
        true_classes = get_class_indices(truth, classes)[scan.image.source]
        scan.logits = np.float32(20) * (true_classes == np.c_[: len(classes)])
        fusion.fuse_logits(scan)
        fusion.integrate_scan(scan)
        positions = points[:, :3] @ pose[:3, :3].T + pose[:3, 3]
        is_near = np.linalg.norm(points[:, :3], axis=1) < 30
        moving.append(positions[is_near & (truth & 0xFFFF == MOVING_CAR)])
        parked.append(positions[is_near & (truth & 0xFFFF == CAR)])
    voxels = fusion.get_map()
    cars = cKDTree(voxels.points[voxels.label == CAR])
    trail = np.concatenate(moving[:4])
    trail = trail[cKDTree(moving[-1]).query(trail)[0] > 1]
    assert len(trail) > 500 and np.mean(cars.query(trail)[0] < 0.2) < 0.05
    assert np.mean(cars.query(np.concatenate(parked[:4]))[0] < 0.25) > 0.8


@pytest.fixture(scope="module")
def single():
    return Segmenter(temporal="none", device="cpu")


@pytest.mark.parametrize("temporal", FUSED)
@pytest.mark.parametrize("posed", [True, False])
def test_fusion_reduces_flicker(single, simulated, temporal, posed):
    def measure_flicker(segmenter):
        metric = FlickerMetric()
        for points, truth, pose, stamp in simulated:
            labels = segmenter(points, pose if posed else None, stamp).label
            metric.add(points, truth & 0xFFFF, labels, pose)
        return metric.compute_percent()

    max_ratio = 0.95 if temporal == "convlstm" else 0.6
    assert measure_flicker(
        Segmenter(temporal=temporal, device="cpu")
    ) < max_ratio * measure_flicker(single)


@pytest.mark.parametrize("temporal", FUSED)
def test_road_behind_moving_car_is_not_labelled_car(temporal):
    fused, cars, trail = Segmenter(temporal=temporal, device="cpu"), np.zeros((0, 2)), []
    for points, truth, pose, stamp in drive(SENSORS["os1-64"], 8, seed=2):
        positions = points[:, :3] @ pose[:2, :3].T + pose[:2, 3]
        is_vacated = cKDTree(cars).query(positions, distance_upper_bound=0.2)[0] < 1
        trail.extend(fused(points, pose, stamp).label[is_vacated & (truth & 0xFFFF == ROAD)])
        cars = positions[(truth & 0xFFFF == CAR) & (np.abs(positions[:, 1] - LANE) < 1)]  # oncoming
    assert len(trail) > 1000 and trail.count(CAR) < 0.02 * len(trail)


@pytest.mark.parametrize("temporal", FUSED)
def test_appearing_person_is_labelled_in_first_scan(single, simulated, temporal):
    fused = Segmenter(temporal=temporal, device="cpu")
    for points, truth, pose, stamp in simulated[:-1]:
        fused(points[truth & 0xFFFF != PERSON], pose, stamp)
    points, truth, pose, stamp = simulated[-1]
    people = truth & 0xFFFF == PERSON
    single_count, fused_count = (
        np.sum(s(points, pose, stamp).label[people] == PERSON) for s in (single, fused)
    )
    assert single_count > 100 and fused_count > 0.95 * single_count


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda scan: scan._replace(stamp=scan.stamp + 2), "time jumped by +2.1"),
        (lambda scan: scan._replace(stamp=scan.stamp - 1), "time jumped by -0.9"),
        (
            lambda scan: next(drive(SENSORS["hdl64"], 1, 9))._replace(pose=None, stamp=0.2),
            "scene",
        ),
    ],
)
def test_discontinuity_resets_temporal_state(segmenter, single, simulated, caplog, change, reason):
    for scan in simulated[:2]:
        segmenter(scan.points, scan.pose, scan.stamp)
    points, _, pose, stamp = change(simulated[2])
    with caplog.at_level(logging.INFO):
        result = segmenter(points, pose, stamp)
    assert reason in caplog.text
    assert np.mean(result.label == single(points).label) > 0.999


def test_utm_poses_give_same_labels(segmenter, simulated):
    utm_origin = np.eye(4)
    utm_origin[:3, 3] = 456_789.1, 5_432_109.8, 312.5
    labels = []
    for origin in (np.eye(4), utm_origin):
        segmenter.reset()
        labels.append([segmenter(s.points, origin @ s.pose).label for s in simulated[:3]][-1])
    assert np.mean(labels[0] == labels[1]) > 0.9999


def test_map_agrees_with_labelled_scan_in_world_frame(segmenter, simulated):
    for scan in simulated:
        result = segmenter(scan.points, scan.pose + 1e6 * np.eye(4, k=3), scan.stamp)
    is_static = (result.label > 0) & ~result.moving
    points = scan.points[is_static, :3] @ result.pose[:3, :3].T + result.pose[:3, 3]
    voxels = segmenter.get_map()
    distances, nearest = cKDTree(voxels.points).query(points[::10])
    assert np.median(distances) < 0.15
    assert np.mean(voxels.label[nearest] == result.label[is_static][::10]) > 0.9


def test_flicker_counts_changes_between_points_of_one_true_class():
    points, flicker = np.float32([[x, 0, 0, 0] for x in range(16)]), FlickerMetric()
    flicker.add(points, np.zeros(16, int), np.zeros(16, int), np.eye(4))
    true, predicted = np.repeat([0, 0, 1, -1], 4), np.repeat([0, 1, 1, 1], 4)
    flicker.add(points - np.float32([5, 0, 0, 0]), true, predicted, np.eye(4) + 5 * np.eye(4, k=3))
    assert flicker.compute_percent() == 50


def test_calibration_error_is_mean_gap_over_bins():
    calibration = CalibrationMetric()
    calibration.add(np.array([0, 0, 0, 0, -1]), np.array([0, 1, 0, 0, 1]), np.r_[1, 1, 0.7, 0.7, 1])
    assert calibration.compute_percent() == pytest.approx((50 + 30) / 2)
