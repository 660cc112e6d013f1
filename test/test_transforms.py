import pickle

import numpy as np
import pytest

from lidarseg_ros import LidarsegError
from lidarseg_ros.geometry.spherical import to_spherical
from lidarseg_ros.model.classes import SEMANTIC_KITTI_OBJECTS
from lidarseg_ros.simulation.drive import drive
from lidarseg_ros.simulation.raycast import BOX, CYLINDER, Solid
from lidarseg_ros.simulation.sensors import SENSORS
from lidarseg_ros.training.config import AugmentationConfig, TrainingConfig
from lidarseg_ros.training.sources import ScanPool
from lidarseg_ros.training.targets import Scan, Targets, get_target_rows
from lidarseg_ros.training.transforms import sensors, weather
from lidarseg_ros.training.transforms.base import Compose, select_points
from lidarseg_ros.training.transforms.channels import NormaliseIntensity
from lidarseg_ros.training.transforms.factory import build_augmentation
from lidarseg_ros.training.transforms.insertion import InsertObjects
from lidarseg_ros.training.transforms.placement import Placement
from lidarseg_ros.training.transforms.rays import EMPTY_RAY, AddEmptyRays, RemoveEmptyRays
from lidarseg_ros.training.transforms.solids import (
    PlacedObject,
    build_model,
    build_object_pose,
    cast_objects,
)
from lidarseg_ros.training.transforms.sprite_bank import build_sprite
from lidarseg_ros.training.transforms.sprites import SpriteCaster

ROWS = {entry.name: row for row, entry in enumerate(SEMANTIC_KITTI_OBJECTS)}
TARGETS = Targets(SEMANTIC_KITTI_OBJECTS)
PAYLOAD = -(1 << 31) + (5 << 16)
HEIGHT, FULL_TURN = 1.73, (-np.pi, np.pi)


def simulate_scan(sensor_name, *solids):
    scene = np.array([Solid(BOX, 0, 0, -0.5, 200, 200, 1, 40, 0.2), *solids], float)
    result = next(drive(SENSORS[sensor_name], 1, build=lambda *_: scene))
    return Scan(result.points, TARGETS.build_table(None)[result.labels].astype(np.int32) | PAYLOAD)


def select_class(scan, name):
    return select_points(scan, get_target_rows(scan.targets) == ROWS[name])


def create_pipeline(bearings=FULL_TURN, classes="semantickitti-objects", **options):
    config = TrainingConfig(
        model={"classes": classes}, simulation={"scans": 1}, augmentation=options, steps=10
    )
    return build_augmentation(config, ScanPool(config, None), bearings)


@pytest.fixture(scope="module")
def plane():
    return simulate_scan("hdl64")


@pytest.fixture
def random():
    return np.random.default_rng(0)


def test_target_rows_ignore_the_payload():
    targets = np.array([-1, 3, PAYLOAD | 3, 0x7FFFF], np.int32)
    assert get_target_rows(targets).tolist() == [-1, 3, 3, -1]


def test_intensity_normalisation_is_scale_invariant(plane):
    normalise = NormaliseIntensity({0: 0, 0.5: 0.3, 1: 1})
    scaled = normalise(Scan(plane.points * np.float32([1, 1, 1, 255]), plane.targets))
    np.testing.assert_allclose(scaled.points, normalise(plane).points, atol=1e-4)
    assert np.median(scaled.points[:, 3]) == pytest.approx(0.3, abs=0.02)


@pytest.mark.parametrize(
    "transform",
    [sensors.ResampleBeams(), sensors.StackSensors(), sensors.ResampleRingless(FULL_TURN)],
)
@pytest.mark.parametrize("seed", range(3))
def test_resampled_points_stay_on_the_surface(plane, transform, seed):
    result = transform(plane, np.random.default_rng(seed))
    assert 2000 < len(result.points) < 0.6 * len(plane.points)
    assert np.quantile(np.abs(result.points[:, 2] + HEIGHT), 0.8) < 0.02
    assert set(result.targets) == {PAYLOAD | ROWS["road"]}


def test_ring_selection_keeps_whole_beams(random):
    elevation, azimuth = np.meshgrid(
        np.linspace(0, -0.4, 64), (np.arange(500) + 0.5) * 2 * np.pi / 500, indexing="ij"
    )
    points = np.stack([np.cos(azimuth), np.sin(azimuth), elevation, elevation], -1)
    scan = Scan(points.reshape(-1, 4).astype("f4"), np.repeat(np.arange(64, dtype="i4"), 500))
    counts = np.bincount(sensors.SelectRings()(scan, random).targets)
    assert 16 <= (counts >= 499).sum() <= 32 and not ((counts > 1) & (counts < 499)).any()


@pytest.mark.parametrize("position", [(8, 0), (-8, 0.01), (0, -6)])
def test_solid_hits_lie_on_its_surface_above_the_ground(plane, random, position):
    pose = build_object_pose(np.array([*position, -HEIGHT]), np.array([0, 0, 1.0]), 0.7)
    pallet = PlacedObject(
        build_model([Solid(BOX, 0, 0, 0.075, 1.2, 0.8, 0.15, 0, 0.3)]), pose, 19, 0, 0, 0
    )
    result = cast_objects(plane, [pallet], random)
    local = (result.points[result.targets == 19, :3] - pose[:3, 3]) @ pose[:3, :3]
    assert len(local) > 100 and local[:, 2].min() > 0.029
    np.testing.assert_allclose(np.abs((local - [0, 0, 0.075]) / [0.6, 0.4, 0.075]).max(1), 1, 1e-3)


