"""The tracking stage on ray-cast scenes with their true labels, and once behind the network."""

import math

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from tracking_scenes import (
    BUILDING,
    CAR,
    OTHER_VEHICLE,
    PERSON,
    POLE,
    ROAD,
    SENSOR,
    TRUCK,
    VEGETATION,
    LabelledPipeline,
    collect_ids,
    create_box,
    create_car,
    create_person,
    create_runner,
)

from lidarseg_ros import Segmenter
from lidarseg_ros.inputs import validate_scan
from lidarseg_ros.io.kitti import read_frames
from lidarseg_ros.io.scans import read_scan
from lidarseg_ros.model.classes import NUSCENES, SEMANTIC_KITTI_OBJECTS
from lidarseg_ros.objects.parameters import TRACKING
from lidarseg_ros.simulation.drive import drive
from lidarseg_ros.simulation.raycast import BOX, CYLINDER, ELLIPSOID, Solid
from lidarseg_ros.simulation.sensors import SENSORS, Sensor
from lidarseg_ros.simulation.street import build_street


@pytest.fixture
def run_tracker(shared_segmenter):
    return create_runner(shared_segmenter.metadata)


@pytest.mark.parametrize("period, speed", [(0.05, 8.0), (0.1, -12.0), (0.2, 18.0), (0.1, 2.0)])
def test_moving_car_has_one_id_and_its_velocity_over_the_ground(run_tracker, period, speed):
    start = 10 if speed < 5 else -14
    outputs = run_tracker([create_car(start, 4, speed=speed)], 10, period, ego_speed=5.0)
    tracks, is_car = outputs[-1]
    (car,) = tracks.objects
    assert len(collect_ids(outputs)) == 1
    assert car.moving and car.label == CAR and car.probability == pytest.approx(0.9, abs=0.01)
    errors = [np.linalg.norm(t.objects[0].velocity - [speed, 0, 0]) for t, _ in outputs[4:]]
    assert np.median(errors) < 0.15 + 0.02 * abs(speed) and max(errors) < 1
    np.testing.assert_allclose(car.position, [start + (speed - 5) * 9 * period, 4, -1.05], atol=0.3)
    assert math.cos(car.yaw) * np.sign(speed) > 0.99
    assert tracks.moving[is_car & (tracks.height > 0.05)].mean() > 0.98  # lower points are ground
    assert tracks.moving[~is_car].sum() < 0.03 * is_car.sum()  # the road in the car's pixels
    np.testing.assert_array_equal(tracks.track_id == car.id, tracks.moving)


def test_parked_car_stays_static_while_the_viewpoint_passes_it(run_tracker):
    outputs = run_tracker([create_car(8, -4, yaw=0.4)], 16, ego_speed=10.0)
    assert len(collect_ids(outputs)) == 1
    for index, (tracks, _) in enumerate(outputs):
        (car,) = tracks.objects
        assert not tracks.moving.any() and not car.velocity.any()
        np.testing.assert_allclose(car.position[:2], [8 - index, -4], atol=0.3)
        np.testing.assert_allclose(car.size, [4.4, 1.8, 1.5], atol=0.25)
        assert abs(math.sin(car.yaw - 0.4)) < 0.06


def test_box_of_a_car_seen_from_behind_extends_away_from_the_sensor(run_tracker):
    ((tracks, _),) = run_tracker([create_car(30, 0)], 1)
    np.testing.assert_allclose(tracks.objects[0].position[:2], [30, 0], atol=0.3)


def test_people_walking_side_by_side_are_separate_tracks(run_tracker):
    outputs = run_tracker([create_person(8, y, speed=1.4) for y in (1.0, 1.65, 2.3)])
    people = sorted(outputs[-1][0].objects, key=lambda person: person.position[1])
    assert len(collect_ids(outputs)) == 3
    np.testing.assert_allclose([p.position[1] for p in people], [1.0, 1.65, 2.3], atol=0.2)
    np.testing.assert_allclose([p.velocity for p in people], [[1.4, 0, 0]] * 3, atol=0.2)


def test_track_keeps_its_id_through_an_occlusion(run_tracker):
    outputs = run_tracker(
        [create_person(-3, 10, speed=2.5), create_box(0, 5, (1, 0.3, 3), POLE)], 22
    )
    assert sum(not is_person.any() for _, is_person in outputs) >= 5
    assert len(collect_ids(outputs)) == 1 and outputs[-1][0].objects[0].moving


