"""The hash map and the Bayes filter alone, on synthetic points and scores."""

import tracemalloc
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest

from lidarseg_ros.fusion.bayes_filter import (
    DRIFT_PER_METRE,
    RANGE_OFFSET,
    VOXEL_SIZE,
    BayesFilter,
)
from lidarseg_ros.fusion.posterior import COARSE_WEIGHT
from lidarseg_ros.fusion.voxel_map import MAX_VOTE_COUNT, VoxelHashMap
from lidarseg_ros.geometry.projection import ImageGrid, build_range_image
from lidarseg_ros.geometry.spherical import ELEVATION_BIN_COUNT, to_spherical
from lidarseg_ros.inference.scores import ClassScores
from lidarseg_ros.model.classes import SEMANTIC_KITTI_OBJECTS, SemanticClass
from lidarseg_ros.odometry.alignment import Alignment
from lidarseg_ros.odometry.ego_motion import Motion
from lidarseg_ros.runtime.concurrency import InlineExecutor

GRID = ImageGrid(1, 64, np.zeros(ELEVATION_BIN_COUNT, np.int32))
POINT = np.array([[10.1, 0.1, -1.6]])


def build_translation(x):
    return np.eye(4) + x * np.eye(4, k=3)


class FilterDriver:
    """Runs a `BayesFilter` for a sensor on the x axis, with the same scores at all points."""

    def __init__(self, classes=SEMANTIC_KITTI_OBJECTS):
        self.filter, self.classes = BayesFilter(classes, InlineExecutor()), classes
        self.x, self.world_from_local = None, np.eye(4)

    def add_scan(self, probabilities, x=0.0, points=POINT, moving=False, is_provisional=False):
        """Return the name and the probability of the first point's fused class."""
        points = np.pad(points - [x, 0, 0], [(0, 0), (0, 1)]).astype(np.float32)
        spherical = to_spherical(points)
        image = build_range_image(points, spherical.range, GRID.find_pixels(spherical), GRID)
        projected = SimpleNamespace(points=points, spherical=spherical, image=image)
        alignment = None if self.x is None else Alignment(build_translation(x - self.x), None, None)
        discontinuity, pose, self.x = None if alignment else "first", build_translation(x), x
        motion = Motion(projected, alignment, discontinuity, pose, self.world_from_local @ pose)
        scan = SimpleNamespace(
            motion=motion, projected=projected, alignment=alignment, discontinuity=discontinuity
        )
        logits = np.log([[probabilities.get(c.name, 1e-9)] for c in self.classes], dtype="f4")
        indices = np.arange(len(points), dtype=np.int32)
        scores = ClassScores(logits.repeat(len(points), axis=1), indices, indices, is_provisional)
        self.prediction = prediction = self.filter.fuse_logits(scan, scores)
        self.filter.integrate_scan(scan, np.full(len(points), moving))
        label, probability = prediction.decode_labels(np.arange(len(logits), dtype=np.uint32))
        return self.classes[label[0]].name, probability[0]


@pytest.fixture
def driver():
    return FilterDriver()


@pytest.mark.parametrize("seed", range(3))
def test_map_equals_dictionary_under_updates_and_pruning(seed):
    random, voxels, expected = np.random.default_rng(seed), VoxelHashMap(1.0, 8, 512), {}
    for time in range(MAX_VOTE_COUNT):
        points = random.uniform(-4, 4, (200, 3)) + np.r_[1e6 * seed, 0, 0]
        probabilities = random.dirichlet(np.ones(8), 200).astype(np.float32)
        weights = (random.random(200) < 0.9).astype(np.float32)
        voxels.update_voxels(
            points, voxels.query_points(points), probabilities, weights, float(time)
        )
        voxels.prune_voxels(time - 2.0)
        votes = defaultdict(list)
        for cell, row in zip(
            np.floor(points[weights > 0]), probabilities[weights > 0], strict=True
        ):
            votes[tuple(cell)].append(row)
        for cell, rows in votes.items():
            expected[cell] = time, expected.get(cell, (0, 0))[1] + np.mean(rows, axis=0)
        expected = {cell: entry for cell, entry in expected.items() if entry[0] >= time - 2}

        queries = random.uniform(-4, 4, (300, 3)) + np.r_[1e6 * seed, 0, 0]
        evidence = [expected.get(tuple(cell), (0, np.zeros(8)))[1] for cell in np.floor(queries)]
        np.testing.assert_allclose(
            voxels.evidence[voxels.query_points(queries).rows], evidence, rtol=1e-4
        )
        assert len(voxels) == len(voxels.get_rows()) == len(expected)


@pytest.mark.parametrize("point_count", [30, 150])
def test_full_map_evicts_oldest_voxels(point_count):
    voxels, ones = VoxelHashMap(1.0, 8, 100), np.ones(point_count, np.float32)
    scans = [np.c_[np.arange(point_count), ones * time, ones] for time in range(10)]
    for time, points in enumerate(scans):
        voxels.update_voxels(
            points,
            voxels.query_points(points),
            np.full((point_count, 8), 1 / 8, "f4"),
            ones,
            float(time),
        )
        assert len(voxels) <= 100
        assert np.count_nonzero(voxels.query_points(points).rows) == min(point_count, 100)
    assert not voxels.query_points(scans[5]).rows.any()


def test_posterior_is_mean_weighted_by_inverse_range(driver):
    driver.add_scan({"fence": 0.9, "building": 0.1}, x=8.0)
    name, probability = driver.add_scan({"fence": 0.2, "building": 0.8}, x=0.0)
    near, far = (1 / (np.linalg.norm(POINT - [x, 0, 0]) + RANGE_OFFSET) for x in (8, 0))
    expected = np.average([0.9, 0.9, 0.2], weights=[near, COARSE_WEIGHT * far, far])
    assert (name, probability) == ("fence", pytest.approx(expected, rel=1e-4))


