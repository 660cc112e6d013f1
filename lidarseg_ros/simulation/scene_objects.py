"""Street objects as lists of `Solid`, in metres: on z = 0 at the origin, facing +x."""

import numpy as np

from lidarseg_ros.model.classes import SEMANTIC_KITTI_OBJECTS
from lidarseg_ros.simulation.raycast import BOX, CYLINDER, ELLIPSOID, Solid

LABEL_IDS = {entry.name: entry.id for entry in SEMANTIC_KITTI_OBJECTS}
Random = np.random.Generator


def _build_wheels(label: int, wheelbase: float, track: float, size: float) -> list[Solid]:
    return [
        Solid(ELLIPSOID, x, y, size / 2, size, 0.3, size, label, 0.05)
        for x in (-wheelbase / 2, wheelbase / 2)
        for y in (-track / 2, track / 2)
    ]


def build_car(random: Random) -> list[Solid]:
    length, width, height = random.uniform([3.7, 1.6, 1.35], [4.9, 1.9, 1.7])
    label, reflectivity = LABEL_IDS["car"], random.uniform(0.02, 0.35)
    cabin_x, cabin_length = -length * random.uniform(0.03, 0.15), length * random.uniform(0.5, 0.65)
    return [
        Solid(BOX, 0, 0, 0.55, length * 0.88, width, 0.6, label, reflectivity, 0.02),
        Solid(ELLIPSOID, 0, 0, 0.6, length * 1.04, width * 1.05, 0.95, label, reflectivity),
        Solid(
            ELLIPSOID,
            cabin_x,
            0,
            0.9,
            cabin_length * 1.3,
            width,
            (height - 0.9) * 2,
            label,
            0.03,
            0.25,
        ),
        Solid(
            BOX,
            cabin_x,
            0,
            height - 0.06,
            cabin_length * 0.7,
            width * 0.7,
            0.08,
            label,
            reflectivity,
        ),
        *_build_wheels(label, length * 0.6, width - 0.2, 0.65),
    ]


def build_truck(random: Random) -> list[Solid]:
    length, height = random.uniform([4.5, 2.8], [8, 3.8])
    label, reflectivity = LABEL_IDS["truck"], random.uniform(0.2, 0.5)
    return [
        Solid(BOX, -1, 0, (height + 1) / 2, length, 2.4, height - 1, label, reflectivity),
        Solid(BOX, length / 2, 0, 1.5, 1.7, 2.2, 2.1, label, reflectivity, 0.03),
        Solid(BOX, -0.5, 0, 0.75, length, 1.2, 0.5, label, 0.1),
        *_build_wheels(label, length * 0.8, 2.0, 1.0),
    ]


def build_articulated_lorry(random: Random) -> list[Solid]:
    """A tractor unit and a semi-trailer, 12 to 18 m long."""
    length, height, floor_z, gap = random.uniform([9.5, 3.3, 0.9, 0.3], [15, 4.1, 1.3, 1.0])
    label, reflectivity = LABEL_IDS["truck"], random.uniform(0.1, 0.6)
    rear, cab_x, cab_top = -1.5 - length / 2, length / 2 + gap - 0.4, random.uniform(2.9, height)
    axles = [*(rear + 2 + 1.3 * np.arange(random.integers(2, 4))), cab_x - 3.5, cab_x]
    trailer = -1.5, 0, (height + floor_z) / 2, length, 2.55, height - floor_z
    return [
        Solid(BOX, *trailer, label, reflectivity),
        Solid(BOX, cab_x, 0, (cab_top + 0.4) / 2, 2.2, 2.5, cab_top - 0.4, label, reflectivity),
        Solid(BOX, cab_x - 2.2, 0, 0.8, 5, random.uniform(1, 2.3), 0.55, label, 0.1),
        *(
            Solid(int(shape), x, y, 0.5, 1.0, 0.6, 1.0, label, random.uniform(0.03, 0.3))
            for shape in random.choice([BOX, ELLIPSOID], 1)
            for x in axles
            for y in (-0.97, 0.97)
        ),
    ]


def _build_upright_person(random: Random, label: int, base_z: float, stride: float) -> list[Solid]:
    height, reflectivity = random.uniform([1.5, 0.1], [1.95, 0.45])
    limbs = [
        limb
        for side in (-1, 1)
        for limb in (
            Solid(CYLINDER, side * stride, side * 0.1, height / 4, 0.17, 0.17, height / 2, 0, 0),
            Solid(ELLIPSOID, -side * stride, side * 0.25, height * 0.62, 0.13, 0.12, 0.7, 0, 0),
        )
    ]
    body = Solid(ELLIPSOID, 0, 0, height * 0.66, 0.32, 0.48, height * 0.48, 0, 0)
    head = Solid(ELLIPSOID, 0, 0, height - 0.12, 0.2, 0.18, 0.26, 0, 0)
    return [
        part._replace(z=part.z + base_z, label=label, reflectivity=reflectivity)
        for part in (*limbs, body, head)
    ]