@pytest.mark.parametrize("x, y, speed", [(0, 7, 6.0), (20, 0, -6.0), (8, 0, 5.0)])
def test_crossing_approaching_or_receding_car_with_a_wrong_label_is_found(run_tracker, x, y, speed):
    tracks, is_car = run_tracker([create_car(x, y, VEGETATION, speed=speed)], 12)[-1]
    (tracked,) = tracks.objects
    assert tracked.moving and tracked.velocity[0] == pytest.approx(speed, abs=0.5)
    assert tracked.label == OTHER_VEHICLE or y == 0  # a front or a rear alone shows no length
    assert tracks.moving[is_car].mean() > 0.7 and not tracks.moving[~is_car].any()


def test_history_outvotes_one_scans_class(run_tracker):
    def edit_labels(index, points, label):
        return np.where((label == CAR) & (index == 5), TRUCK, label)

    outputs = run_tracker([create_car(9, 4)], 6, edit_labels=edit_labels)
    tracks, is_car = outputs[-1]
    assert [tracked.label for tracked in tracks.objects] == [CAR]
    assert TRUCK not in tracks.label and np.mean(tracks.label[is_car] == CAR) > 0.95


def test_track_never_relabels_a_person_as_a_vehicle(run_tracker):
    def edit_labels(index, points, label):
        return np.where((label == CAR) & (points[:, 0] > 10.5), PERSON, label)

    outputs = run_tracker([create_car(9, 4)], 6, edit_labels=edit_labels)
    assert all((tracks.label == PERSON).sum() > 10 for tracks, _ in outputs)


@pytest.mark.parametrize(
    "solid",
    [
        Solid(CYLINDER, 8, 0, 2.5, 0.3, 0.3, 5, POLE, 0.3),
        Solid(ELLIPSOID, 8, 0, 1, 2, 4, 2, VEGETATION, 0.3),
    ],
)
def test_person_label_on_a_part_of_a_pole_or_a_bush_is_no_object(run_tracker, solid):
    def edit_labels(index, points, label):
        is_patch = (label == solid.label) & (np.abs(points[:, 1]) < 0.25) & (points[:, 2] < -0.5)
        assert is_patch.sum() > 30
        return np.where(is_patch, PERSON, label)

    assert not collect_ids(run_tracker([solid], 4, edit_labels=edit_labels))


def test_objects_are_in_the_frame_of_a_tilted_and_raised_cloud(run_tracker):
    transform = np.eye(4)
    transform[:3, :3] = Rotation.from_euler("zy", [90, 12], degrees=True).as_matrix()
    transform[2, 3] = SENSOR.height
    (car,) = run_tracker([create_car(5, 5, speed=6.0)], cloud_from_level=transform)[-1][0].objects
    np.testing.assert_allclose(car.position, (transform @ [10.4, 5, -1.05, 1])[:3], atol=0.3)
    np.testing.assert_allclose(car.velocity, transform[:3, :3] @ [6, 0, 0], atol=0.25)


def test_other_class_list_and_missing_stamps(run_tracker):
    def edit_labels(index, points, label):
        return np.select([label == CAR, label == ROAD], [17, 24], 28)

    solids = [create_car(5, 5, speed=6.0)]
    outputs = run_tracker(solids, edit_labels=edit_labels, classes=NUSCENES, has_stamps=False)
    (car,) = outputs[-1][0].objects
    assert car.label == 17 and car.velocity[0] == pytest.approx(6, abs=0.25)


@pytest.mark.parametrize(
    "point_count, scale", [(0, 1), (1, 1), (60_000, 1), (60_000, 40), (999, 1e30)]
)
def test_random_points_and_labels_give_bounded_finite_output(shared_segmenter, point_count, scale):
    random = np.random.default_rng(0)
    pipeline = LabelledPipeline(shared_segmenter.metadata, SEMANTIC_KITTI_OBJECTS)
    for _ in range(5):
        points = random.normal(0, scale, (point_count, 3)) * [1, 1, 0.02]
        points[5::97] = np.nan
        label = random.choice([0, 1, CAR, 11, PERSON, ROAD, POLE], point_count).astype(np.uint32)
        tracks = pipeline.process_scan(validate_scan(points), label, np.full(point_count, 0.9))
        assert not tracks.track_id[np.isnan(points[:, 0])].any()
        assert set(tracks.track_id.tolist()) <= {0} | {tracked.id for tracked in tracks.objects}
        assert len(tracks.objects) <= 2 * TRACKING.max_clusters
        for tracked in tracks.objects:
            assert np.isfinite(
                [*tracked.position, *tracked.size, *tracked.velocity, tracked.yaw]
            ).all()


