"""Debris and furniture (`other-object`) as lists of `Solid`, in metres: on z = 0 at the origin."""

import math

import numpy as np

from lidarseg_ros.simulation.raycast import BOX, CYLINDER, ELLIPSOID, Solid, transform_solids
from lidarseg_ros.simulation.scene_objects import LABEL_IDS, Random


def _build_part(shape: int, size: tuple, z: float = 0, x: float = 0, y: float = 0) -> Solid:
    """A primitive of `size` (length, width, height) whose base is at (`x`, `y`, `z`)."""
    length, width, height = size
    return Solid(shape, x, y, z + height / 2, length, width, height, LABEL_IDS["other-object"], 0.3)


def _sample_size(random: Random, minimum: tuple, maximum: tuple) -> tuple:
    return tuple(np.exp(random.uniform(np.log(minimum), np.log(maximum))).tolist())


def _build_box(random: Random) -> list[Solid]:
    return [_build_part(BOX, _sample_size(random, (0.25, 0.2, 0.15), (1.6, 1.0, 1.1)))]


def _build_brick(random: Random) -> list[Solid]:
    return [_build_part(BOX, _sample_size(random, (0.18, 0.1, 0.08), (0.6, 0.4, 0.25)))]


def _build_pallet(random: Random) -> list[Solid]:
    length, width, height = _sample_size(random, (0.7, 0.3, 0.11), (2.0, 1.3, 0.25))
    if random.random() < 0.6:
        return [_build_part(BOX, (length, width, height))]
    runners = [_build_part(BOX, (length, 0.1, height), y=y * width) for y in (-0.45, 0, 0.45)]
    return [*runners, _build_part(BOX, (length, width, 0.04), height - 0.04)]


def _build_tyre(random: Random) -> list[Solid]:
    diameter, width = _sample_size(random, (0.5, 0.16), (1.1, 0.35))
    variant = random.random()
    if variant < 0.5:
        tyre = _build_part(CYLINDER, (diameter, diameter, width))
        return [tyre._replace(z=diameter / 2, pitch=math.pi / 2) if variant < 0.12 else tyre]
    segment = [_build_part(BOX, (0.2 * diameter, 0.41 * diameter, width), x=0.4 * diameter)]
    return [transform_solids(segment, index * math.pi / 4)[0] for index in range(8)]


def _build_log(random: Random) -> list[Solid]:
    diameter, length = _sample_size(random, (0.12, 0.5), (0.6, 2.8))
    log = _build_part(CYLINDER, (diameter, diameter, length))
    return [log._replace(z=diameter / 2, pitch=math.pi / 2)]


def build_cone(random: Random) -> list[Solid]:
    """A traffic cone with retroreflective bands."""
    base, height = _sample_size(random, (0.22, 0.35), (0.4, 0.95))
    bands = [
        _build_part(CYLINDER, (base * share, base * share, height / 5), index * height / 5)
        for index, share in enumerate((0.9, 0.73, 0.56, 0.39, 0.22))
    ]
    bands[2:4] = [band._replace(reflectivity=random.uniform(0.4, 1)) for band in bands[2:4]]
    return [_build_part(BOX, (1.2 * base, 1.2 * base, 0.05)), *bands]


def _build_bin(random: Random) -> list[Solid]:
    width, height = _sample_size(random, (0.4, 0.55), (0.8, 1.15))
    shape = BOX if random.random() < 0.5 else CYLINDER
    lid = _build_part(shape, (1.1 * width, 1.1 * width, 0.06), height)
    return [_build_part(shape, (width, width, height)), lid]


def _build_rock(random: Random) -> list[Solid]:
    size = _sample_size(random, (0.25, 0.25, 0.2), (1.2, 0.9, 0.8))
    return [_build_part(ELLIPSOID, size, -random.uniform(0, 0.3) * size[2])]


def _build_pile(random: Random) -> list[Solid]:
    """One to four tilted primitives."""
    parts = []
    for _ in range(random.integers(1, 5)):
        size = _sample_size(random, (0.2, 0.15, 0.08), (1.2, 0.7, 0.6))
        x, y, pitch, yaw = random.normal(0, [0.25, 0.25, 0.45, 3]).tolist()
        part = _build_part(int(random.integers(3)), size, random.uniform(0, 0.1), x, y)
        parts.append(part._replace(pitch=pitch, yaw=yaw))
    return parts


def _build_table(random: Random, size: tuple | None = None) -> list[Solid]:
    length, width, height = size or _sample_size(random, (0.7, 0.5, 0.45), (2.0, 1.0, 0.95))
    legs = [
        _build_part(BOX, (0.05, 0.05, height), 0, x * length, y * width)
        for x in (-0.45, 0.45)
        for y in (-0.45, 0.45)
    ]
    return [*legs, _build_part(BOX, (length, width, 0.06), height)]


def _build_seat(random: Random) -> list[Solid]:
    """A chair, a bench or a sofa."""
    depth, width, height = _sample_size(random, (0.4, 0.4, 0.38), (0.7, 1.8, 0.48))
    size = (depth, width, height)
    base = _build_table(random, size) if random.random() < 0.7 else [_build_part(BOX, size)]
    return [*base, _build_part(BOX, (0.08, width, 0.45), height, -depth / 2)]


def _build_cabinet(random: Random) -> list[Solid]:
    """Closed, or with open shelves."""
    length, width, height = _sample_size(random, (0.5, 0.3, 0.7), (2.0, 0.7, 2.1))
    if random.random() < 0.6:
        return [_build_part(BOX, (length, width, height))]
    shelves = [
        _build_part(BOX, (length, width, random.uniform(0.03, 0.3)), z)
        for z in np.arange(0.1, height - 0.3, 0.45)
    ]
    return _build_table(random, (length, width, height)) + shelves


def build_stairs(random: Random) -> list[Solid]:
    """A flight of 3 to 12 steps that rises along x, with a landing."""
    rise, tread, width, landing = random.uniform((0.13, 0.25, 1, 0.3), (0.2, 0.38, 4, 2)).tolist()
    step_count = int(random.integers(3, 13))
    lengths = landing + tread * np.arange(step_count, 0, -1)
    return [
        _build_part(BOX, (length, width, rise), index * rise, (lengths[0] - length) / 2)
        for index, length in enumerate(lengths.tolist())
    ]


_OBSTACLE_BUILDERS = (
    *(_build_box, _build_brick, _build_pallet, _build_pile) * 2,
    *(_build_tyre, _build_log, build_cone, _build_bin, _build_rock, _build_seat),
)
_FURNITURE_BUILDERS = (*(_build_table, _build_seat, _build_cabinet) * 2, _build_box, _build_bin)


def _build_random_object(builders: tuple, random: Random) -> list[Solid]:
    parts = builders[random.integers(len(builders))](random)
    gain = random.uniform(0, 3.2 if random.random() < 0.2 else 1.7)
    return [part._replace(reflectivity=min(gain * part.reflectivity, 1.0)) for part in parts]


def build_obstacle(random: Random) -> list[Solid]:
    """A random road obstacle of any reflectivity, from the size of a brick to that of a bin."""
    return _build_random_object(_OBSTACLE_BUILDERS, random)


def build_furniture(random: Random) -> list[Solid]:
    """A random table, seat, cabinet, box or bin."""
    return _build_random_object(_FURNITURE_BUILDERS, random)