def build_person(random: Random) -> list[Solid]:
    return _build_upright_person(random, LABEL_IDS["person"], 0, random.uniform(0, 0.2))


def build_bus(random: Random) -> list[Solid]:
    length, height = random.uniform([5.5, 2.3], [14, 3.4])
    label, reflectivity = LABEL_IDS["other-vehicle"], random.uniform(0.15, 0.45)
    return [
        Solid(BOX, 0, 0, 0.85, length, 2.3, 1.0, label, reflectivity),
        Solid(BOX, 0, 0, (height + 1.3) / 2, length - 0.2, 2.25, height - 1.3, label, 0.1, 0.1),
        Solid(BOX, 0, 0, height - 0.15, length - 0.2, 2.3, 0.3, label, reflectivity),
        *_build_wheels(label, length * 0.6, 2.1, 0.9),
    ]


def _build_two_wheeler(label: int, width: float) -> list[Solid]:
    penetration_depth = 0.15 if width < 0.2 else 0.03
    return [
        Solid(ELLIPSOID, 0, 0, 0.65, 1.3, width, 0.65, label, 0.2, penetration_depth),
        Solid(BOX, 0.45, 0, 1.0, 0.1, 0.6, 0.08, label, 0.2),
        *(
            Solid(ELLIPSOID, x, 0, 0.33, 0.66, 0.12, 0.66, label, 0.1, penetration_depth)
            for x in (-0.6, 0.6)
        ),
    ]


def build_bicycle(_: Random) -> list[Solid]:
    return _build_two_wheeler(LABEL_IDS["bicycle"], 0.12)


def build_motorcycle(random: Random) -> list[Solid]:
    return _build_two_wheeler(LABEL_IDS["motorcycle"], random.uniform(0.4, 0.6))


def build_bicyclist(random: Random) -> list[Solid]:
    return _build_two_wheeler(LABEL_IDS["bicyclist"], 0.12) + _build_upright_person(
        random, LABEL_IDS["bicyclist"], 0.1, 0.12
    )


def build_motorcyclist(random: Random) -> list[Solid]:
    return _build_two_wheeler(LABEL_IDS["motorcyclist"], 0.55) + _build_upright_person(
        random, LABEL_IDS["motorcyclist"], -0.1, 0.1
    )


def build_tree(random: Random) -> list[Solid]:
    trunk_height, diameter, crown = random.uniform([1.8, 0.2, 2.5], [4, 0.6, 6])
    leaves = [
        Solid(
            ELLIPSOID,
            x,
            y,
            trunk_height + crown * 0.4 + z,
            size,
            size,
            size,
            LABEL_IDS["vegetation"],
            0.3,
            0.5,
        )
        for x, y, z, size in random.uniform([-0.25, -0.25, 0, 0.5], [0.25, 0.25, 0.3, 0.9], (4, 4))
        * crown
    ]
    return [
        Solid(
            CYLINDER,
            0,
            0,
            trunk_height * 0.6,
            diameter,
            diameter,
            trunk_height * 1.2,
            LABEL_IDS["trunk"],
            0.3,
        ),
        *leaves,
    ]


def build_bush(random: Random) -> list[Solid]:
    return [
        Solid(
            ELLIPSOID,
            x,
            y,
            height * 0.3,
            width,
            width,
            height * 1.4,
            LABEL_IDS["vegetation"],
            0.35,
            0.18,
        )
        for x, y, width, height in random.uniform([-1, -0.4, 1, 0.6], [1, 0.4, 2.2, 2.2], (3, 4))
    ]


def build_lamp(random: Random) -> list[Solid]:
    height, diameter = random.uniform([4, 0.1], [8, 0.22])
    return [Solid(CYLINDER, 0, 0, height / 2, diameter, diameter, height, LABEL_IDS["pole"], 0.3)]


def build_sign(random: Random) -> list[Solid]:
    height, size = random.uniform([2, 0.45], [2.8, 0.85])
    return [
        Solid(CYLINDER, 0, 0, height / 2, 0.08, 0.08, height, LABEL_IDS["pole"], 0.3),
        Solid(
            BOX, 0, 0, height, 0.1, size, size, LABEL_IDS["traffic-sign"], random.uniform(0.6, 1)
        ),
    ]