def test_without_temporal_state_every_scan_has_static_objects_with_new_ids(simulated):
    segmenter = Segmenter(temporal="none", device="cpu")
    results = [segmenter(scan.points) for scan in simulated[:2]]
    ids = [tracked.id for result in results for tracked in result.objects]
    assert all(result.objects and not result.moving.any() for result in results)
    assert len(set(ids)) == len(ids)


def test_static_scene_seen_by_16_beams_has_few_moving_points(segmenter):
    def build_static_street(*arguments):
        solids = build_street(*arguments)
        solids[:, Solid._fields.index("speed")] = 0
        return solids

    scans = drive(SENSORS["vlp16"], 15, seed=3, build=build_static_street)
    results = [segmenter(scan.points, stamp=scan.stamp) for scan in scans]
    assert results[-1].objects
    assert np.concatenate([result.moving for result in results]).mean() < 0.001


def test_refinement_keeps_the_fused_labels(segmenter, simulated):
    refining = Segmenter(refine="segment-fusion", device="cpu")
    for scan in simulated[:3]:
        expected, result = (
            run(scan.points, scan.pose, scan.stamp) for run in (segmenter, refining)
        )
    assert np.mean(result.label == expected.label) > 0.999
    assert result.instance[result.label > 0].all()
    assert len(np.unique(result.packed_labels)) == len(np.unique(result.instance))


def test_ego_vehicle_fixtures_are_not_objects(data, segmenter):
    for frame in read_frames(data / "drives/sequences/raw-0005")[14:24]:
        result = segmenter(frame.read().points, frame.pose, frame.stamp)
        assert all(np.hypot(*tracked.position[:2]) > 2.5 for tracked in result.objects)


@pytest.mark.parametrize("label", [BUILDING, CAR])
def test_guard_rails_between_sparse_beams_do_not_move(run_tracker, label):
    rails = [Solid(BOX, 0, y, 0.6, 300, 0.08, 0.31, label, 0.3) for y in (-5, 7)]
    outputs = run_tracker(rails, 12, ego_speed=30.0, sensor=Sensor(np.linspace(15, -15, 16), 1800))
    assert not any(tracks.moving.any() for tracks, _ in outputs)


def test_box_of_a_parked_car_is_steady_while_its_labels_flicker(run_tracker):
    def edit_labels(index, points, label):
        is_hidden = (label == CAR) & (np.abs(points[:, 1] - 6) > 0.5) & (index % 3 == 2)
        return np.where(is_hidden, VEGETATION, label)

    outputs = run_tracker([create_car(14, 6, yaw=0.7)], 14, ego_speed=5.0, edit_labels=edit_labels)
    cars = [tracks.objects[0] for tracks, _ in outputs[4:]]
    steps = np.diff([car.position for car in cars], axis=0) + np.array([0.5, 0, 0])
    assert np.abs(steps).max() < 0.1 and np.abs(np.diff([car.yaw for car in cars])).max() < 0.05


def test_reflection_in_a_wet_road_does_not_enlarge_the_box(run_tracker):
    def mirror_car(index, points, label):
        """Extend the rays that hit the road in front of the car to the plane of its rear."""
        scale = 7.8 / np.maximum(points[:, 0], 1e-3)
        is_mirrored = (
            (label == ROAD) & (scale > 1) & (scale < 1.7) & (abs(points[:, 1]) * scale < 0.9)
        )
        points[is_mirrored, :3] *= scale[is_mirrored, None]
        return np.where(is_mirrored, CAR, label)

    (car,) = run_tracker([create_car(10, 0)], 4, edit_labels=mirror_car)[-1][0].objects
    np.testing.assert_allclose([car.size[2], car.position[2]], [1.5, -1.05], atol=0.2)


def test_cart_that_keeps_pace_close_ahead_is_an_object(run_tracker):
    cart = create_box(1.15, 0, (0.9, 0.6, 1.0), BUILDING, speed=1.2)
    sensor = Sensor(np.linspace(15, -15, 16), 900, height=0.6)
    (tracked,) = run_tracker([cart], 15, ego_speed=1.2, sensor=sensor)[-1][0].objects
    assert tracked.moving and tracked.velocity[0] == pytest.approx(1.2, abs=0.2)


