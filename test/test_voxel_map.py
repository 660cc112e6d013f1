"""The Bayes filter alone, on synthetic points and logits."""

import tracemalloc
from collections import defaultdict

import numpy as np
import pytest
from scipy.special import softmax

from lidarseg_ros.fusion import bayes_filter
from lidarseg_ros.fusion.posterior import FUSION
from lidarseg_ros.geometry.ground_plane import GroundPlane
from lidarseg_ros.geometry.projection import ImageGrid, build_range_image
from lidarseg_ros.geometry.spherical import ELEVATION_BIN_COUNT
from lidarseg_ros.model.class_table import ClassTable
from lidarseg_ros.model.classes import SEMANTIC_KITTI_OBJECTS, SemanticClass
from lidarseg_ros.runtime.concurrency import InlineExecutor
from lidarseg_ros.scan_data import NO_INDICES, TRACK_SUMMARY_DTYPE, Motion, ScanData

GRID = ImageGrid(1, 64, np.zeros(ELEVATION_BIN_COUNT, np.int32))
POINT = np.array([[10.1, 0.1, -1.6]])


def build_translation(x):
    return np.eye(4) + x * np.eye(4, k=3)


def build_classes(names):
    return [SemanticClass(id=i + 1, name=name, colour="#000000") for i, name in enumerate(names)]


class FilterDriver:
    """Runs a `BayesFilter` for a sensor on the x axis. Each point is a site."""

    def __init__(self, classes=SEMANTIC_KITTI_OBJECTS, temperature=1.0):
        self.filter = bayes_filter.BayesFilter(ClassTable(classes), temperature, InlineExecutor())
        self.classes, self.x, self.world_from_local = classes, None, np.eye(4)

    def build_scan(self, points, x):
        points = np.pad(points - [x, 0, 0], [(0, 0), (0, 1)]).astype(np.float32)
        _, ranges, pixels = GRID.project_points(points, np.eye(4))
        image = build_range_image(points, ranges, pixels, GRID)
        scan = ScanData(points, pixels, image, GroundPlane(), True, NO_INDICES, image.range)
        scan.site_points, scan.site_pixels, scan.pixel_sites = points, pixels, image.source
        step = None if self.x is None else build_translation(x - self.x)
        pose, discontinuity, self.x = build_translation(x), "first" if step is None else None, x
        scan.motion = Motion(
            self.world_from_local @ pose, np.eye(6), True, discontinuity, pose, step
        )
        return scan

    def add_logits(self, logits, x, points, moving=False, is_provisional=False, is_matched=False):
        """Return class indices and probabilities after the fusion of `logits` (classes, N)."""
        scan, pixels = self.build_scan(points, x), np.arange(GRID.width, dtype=np.int32)
        scan.logits, scan.is_provisional = logits, is_provisional
        scan.matches = pixels if is_matched else np.full_like(pixels, -1)
        scan.pixel_tracks, scan.tracks = np.ones_like(pixels), np.zeros(2, TRACK_SUMMARY_DTYPE)
        scan.tracks["moving"][1] = moving
        self.filter.fuse_logits(scan)
        self.filter.integrate_scan(scan)
        self.filter.remove_moving_sites(scan)
        return scan.site_classes, scan.site_probabilities

    def add_scan(self, probabilities, x=0.0, points=POINT, **options):
        """Give all points `probabilities`. Return the first's fused class name and probability."""
        logits = np.log([[probabilities.get(c.name, 1e-9)] for c in self.classes], dtype="f4")
        indices, fused = self.add_logits(logits.repeat(len(points), axis=1), x, points, **options)
        return self.classes[indices[0]].name, fused[0]


@pytest.fixture
def driver():
    return FilterDriver()


@pytest.mark.parametrize("seed", range(3))
def test_map_equals_dictionary_of_weighted_votes(seed):
    random, driver = np.random.default_rng(seed), FilterDriver(build_classes("ab"))
    cells, votes = np.argwhere(np.ones((8, 8, 8))) + np.array([40, -4, -4]), defaultdict(float)
    for _ in range(10):
        scan_cells = random.permutation(cells)[:100]
        points = (scan_cells + random.uniform(0.1, 0.9, (100, 3))) * FUSION.voxel_size
        probabilities = 0.1 + 0.8 * random.dirichlet([1, 1], 100)
        driver.add_logits(np.log(probabilities.T, dtype="f4", order="C"), 0.0, points)
        weights = 1 / (np.linalg.norm(points, axis=1) + FUSION.range_offset)
        for cell, vote in zip(scan_cells, probabilities * weights[:, None], strict=True):
            votes[tuple(cell)] += vote
    points, labels, probabilities = driver.filter.get_map()
    expected = np.array([votes.pop(tuple(cell)) for cell in np.floor(points / FUSION.voxel_size)])
    assert not votes
    np.testing.assert_array_equal(labels, expected.argmax(axis=1) + 1)
    np.testing.assert_allclose(probabilities, expected.max(axis=1) / expected.sum(axis=1), 1e-4)