def test_sprite_keeps_its_size_and_payload_on_another_sensor(random):
    source = simulate_scan("hdl64", Solid(CYLINDER, 9, 2, 0.85, 0.5, 0.5, 1.7, 30, 0.3))
    sprite = build_sprite(
        select_class(source, "person"), select_class(source, "road").points, 0.008
    )
    placement = Placement(100, TARGETS.build_row_mask(["road"]), (-0.3, 0.3))
    scan = simulate_scan("hdl32")
    transform = Compose(
        [
            AddEmptyRays(),
            InsertObjects(
                SpriteCaster([[sprite]], [1.0], [False], placement), [], placement.bearings
            ),
        ]
    )
    result = RemoveEmptyRays()(transform(scan, random), random)
    person = select_class(result, "person")
    assert set(person.targets) == {PAYLOAD | ROWS["person"]}
    assert 1.2 < person.points[:, 2].max() + SENSORS["hdl32"].height < 2
    assert np.abs(to_spherical(person.points).azimuth).max() < 0.45
    beams = np.radians(SENSORS["hdl32"].elevations)
    assert np.abs(to_spherical(person.points).elevation[:, None] - beams).min(1).max() < 1e-3


def test_snow_is_near_dark_and_also_on_rays_without_a_return(random):
    scan = simulate_scan("hdl32", Solid(BOX, 12, 0, 5, 1, 30, 10, 50, 0.3))
    snow = weather.AddPrecipitation(ROWS["outlier"], (0.05, 0.05), (5, 5))
    flakes = select_class(Compose([AddEmptyRays(), snow])(scan, random), "outlier").points
    assert np.quantile(to_spherical(flakes).range, 0.9) < 15 and np.median(flakes[:, 3]) < 0.1
    assert flakes[:, 2].min() > -SENSORS["hdl32"].height
    assert ((flakes[:, 0] < 0) & (flakes[:, 2] > 0)).sum() > 50


@pytest.mark.parametrize("has_intensity", [True, False])
def test_pipeline_is_seeded_and_leaves_its_input_unchanged(plane, has_intensity):
    options = dict.fromkeys(AugmentationConfig.model_fields, 0.4) | {"obstacles": 5, "people": 5}
    pipeline = pickle.loads(pickle.dumps(create_pipeline(**options | {"ego_vehicle": 1})))
    scan = Scan(plane.points * np.float32([1, 1, 1, has_intensity]), plane.targets.copy())
    original, targets = scan.points.copy(), set()
    for seed in range(12):
        first, second = (pipeline(scan, np.random.default_rng(seed)) for _ in range(2))
        np.testing.assert_array_equal(first.points, second.points)
        assert first.points.dtype == np.float32 and first.targets.dtype == np.int32
        assert np.isfinite(first.points).all() and first.points[:, 3].any() == has_intensity
        targets |= set(np.unique(first.targets))
    synthetic = {ROWS[name] for name in ("other-object", "outlier", "person", "car")}
    assert targets == synthetic | {PAYLOAD | ROWS["road"]} and EMPTY_RAY not in targets
    assert np.array_equal(scan.points, original) and np.array_equal(scan.targets, plane.targets)
    for count in (0, 1, 5):
        small = Scan(scan.points[:count], scan.targets[:count])
        for seed in range(8):
            assert np.isfinite(pipeline(small, np.random.default_rng(seed)).points).all()


def test_window_shares_its_solids_and_sensor_but_not_its_snow(plane, random):
    pipeline = create_pipeline((-0.2, 0.2), obstacles=100, snow=1, beams=1, origin_error=0.9)
    moved = np.eye(4)
    moved[0, 3] = 0.5
    window = [(plane, np.eye(4)), (Scan(plane.points[::-1].copy(), plane.targets), moved)]
    result = pipeline.augment_window(window, random)

    def compute_median_gap(name):
        first, second = (
            select_class(scan, name).points[:, :3] @ pose[:3, :3].T + pose[:3, 3]
            for scan, pose in result
        )
        return np.median(np.linalg.norm(first[:200, None] - second, axis=2).min(1))

    assert compute_median_gap("other-object") < 0.15
    counts = [len(select_class(scan, "outlier").points) for scan, _ in result]
    assert counts[0] != counts[1] and counts[0] == pytest.approx(counts[1], rel=0.4)


@pytest.mark.parametrize("probability", [0, 1])
def test_only_later_scans_of_a_window_are_degraded(plane, probability):
    intact, degraded = (create_pipeline(beams=0, degraded=p) for p in (0, probability))
    for seed in range(6):
        expected, actual = (
            pipeline.augment_window([(plane, np.eye(4))] * 2, np.random.default_rng(seed))
            for pipeline in (intact, degraded)
        )
        np.testing.assert_array_equal(actual[0][0].points, expected[0][0].points)
        assert np.array_equal(actual[1][0].points, expected[1][0].points) == (probability == 0)


@pytest.mark.parametrize(("key", "name"), [("obstacles", "other-object"), ("snow", "outlier")])
def test_missing_class_is_reported(key, name):
    with pytest.raises(LidarsegError, match=f"augmentation.{key} needs the class '{name}'"):
        create_pipeline(classes="semantickitti", **{key: 1})