def test_walls_with_a_vehicle_label_give_no_box_around_the_sensor(run_tracker):
    walls = [create_box(0, y, (8, 0.1, 2.4), CAR) for y in (-3, 3)]
    walls.append(create_box(4, 0, (0.1, 6, 2.4), CAR))
    assert not collect_ids(run_tracker(walls, 3))


def test_model_without_road_users_reports_static_clusters_by_their_size(run_tracker):
    classes = [entry for entry in SEMANTIC_KITTI_OBJECTS if entry.id in (49, 99)]
    solids = [create_car(9, 4), create_person(6, -3), create_box(-8, 3, (0.3, 0.3, 6), POLE)]
    solids += [
        create_box(-5, -4, (0.6, 0.6, 0.5), POLE),
        Solid(BOX, 0, 8, 1.8, 1, 0.1, 0.6, POLE, 0.3),
    ]
    tracks, _ = run_tracker(
        solids, 4, classes=classes, edit_labels=lambda _, __, label: np.where(label == ROAD, 49, 99)
    )[-1]
    assert [(tracked.label, tracked.moving) for tracked in tracks.objects] == [(99, False)] * 2
    positions = sorted(tracked.position[:2].tolist() for tracked in tracks.objects)
    np.testing.assert_allclose(positions, [[6, -3], [9, 4]], atol=0.5)


def test_fragment_at_the_border_of_a_car_is_no_second_vehicle(run_tracker):
    mirror = Solid(BOX, 9.5, 2.45, 0.7, 0.2, 0.1, 0.9, CAR, 0.3)
    assert len(run_tracker([mirror], 4)[-1][0].objects) == 1
    assert len(collect_ids(run_tracker([create_car(9, 4), mirror], 6))) == 1


@pytest.mark.parametrize("offset", [(5.0, 0), (0, -2.4)])
def test_closely_parked_cars_are_two_vehicles(run_tracker, offset):
    cars = [create_car(9, 4), create_car(9 + offset[0], 4 + offset[1])]
    assert len(run_tracker(cars, 6)[-1][0].objects) == 2


@pytest.mark.parametrize(
    "person", [create_box(6, 1, (0.5, 1.7, 0.25), PERSON | 1 << 16), create_person(40, 2)]
)
def test_person_who_lies_down_or_is_far_away_keeps_the_label(run_tracker, person):
    for tracks, is_person in run_tracker([person], 5):
        assert np.mean((tracks.label[is_person] == PERSON) & tracks.obstacle[is_person]) > 0.9


def test_distant_two_wheeler_is_an_object_in_a_single_livox_scan(data, segmenter):
    objects = segmenter(read_scan(data / "recordings/livox.pcd")).objects
    assert any(np.hypot(*tracked.position[:2] - [17.3, 2.2]) < 2.5 for tracked in objects)


@pytest.mark.parametrize("side, length", [(3.6, 13.6), (-3.2, 10.0)])
def test_articulated_lorry_is_one_object_and_the_car_behind_it_another(run_tracker, side, length):
    trailer = Solid(BOX, 12 + length / 2, side, 2.5, length, 2.5, 2.9, TRUCK | 1 << 16, 0.3)
    cab = create_box(13.8 + length, side, (2.2, 2.5, 3.5), TRUCK | 1 << 16)
    outputs = run_tracker([trailer, cab, create_car(-6, side)], 12, ego_speed=9.0)
    car, lorry = sorted(outputs[-1][0].objects, key=lambda tracked: tracked.label)
    assert (car.label, lorry.label, lorry.moving) == (CAR, TRUCK, False)
    assert lorry.size[0] == pytest.approx(length + 2.9, abs=1.5)


def test_vehicle_that_pulls_out_beside_a_parked_lorry_is_not_its_fragment(run_tracker):
    lorry = create_box(9, 3.5, (12, 2.5, 3.8), TRUCK)
    buggy = create_box(4, 1.5, (1.6, 0.3, 0.8), CAR | 1 << 16, speed=5.0)
    tracks, is_buggy = run_tracker([lorry, buggy], 10)[-1]
    assert tracks.moving[is_buggy].mean() > 0.8
