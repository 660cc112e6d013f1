"""Simulated training drives, with random scenes, sensors and mounting heights."""

from dataclasses import replace
from functools import partial

import numpy as np

from lidarseg_ros.model.classes import UNLABELLED
from lidarseg_ros.simulation.drive import drive
from lidarseg_ros.simulation.indoor import build_interior
from lidarseg_ros.simulation.scene_objects import LABEL_IDS
from lidarseg_ros.simulation.sensors import TRAINING_SENSORS
from lidarseg_ros.simulation.street import (
    build_cluttered_street,
    build_motorway,
    build_passage,
    build_street,
    build_traffic,
    build_trail,
)
from lidarseg_ros.training.parallel import map_in_forks
from lidarseg_ros.training.targets import Scan, Window, look_up_targets

_MOVING_CAR = 252
_HIDDEN_FLOOR_PROBABILITY = 0.35  # of a room; its sensor's height is then estimated wrongly
_SCENE_PROBABILITIES = {
    build_street: 0.08,
    build_cluttered_street: 0.24,
    build_motorway: 0.2,
    build_trail: 0.06,
    build_passage: 0.07,
    build_interior: 0.35,
}


def simulate_drives(seeds: range, length: int, table: np.ndarray, traffic: bool) -> list[Window]:
    """Return a drive of `length` scans for each seed. `table` maps label ids to target rows."""
    return map_in_forks(
        partial(_simulate_drive, length=length, table=table, traffic=traffic), seeds
    )


def _simulate_drive(seed: int, length: int, table: np.ndarray, traffic: bool) -> Window:
    random = np.random.default_rng(seed)
    sensor = list(TRAINING_SENSORS.values())[seed % len(TRAINING_SENSORS)]
    # More columns than this would only cost memory and time.
    sensor = replace(sensor, height=random.uniform(0.5, 2.5), columns=min(sensor.columns, 1024))
    builders, probabilities = zip(*_SCENE_PROBABILITIES.items(), strict=True)
    build = build_traffic if traffic else builders[random.choice(len(builders), p=probabilities)]
    rate, speed = int(random.choice([5, 10, 20])) if length > 1 else 10, 8.0
    if build is build_interior:
        sensor, speed = replace(sensor, height=random.uniform(0.3, 1.5), max_range=40.0), 1.0
    elif not traffic and random.random() < 0.15:  # a low robot
        sensor, speed = replace(sensor, height=random.uniform(0.3, 0.7)), 2.0
    moving_ids = table[_MOVING_CAR] != UNLABELLED  # a model with its own classes may know only 10
    hides_floor = build is build_interior and random.random() < _HIDDEN_FLOOR_PROBABILITY
    window = []
    for scan in drive(sensor, length, seed, rate, build, moving_ids, speed):
        is_visible = (scan.labels != LABEL_IDS["sidewalk"]) | (not hides_floor)
        targets = look_up_targets(table, scan.labels[is_visible])
        window.append((Scan(scan.points[is_visible], targets), scan.pose))
    return window