@pytest.mark.parametrize("point_count", [30, 150])
def test_full_map_evicts_oldest_voxels(monkeypatch, point_count):
    monkeypatch.setattr(bayes_filter, "FUSION", FUSION._replace(voxel_count=128))
    driver, ones = FilterDriver(), np.ones(point_count)
    for index in range(10):
        points = np.c_[np.arange(point_count), index * ones, ones] / 2 + 0.1
        driver.add_scan({"fence": 1}, points=points)
        scan_indices = np.floor(2 * driver.filter.get_map().points[:, 1])
        assert np.count_nonzero(scan_indices == index) == min(point_count, 127)
    assert len(scan_indices) == 127 and scan_indices.min() >= 5


def test_posterior_is_mean_weighted_by_inverse_range(driver):
    driver.add_scan({"fence": 0.9, "building": 0.1}, x=8.0)
    name, probability = driver.add_scan({"fence": 0.2, "building": 0.8}, x=0.0)
    weights = [1 / (np.linalg.norm(POINT - [x, 0, 0]) + FUSION.range_offset) for x in (8, 0)]
    expected = np.average([0.9, 0.2], weights=weights)
    assert (name, probability) == ("fence", pytest.approx(expected, rel=1e-4))


@pytest.mark.parametrize("class_count", [1, 2, 8, 21, 40])
def test_first_scan_has_softmax_of_its_logits(class_count):
    logits = np.random.default_rng(0).normal(0, 20, (class_count, 3003)).astype(np.float32)
    driver = FilterDriver(build_classes(map(str, range(class_count))), temperature=2.0)
    indices, probabilities = driver.add_logits(2 * logits, 0.0, POINT.repeat(3003, axis=0))
    np.testing.assert_array_equal(indices, logits.argmax(axis=0))
    np.testing.assert_allclose(probabilities, softmax(logits, axis=0).max(axis=0), atol=1e-5)


@pytest.mark.parametrize(
    ("earlier", "current", "odds", "is_kept"),
    [
        ("road", "sidewalk", 0.9 * FUSION.persistence, True),
        ("road", "sidewalk", 1.1 * FUSION.persistence, False),
        ("road", "other-object", 1.1, False),
        ("car", "road", 1.1, False),
        ("car", "other-object", 1.1, False),
    ],
)
def test_only_static_class_persists_in_matched_pixel(driver, earlier, current, odds, is_kept):
    driver.add_scan({earlier: 1})
    # The point is in another voxel, so the map has no votes for it.
    name, _ = driver.add_scan({earlier: 1, current: odds}, points=2 * POINT, is_matched=True)
    assert name == (earlier if is_kept else current)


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
        ({"fence": 1}, {"road": 0.85, "fence": 0.15}),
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
    driver = FilterDriver(build_classes(["deck", "forklift"]))
    for _ in range(10):
        driver.add_scan({"deck": 1})
    assert driver.add_scan({"deck": 0.4, "forklift": 0.6})[0] == "deck"
    assert driver.add_scan({"deck": 0.1, "forklift": 0.9})[0] == "forklift"


def test_evidence_still_changes_after_long_standstill(driver):
    for _ in range(500):
        driver.add_scan({"fence": 1})
    names = [driver.add_scan({"building": 1})[0] for _ in range(int(FUSION.max_vote_count))]
    assert (names[0], names[-1]) == ("fence", "building")


@pytest.mark.parametrize("options", [{"moving": True}, {"is_provisional": True}])
def test_moving_points_and_provisional_scores_are_not_stored(driver, options):
    driver.add_scan({"car": 1}, **options)
    assert not len(driver.filter.get_map().points)


def test_second_visit_after_loop_starts_without_evidence(driver):
    driver.add_scan({"fence": 1})
    for x in (FUSION.voxel_size / FUSION.drift_per_metre / 2, 0.0):
        driver.add_scan({"road": 1}, x, POINT + 5)
    assert driver.add_scan({"building": 0.6, "fence": 0.4}) == (
        "building",
        pytest.approx(0.6, 1e-4),
    )


def test_map_is_in_world_frame_of_last_pose(driver):
    driver.add_scan({"pole": 0.75, "trunk": 0.25})
    driver.world_from_local = np.array([[0, -1, 0, 5e6], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    driver.add_scan({"car": 1}, x=1.0, is_provisional=True)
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