@pytest.mark.parametrize("class_count", [1, 2, 8, 21])
def test_first_scan_has_best_class_and_runner_up_odds_of_its_logits(class_count):
    random = np.random.default_rng(0)
    ids = range(1, class_count + 1)
    driver = FilterDriver([SemanticClass(id=i, name=f"c{i}", colour="#000000") for i in ids])
    for probabilities in random.dirichlet(np.ones(class_count), 30):
        name, probability = driver.add_scan(
            {f"c{i}": p for i, p in zip(ids, probabilities, strict=True)}, moving=True
        )
        second, best = np.sort(np.append(probabilities, 0))[-2:]
        assert name == f"c{probabilities.argmax() + 1}"
        assert probability == pytest.approx(best, rel=1e-4)
        assert driver.prediction.runner_up_odds[0] == pytest.approx(second / best, abs=1e-4)


def test_repeated_scan_does_not_raise_probability(driver):
    for _ in range(50):
        assert driver.add_scan({"road": 0.7, "parking": 0.3})[1] == pytest.approx(0.7, rel=1e-3)


def test_occluded_surface_keeps_its_evidence(driver):
    driver.add_scan({"fence": 1})
    for _ in range(30):
        driver.add_scan({"car": 1}, points=POINT / 2)
    assert driver.add_scan({"building": 0.9, "fence": 0.1})[0] == "fence"


@pytest.mark.parametrize(
    ("earlier", "current"),
    [
        *(
            ({"road": 0.9, "vegetation": 0.1}, {name: 0.55, "road": 0.45})
            for name in ("person", "other-object", "outlier", "car")
        ),
        ({"road": 1}, {"pole": 0.85, "road": 0.15}),
        ({"car": 1}, {"road": 0.55, "car": 0.45}),
        ({"car": 0.5, "road": 0.5}, {"person": 0.5, "bicyclist": 0.4, "car": 0.1}),
        ({"building": 1}, {"outlier": 0.9, "building": 0.1}),
    ],
)
def test_appearance_or_departure_is_labelled_in_same_scan(driver, earlier, current):
    for _ in range(30):
        driver.add_scan(earlier)
    assert driver.add_scan(current)[0] == next(iter(current))


def test_unknown_classes_are_fused_unless_scan_is_confident():
    names = "deck", "forklift"
    driver = FilterDriver(
        [SemanticClass(id=i + 1, name=name, colour="#000000") for i, name in enumerate(names)]
    )
    for _ in range(10):
        driver.add_scan({"deck": 1})
    assert driver.add_scan({"deck": 0.4, "forklift": 0.6})[0] == "deck"
    assert driver.add_scan({"deck": 0.1, "forklift": 0.9})[0] == "forklift"


def test_evidence_still_changes_after_long_standstill(driver):
    for _ in range(500):
        driver.add_scan({"fence": 1})
    names = [driver.add_scan({"building": 1})[0] for _ in range(MAX_VOTE_COUNT)]
    assert (names[0], names[-1]) == ("fence", "building")


@pytest.mark.parametrize("options", [{"moving": True}, {"is_provisional": True}])
def test_moving_points_and_provisional_scores_are_not_stored(driver, options):
    driver.add_scan({"car": 1}, **options)
    assert not len(driver.filter.get_map().points)


def test_second_visit_after_loop_starts_without_evidence(driver):
    driver.add_scan({"fence": 1})
    for x in (VOXEL_SIZE / DRIFT_PER_METRE / 2, 0.0):
        driver.add_scan({"road": 1}, x, POINT + 5)
    assert driver.add_scan({"building": 0.6, "fence": 0.4}) == (
        "building",
        pytest.approx(0.6, 1e-4),
    )


def test_map_is_in_world_frame_of_last_pose(driver):
    driver.add_scan({"pole": 0.75, "trunk": 0.25})
    driver.world_from_local = np.array([[0, -1, 0, 5e6], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    driver.add_scan({"car": 1}, x=1.0, moving=True)
    points, label, probability = driver.filter.get_map()
    np.testing.assert_allclose(points, [[5e6 - 0.1, 10.1, -1.6]], rtol=0, atol=1e-5)
    assert (label, probability) == (80, pytest.approx(0.75, rel=1e-4))


@pytest.mark.parametrize("scan_count", [1, 2])
def test_reset_discards_all_evidence(driver, scan_count):
    for _ in range(scan_count):
        driver.add_scan({"fence": 1})
    driver.filter.reset()
    assert not len(driver.filter.get_map().points)
    assert driver.add_scan({"building": 0.6, "fence": 0.4})[0] == "building"


@pytest.mark.parametrize("step", [0.0, 1.0])
def test_voxel_count_and_memory_stay_constant(driver, step):
    random, samples = np.random.default_rng(0), []
    driver.add_scan({"road": 1})
    tracemalloc.start()
    for index in range(1200):
        points = random.uniform(-40, 40, (100, 3)) + np.r_[index * step, 0, 0]
        driver.add_scan({"outlier": 1}, index * step, points)
        if index % 400 == 399:
            samples.append((len(driver.filter.get_map().label), tracemalloc.get_traced_memory()[0]))
    tracemalloc.stop()
    voxel_counts, byte_counts = np.transpose(samples)
    assert np.ptp(voxel_counts) < 0.02 * voxel_counts[0] and np.ptp(byte_counts) < 50_000
