import logging
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial import cKDTree

from lidarseg_ros import Segmenter
from lidarseg_ros.evaluation.temporal_metrics import CalibrationMetric, FlickerMetric
from lidarseg_ros.fusion.bayes_filter import BayesFilter
from lidarseg_ros.fusion.hysteresis import HYSTERESIS_MARGIN, LabelHysteresis
from lidarseg_ros.fusion.label_grid import MAX_NEIGHBOUR_DISTANCE, LabelGrid
from lidarseg_ros.inference.decoding import compute_predictions
from lidarseg_ros.inference.predictors import MirroringPredictor, mirror_image
from lidarseg_ros.inference.scores import ClassScores
from lidarseg_ros.inputs import InputScan
from lidarseg_ros.model.classes import SEMANTIC_KITTI_OBJECTS, get_class_indices
from lidarseg_ros.model.metadata import ModelMetadata
from lidarseg_ros.odometry.alignment import Alignment, build_motion_image
from lidarseg_ros.preprocessing.preprocessor import ScanPreprocessor
from lidarseg_ros.runtime.concurrency import InlineExecutor
from lidarseg_ros.sensor.projected_scan import project_scan, reproject_points
from lidarseg_ros.settings import SegmenterSettings
from lidarseg_ros.simulation.drive import drive
from lidarseg_ros.simulation.sensors import SENSORS
from lidarseg_ros.simulation.street import LANE

FUSED = ["bayes", "convlstm", "auto"]
CAR, PERSON, ROAD, SIDEWALK, OTHER_OBJECT, MOVING_CAR = 10, 30, 40, 48, 99, 252


def project_image(points):
    return project_scan(points, None, 64, 512, SegmenterSettings()).image


def build_scores(scan, first, second):
    image = scan.projected.image
    logits = np.float32([[first], [second]]).repeat(len(image.range), axis=1)
    return ClassScores(logits, scan.projected.pixels, image.source)


def preprocess_repeatedly(points):
    preprocessor = ScanPreprocessor(ModelMetadata(), SegmenterSettings(), in_ray_frame=True)
    return [preprocessor.process_scan(InputScan(points, np.eye(4))) for _ in range(2)][-1]


@pytest.fixture
def stationary(simulated):
    return preprocess_repeatedly(simulated[0].points)


def test_matched_pixels_have_same_world_position(simulated):
    earlier, later = simulated[0], simulated[2]
    previous, image = project_image(earlier.points), project_image(later.points)
    previous_from_current = np.linalg.inv(earlier.pose) @ later.pose
    matches = Alignment(previous_from_current, image, previous).matches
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
    column_offsets, row_offsets, matched = build_motion_image(matches, 16)
    rows, columns = np.indices((4, 16))
    targets = (rows + row_offsets) * 16 + (columns + column_offsets) % 16
    np.testing.assert_array_equal(np.where(matched, targets, -1).ravel(), matches)
    assert np.abs(column_offsets).max() <= 8


def test_new_occluder_has_no_matches(simulated):
    points = simulated[0].points
    wall = points[np.abs(np.linalg.norm(points[:, :3], axis=1) - 14) < 6]
    assert (Alignment(np.eye(4), project_image(wall / 4), project_image(wall)).matches == -1).all()


@pytest.mark.parametrize(
    ("ids", "lead", "expected"),
    [
        ((ROAD, SIDEWALK), 0.9 * HYSTERESIS_MARGIN, 0),
        ((ROAD, SIDEWALK), 1.1 * HYSTERESIS_MARGIN, 1),
        ((ROAD, OTHER_OBJECT), 0.1, 1),
        ((CAR, ROAD), 0.1, 1),
        ((CAR, OTHER_OBJECT), 0.1, 1),
    ],
)
def test_label_changes_only_beyond_margin(stationary, ids, lead, expected):
    classes = [next(c for c in SEMANTIC_KITTI_OBJECTS if c.id == label) for label in ids]
    hysteresis = LabelHysteresis(classes, InlineExecutor())
    hysteresis.store_labels(
        stationary, np.full(len(stationary.projected.points), ids[0], np.uint32)
    )
    scores = build_scores(stationary, 0, lead)
    scores.raw_logits[0, -2000:] = 9  # the previous class stays common
    prediction = BayesFilter(classes, InlineExecutor()).fuse_logits(stationary, scores)
    label, probability = hysteresis.stabilise_classes(stationary, prediction).decode_labels(
        np.uint32([0, 1])
    )
    np.testing.assert_array_equal(prediction.classes, compute_predictions(scores).classes)
    assert np.mean(label[scores.point_columns < scores.logits.shape[1] - 2000] == expected) > 0.99
    odds = np.exp(lead if expected else -lead)
    assert np.median(probability) == pytest.approx(odds / (1 + odds), rel=1e-4)


