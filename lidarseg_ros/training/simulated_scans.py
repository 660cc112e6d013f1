"""Simulated training drives, with random scenes, sensors and mounting heights."""

import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context

import numpy as np

from lidarseg_ros.model.classes import UNLABELLED
from lidarseg_ros.simulation.drive import drive
from lidarseg_ros.simulation.indoor import build_interior
from lidarseg_ros.simulation.sensors import TRAINING_SENSORS
from lidarseg_ros.simulation.street import (
    build_cluttered_street,
    build_passage,
    build_street,
    build_traffic,
    build_trail,
)
from lidarseg_ros.training.targets import Scan, Window, look_up_targets

_MOVING_CAR = 252
_MIN_PARALLEL_DRIVES = 32
_SCENE_PROBABILITIES = {
    build_street: 0.2,
    build_cluttered_street: 0.3,
    build_trail: 0.1,
    build_passage: 0.1,
    build_interior: 0.3,
}


def simulate_drives(seeds: range, length: int, table: np.ndarray, traffic: bool) -> list[Window]:
    """Return a drive of `length` scans for each seed. `table` maps label ids to target rows."""
    simulate = partial(_simulate_drive, length=length, table=table, traffic=traffic)
    if len(seeds) < _MIN_PARALLEL_DRIVES:
        return [*map(simulate, seeds)]
    first = simulate(seeds[0])  # compiles the kernels before the fork
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), get_context("fork")) as executor:
        return [first, *executor.map(simulate, seeds[1:], chunksize=4)]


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
    scans = drive(sensor, length, seed, rate, build, moving_ids, speed)
    return [(Scan(each.points, look_up_targets(table, each.labels)), each.pose) for each in scans]
