"""Procedural outdoor scenes along x, in metres. The lane at y = 0 is free for the ego vehicle."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from lidarseg_ros.simulation import scene_objects
from lidarseg_ros.simulation.obstacles import build_cone, build_obstacle, build_stairs
from lidarseg_ros.simulation.people import build_posed_person
from lidarseg_ros.simulation.raycast import BOX, Solid, transform_solids
from lidarseg_ros.simulation.scene_objects import LABEL_IDS, Random

ObjectBuilder = Callable[[Random], list[Solid]]
LANE = 3.4
_SCENE_HALF_WIDTH = 120.0


def build_trail(start: float, end: float, random: Random) -> np.ndarray:
    """A path through a park or a wood, as rows of `Solid`."""
    trail, x_range = SceneBuilder(random), (start, end)
    edge = random.uniform(1, 2.5)
    trail.add_slab("road", x_range, (-edge, edge), 0, random.uniform(0.15, 0.35))
    for side in (-1, 1):
        trail.add_slab(
            "terrain",
            x_range,
            (side * edge, side * _SCENE_HALF_WIDTH),
            0.05,
            0.38,
            random.uniform(0.1, 0.4),
        )
        for builder in (scene_objects.build_tree, scene_objects.build_bush):
            for x in trail.sample_positions(x_range, 0.5, random.uniform(3, 15)):
                trail.add_object(builder, x, side * (edge + random.uniform(1.5, 25)), 0)
        for x in trail.sample_positions(x_range, 3, 30):
            trail.add_object(
                scene_objects.build_person, x, side * random.uniform(1, edge + 3), 0, side * 1.2
            )
    return np.array(trail.solids, np.float64)


def build_passage(start: float, end: float, random: Random) -> np.ndarray:
    """An alley or a hall, as rows of `Solid`: examples of close walls that are not buses."""
    passage, x_range = SceneBuilder(random), (start, end)
    passage.add_slab(
        str(random.choice(["road", "sidewalk"])),
        x_range,
        (-_SCENE_HALF_WIDTH, _SCENE_HALF_WIDTH),
        0,
        random.uniform(0.1, 0.4),
    )
    if random.random() < 0.6:
        ceiling_z = random.uniform(3.2, 6)
        passage.solids.append(
            Solid(BOX, 0, 0, ceiling_z, 4 * _SCENE_HALF_WIDTH, 40, 0.5, LABEL_IDS["building"], 0.4)
        )
    for side in (-1, 1):
        gap = random.uniform(0.8, 6)
        for x, next_x in pairwise(passage.sample_positions(x_range, 0.5, 7)):
            front = gap + random.choice([0, 0, 0.3, 3]) * random.random()
            reflectivity = random.uniform(0.1, 0.6)
            passage.add_slab("building", (x, next_x), (side * front, side * 20), 8, reflectivity)
        for x in passage.sample_positions(x_range, 0.5, 6):  # furniture and crates
            length, width, height = random.uniform(0.3, 1.3, 3)
            y = side * random.uniform(1.5, gap + 1.5)
            passage.solids.append(
                Solid(BOX, x, y, height / 2, length, width, height, LABEL_IDS["other-object"], 0.3)
            )
        for x in passage.sample_positions(x_range, 2, 20):
            passage.add_object(
                scene_objects.build_person, x, side * random.uniform(0.6, gap), 0, side * 1.2
            )
    return np.array(passage.solids, np.float64)


def build_street(start: float, end: float, random: Random) -> np.ndarray:
    """A two-lane street from x = `start` to `end`, as rows of `Solid`."""
    street = SceneBuilder(random)
    street.add_slab(
        "road", (start, end), (-_SCENE_HALF_WIDTH, _SCENE_HALF_WIDTH), 0, random.uniform(0.15, 0.28)
    )
    for side, edge in ((-1, LANE / 2 + 0.4), (1, LANE * 1.5)):
        x = start
        while x < end:
            length = random.uniform(25, 70)
            street.add_block((x, x + length), side, edge)
            x += length + random.choice([0, 0, 8])  # a gap is a side road
    speed = -random.uniform(5, 11)
    traffic = [
        scene_objects.build_truck,
        scene_objects.build_bus,
        scene_objects.build_motorcyclist,
        *[scene_objects.build_car] * 7,
    ]
    for x in street.sample_positions((start, 2 * end - start), 13, 50):
        street.add_object(street.choose_builder(traffic), x, LANE, 0, speed)
    return np.array(street.solids, np.float64)


def build_cluttered_street(start: float, end: float, random: Random) -> np.ndarray:
    """`build_street` with debris, rows of cones, stairs, and people in all poses on the road."""
    solids, scene = build_street(start, end, random), SceneBuilder(random)
    scene.instance_count = int(solids[:, Solid._fields.index("label")].max()) >> 16
    for builder in (build_obstacle, build_posed_person):
        for x in scene.sample_positions((start, end), 3, 25):
            scene.add_rotated_object(builder, x, random.uniform(-1.6, 4.5))
    for x in scene.sample_positions((start, end), 30, 120):
        for cone_x in x + random.uniform(1, 4) * np.arange(random.integers(2, 8)):
            scene.add_rotated_object(build_cone, cone_x, LANE / 2)
    for x in scene.sample_positions((start, end), 15, 80):
        scene.add_rotated_object(build_stairs, x, random.choice([-1, 1]) * random.uniform(5, 9))
    return np.vstack([solids, *scene.solids])


def build_motorway(start: float, end: float, random: Random) -> np.ndarray:
    """Lanes between guard rails, with lorries and buses at close range, as rows of `Solid`."""
    road, x_range = SceneBuilder(random), (start, end)
    y_range = -_SCENE_HALF_WIDTH, _SCENE_HALF_WIDTH
    road.add_slab("road", x_range, y_range, 0, random.uniform(0.1, 0.3))
    vehicles = [scene_objects.build_truck, scene_objects.build_bus, scene_objects.build_car]
    vehicles += [scene_objects.build_articulated_lorry] * 2
    for side in (-1, 1):
        lane_count = int(random.integers(0, 3))
        for lane in range(1, lane_count + 1):
            speed = float(random.choice([0, random.uniform(5, 14)]))
            heading = int(random.choice([-1, 1]))
            for x in road.sample_positions(x_range, 20, 45):
                y = side * lane * LANE + random.uniform(-0.4, 0.4)
                road.add_object(road.choose_builder(vehicles), x, y, 0, heading * speed, heading)
        edge = (lane_count + 0.5) * LANE + random.uniform(0.5, 3)
        road.add_guard_rail(x_range, side * edge)
        road.add_plots(x_range, side, edge + random.uniform(0.5, 3), 0.02)
    return np.array(road.solids, np.float64)


def build_traffic(start: float, end: float, random: Random) -> np.ndarray:
    """A wide road where each lane is randomly moving or stationary, which one scan cannot show."""
    road, x_range = SceneBuilder(random), (start, end)
    road.add_slab(
        "road", x_range, (-_SCENE_HALF_WIDTH, _SCENE_HALF_WIDTH), 0, random.uniform(0.15, 0.28)
    )
    for side in (-1, 1):
        for lane in (1, 2, 3):
            speed = int(random.choice([-1, 0, 0, 1])) * random.uniform(5, 11)
            heading = speed or int(random.choice([-1, 1]))
            for x in road.sample_positions(x_range, 8, 12 * (5 - lane)):
                road.add_object(scene_objects.build_car, x, side * lane * LANE, 0, speed, heading)
        road.add_slab("sidewalk", x_range, (side * 3.6 * LANE, side * 4.4 * LANE), 0.12, 0.31)
        road.add_plots(x_range, side, 4.4 * LANE, 0.12)
    return np.array(road.solids, np.float64)


class SceneBuilder:
    """Accumulates the solids of a scene, and assigns instance ids to its objects."""

    def __init__(self, random: Random) -> None:
        self.random = random
        self.solids: list[Solid] = []
        self.instance_count = 0

    def sample_positions(
        self, span: tuple[float, float], min_gap: float, max_gap: float
    ) -> Iterator[float]:
        x = span[0] + self.random.uniform(min_gap, max_gap) / 2
        while x < span[1] - min_gap / 2:
            yield x
            x += self.random.uniform(min_gap, max_gap)

    def choose_builder(self, options: Sequence[ObjectBuilder]) -> ObjectBuilder:
        return options[int(self.random.integers(len(options)))]

    def add_slab(
        self,
        name: str,
        x_range: tuple[float, float],
        y_range: tuple[float, float],
        top: float,
        reflectivity: float,
        depth: float = 0.0,
    ) -> None:
        centre = sum(x_range) / 2, sum(y_range) / 2, (top - 1) / 2
        size = x_range[1] - x_range[0], abs(y_range[1] - y_range[0]), top + 1
        self.solids.append(Solid(BOX, *centre, *size, LABEL_IDS[name], reflectivity, depth))

    def add_object(
        self,
        builder: ObjectBuilder,
        x: float,
        y: float,
        z: float,
        speed: float = 0.0,
        heading: float = 0.0,
    ) -> None:
        self.instance_count = self.instance_count % 0xFFFF + 1
        facing = -1 if (heading or speed) < 0 else 1
        self.solids += [
            part._replace(
                x=x + facing * part.x,
                y=y + part.y,
                z=z + part.z,
                speed=speed,
                label=part.label | self.instance_count << 16,
            )
            for part in builder(self.random)
        ]

    def add_rotated_object(self, builder: ObjectBuilder, x: float, y: float) -> None:
        """Add a static object with a random yaw on z = 0."""
        yaw = self.random.uniform(0, 2 * np.pi)
        self.add_object(lambda random: transform_solids(builder(random), yaw), x, y, 0)

    def add_guard_rail(self, x_range: tuple[float, float], y: float) -> None:
        """Add a beam along x, and its posts."""
        top, spacing, reflectivity = self.random.uniform([0.65, 2, 0.15], [0.9, 4, 0.5])
        beam = sum(x_range) / 2, y, top - 0.16, x_range[1] - x_range[0], 0.08, 0.32
        self.solids.append(Solid(BOX, *beam, LABEL_IDS["fence"], reflectivity))
        for x in np.arange(*x_range, spacing):
            self.add_slab("fence", (x, x + 0.12), (y * 1.01, y * 1.03), top - 0.05, reflectivity)

    def add_block(self, x_range: tuple[float, float], side: int, edge: float) -> None:
        """One side of the road between two side roads, from `edge` outwards."""
        random = self.random
        if random.random() < 0.3:
            for x in self.sample_positions(x_range, 15, 60):
                self.add_object(
                    scene_objects.build_bicyclist,
                    x,
                    side * (edge - 0.3),
                    0,
                    -side * random.uniform(3, 6),
                )
        if random.random() < 0.65:
            for x in self.sample_positions(x_range, 5.5, 12):
                self.add_object(scene_objects.build_car, x, side * (edge + 1.1), 0)
            if random.random() < 0.4:
                self.add_slab(
                    "parking", x_range, (side * edge, side * (edge + 2.2)), 0.03, 0.3, 0.01
                )
            edge += 2.2

        kerb, pavement = random.uniform([0.07, 1.6], [0.16, 3.5])
        self.add_slab("sidewalk", x_range, (side * edge, side * (edge + pavement)), kerb, 0.31)
        for x in self.sample_positions(x_range, 9, 28):
            self.add_object(
                self.choose_builder([scene_objects.build_lamp, scene_objects.build_sign]),
                x,
                side * (edge + 0.35),
                kerb,
            )
        for x in self.sample_positions(x_range, 10, 120):
            parked = self.choose_builder(
                [scene_objects.build_bicycle, scene_objects.build_motorcycle]
            )
            self.add_object(parked, x, side * (edge + pavement - 0.4), kerb)
        for x in self.sample_positions(x_range, 4, 35):
            y = side * (edge + random.uniform(0.8, pavement - 0.4))
            self.add_object(
                scene_objects.build_person, x, y, kerb, float(random.choice([-1.3, 0, 1.3]))
            )
        self.add_plots(x_range, side, edge + pavement, kerb)

    def add_plots(
        self, x_range: tuple[float, float], side: int, edge: float, ground_z: float
    ) -> None:
        """Gardens, fences and houses behind the sidewalk."""
        random = self.random
        y_range = side * edge, side * _SCENE_HALF_WIDTH
        if random.random() < 0.1:
            self.add_slab("other-ground", x_range, y_range, ground_z + 0.1, 0.3)
        else:
            self.add_slab(
                "terrain", x_range, y_range, ground_z + 0.04, 0.38, depth=random.uniform(0.08, 0.3)
            )
        garden = random.choice([0, 4, 7, 12, 25])
        if garden:
            boundary, height = random.integers(4), random.uniform(0.9, 2)
            if boundary == 0:
                y_range = side * edge, side * (edge + 0.08)
                self.add_slab(
                    "fence", x_range, y_range, height, 0.3, float(random.choice([0, 0.08]))
                )
            elif boundary == 1:
                self.add_slab(
                    "vegetation", x_range, (side * edge, side * (edge + 1.2)), height, 0.36, 0.15
                )
            for builder in (scene_objects.build_tree, scene_objects.build_bush):
                for x in self.sample_positions(x_range, 3, 8 + 60 / garden):
                    self.add_object(
                        builder, x, side * (edge + random.uniform(1.5, garden - 1)), ground_z
                    )
        x = x_range[0]
        while (remaining := x_range[1] - x) > 7:
            length, setback, height, reflectivity = random.uniform(
                [7, 0, 4, 0.2], [22, 1.5, 16, 0.42]
            )
            length, front = min(length, remaining), edge + garden + setback
            self.add_slab(
                "building",
                (x, x + length),
                (side * front, side * (front + 10)),
                height,
                reflectivity,
            )
            x += length + random.uniform(0, 8 if garden else 1)