def test_label_grid_finds_nearest_point(stationary):
    projected, random = stationary.projected, np.random.default_rng(0)
    points = projected.points[projected.pixels >= 0]
    classes = random.integers(1, 60_000, len(projected.points), np.uint32)
    queries = (points[::20] + random.normal(0, 0.02, points[::20].shape)).astype(np.float32)
    queries[::10, 2] += 50
    distances, nearest = cKDTree(points[:, :3]).query(queries[:, :3])
    expected = classes[projected.pixels >= 0][nearest].astype(int)
    expected[distances > MAX_NEIGHBOUR_DISTANCE] = 0
    grid = LabelGrid()
    for stored in (queries, projected.points):  # the second scan replaces the first
        grid.store_scan(
            reproject_points(projected, np.resize(stored, projected.points.shape)), classes
        )
    actual = grid.query_labels(queries)
    assert np.mean(actual == expected) > 0.9 and not actual[::10].any()


def test_map_keeps_parked_cars_but_no_trails_without_moving_flags():
    classes = SEMANTIC_KITTI_OBJECTS
    preprocessor = ScanPreprocessor(ModelMetadata(), SegmenterSettings(), in_ray_frame=True)
    fusion, moving, parked = BayesFilter(classes, InlineExecutor()), [], []
    for points, truth, pose, stamp in drive(SENSORS["os1-64"], 12, seed=2, moving_ids=True):
        scan = preprocessor.process_scan(InputScan(points, pose, stamp))
        source = scan.projected.image.source
        logits = np.float32(20) * (
            get_class_indices(truth, classes)[source] == np.c_[: len(classes)]
        )
        scores = ClassScores(logits, scan.projected.pixels, source)
        fusion.fuse_logits(scan, scores)
        fusion.integrate_scan(scan, np.zeros(len(points), bool))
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


def test_mirrored_input_equals_input_of_mirrored_scan(simulated):
    image, expected = (
        preprocess_repeatedly(simulated[0].points * np.float32([1, y, 1, 1])).network_input
        for y in (1, -1)
    )
    assert np.isclose(mirror_image(image), expected, atol=0.1).mean() > 0.97


def test_mirrored_scan_gives_each_point_same_logits(stationary):
    class_count = len(stationary.metadata.classes)
    engine = SimpleNamespace(predict_pixel_logits=lambda image: image[:1].repeat(class_count, 0))
    predictor = MirroringPredictor(engine, InlineExecutor())
    plain, mirrored = (predictor.predict_logits(stationary) for _ in range(2))
    assert not np.array_equal(plain.logits, mirrored.logits)
    columns = [s.point_columns[plain.point_columns >= 0] for s in (plain, mirrored)]
    np.testing.assert_array_equal(plain.logits[0, columns[0]], mirrored.logits[0, columns[1]])
    np.testing.assert_array_equal(
        plain.column_points[columns[0]], mirrored.column_points[columns[1]]
    )
    np.testing.assert_array_equal(plain.point_columns < 0, mirrored.point_columns < 0)


def test_decoded_probability_is_softmax():
    random = np.random.default_rng(0)
    logits = random.normal(0, 20, (5, 3003)).astype(np.float32)
    pixels, ids = random.integers(-1, 3003, 9000, np.int32), np.uint32([10, 20, 30, 40, 50])
    scores = ClassScores(2 * logits, pixels, None, temperature=2.0)
    label, probability = compute_predictions(scores).decode_labels(ids)
    softmax = np.exp(logits.astype(float)) / np.exp(logits.astype(float)).sum(axis=0)
    np.testing.assert_array_equal(label, ids[logits.argmax(axis=0)][pixels] * (pixels >= 0))
    np.testing.assert_allclose(probability, softmax.max(axis=0)[pixels] * (pixels >= 0), atol=1e-5)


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


def test_labels_and_map_do_not_depend_on_thread_count(simulated):
    outputs = []
    for threads in (1, 2):
        segmenter = Segmenter(device="cpu", threads=threads)
        labels = [segmenter(s.points, s.pose, s.stamp).label for s in simulated]
        outputs.append([*labels, *segmenter.get_map()])
    for first, second in zip(*outputs, strict=True):
        np.testing.assert_array_equal(first, second)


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
