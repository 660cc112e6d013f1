"""A drive down a simulated street, with true labels and poses."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lidarseg_ros.model.classes import SEMANTIC_KITTI_MOVING
from lidarseg_ros.simulation.raycast import Solid, cast_rays
from lidarseg_ros.simulation.scene_objects import LABEL_IDS
from lidarseg_ros.simulation.sensors import Sensor
from lidarseg_ros.simulation.street import build_street

Builder = Callable[[float, float, np.random.Generator], np.ndarray]
_MOVING_IDS = {
    LABEL_IDS[entry.name.removeprefix("moving-")]: entry.id
    for entry in SEMANTIC_KITTI_MOVING
    if entry.name.startswith("moving-")
}
_LATERAL_AMPLITUDE, _LATERAL_SCALE = 0.3, 6.0  # metres; a lateral sinusoid adds yaw


class SimulatedScan(NamedTuple):
    """Points (N, 4) in the sensor frame, labels (N,), world-from-sensor pose, stamp in seconds."""

    points: np.ndarray
    labels: np.ndarray
    pose: np.ndarray
    stamp: float


def drive(
    sensor: Sensor,
    scans: int,
    seed: int = 0,
    rate: float = 10.0,
    build: Builder = build_street,
    moving_ids: bool = False,
    speed: float = 8.0,
) -> Iterator[SimulatedScan]:
    """Yield `scans` scans at `rate` Hz from a sensor that moves along x at `speed` m/s."""
    random = np.random.default_rng(seed)
    solids = build(-sensor.max_range, scans / rate * speed + sensor.max_range, random)
    if moving_ids:
        label, speeds = (solids[:, Solid._fields.index(name)] for name in ("label", "speed"))
        for static_id, moving in _MOVING_IDS.items():
            label[(speeds != 0) & (label % (1 << 16) == static_id)] += moving - static_id
    for index in range(scans):
        time = index / rate
        x = speed * time
        origin = np.array([x, _LATERAL_AMPLITUDE * math.sin(x / _LATERAL_SCALE), sensor.height])
        heading = math.atan(_LATERAL_AMPLITUDE / _LATERAL_SCALE * math.cos(x / _LATERAL_SCALE))
        pose = np.eye(4)
        cos, sin = math.cos(heading), math.sin(heading)
        pose[:2, :2], pose[:3, 3] = [[cos, -sin], [sin, cos]], origin
        points, labels = cast_rays(
            solids, sensor, origin, heading, time, int(random.integers(1 << 31))
        )
        if sensor.stacked_offset:
            offset = np.array([0, 0, -sensor.stacked_offset, 0], np.float32)
            inverted = replace(sensor, elevations=-sensor.elevations[::-1])
            lower_seed = int(random.integers(1 << 31))
            lower = cast_rays(solids, inverted, origin + offset[:3], heading, time, lower_seed)
            points, labels = np.r_[points, lower[0] + offset], np.r_[labels, lower[1]]
        yield SimulatedScan(points, labels, pose, time)
