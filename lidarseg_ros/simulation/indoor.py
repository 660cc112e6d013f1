"""Procedural rooms and corridors along x, in metres, joined by doorways at y = 0."""

import numpy as np

from lidarseg_ros.simulation.obstacles import build_furniture, build_obstacle, build_stairs
from lidarseg_ros.simulation.people import build_posed_person
from lidarseg_ros.simulation.raycast import BOX, Solid
from lidarseg_ros.simulation.scene_objects import LABEL_IDS, Random
from lidarseg_ros.simulation.street import SceneBuilder

_HALF_WIDTH = 15.0
_DOOR_HALF_WIDTH, _DOOR_HEIGHT = 0.6, 2.05


def build_interior(start: float, end: float, random: Random) -> np.ndarray:
    """Rows of `Solid`. The floor is `sidewalk`; walls, columns and ceilings are `building`."""
    scene, x = SceneBuilder(random), start
    floor_reflectivity = random.uniform(0.05, 0.45)
    scene.add_slab("sidewalk", (start, end), (-_HALF_WIDTH, _HALF_WIDTH), 0, floor_reflectivity)
    while x < end:
        is_corridor = random.random() < 0.35
        length = random.uniform(10, 35) if is_corridor else 3 + 17 * random.random() ** 2
        length += 2 * (abs(x + length) < 1)  # no wall at the sensor's initial position
        half_widths = random.uniform(0.8, 1.7, 2) if is_corridor else random.uniform(1.8, 9, 2)
        _add_room(scene, (x, x + length), half_widths)
        x += length
    return np.array(scene.solids, np.float64)


def _add_room(scene: SceneBuilder, x_range: tuple[float, float], half_widths: np.ndarray) -> None:
    random, (start, end) = scene.random, x_range
    height = random.uniform(2.3, 3.0 + 0.4 * half_widths.min())
    reflectivity, label = random.uniform(0.15, 0.6), LABEL_IDS["building"]
    ceiling = (start + end) / 2, 0, height + 3, end - start, 2 * _HALF_WIDTH, 6
    lintel = end, 0, _DOOR_HEIGHT + 3, 0.2, 2 * _DOOR_HALF_WIDTH, 6
    scene.solids += [
        Solid(BOX, *ceiling, label, reflectivity),
        Solid(BOX, *lintel, label, reflectivity),
    ]
    furniture_gap = random.choice([1, 4, 12])  # from a cluttered room to a sparse one
    gaps = {build_furniture: furniture_gap, build_obstacle: 50, build_posed_person: 30}
    for side, half_width in zip((-1, 1), half_widths.tolist(), strict=True):
        outer_y = side * _HALF_WIDTH
        end_wall = (end - 0.1, end + 0.1), (side * _DOOR_HALF_WIDTH, outer_y)
        scene.add_slab("building", *end_wall, 8, reflectivity)
        x = start
        while x < end:  # wall sections, some recessed as doors and alcoves
            next_x = min(x + random.uniform(0.9, 5), end)
            y = side * (half_width + random.choice([0, 0, 0, 0.15, 2]) * random.random())
            scene.add_slab("building", (x, next_x), (y, outer_y), 8, reflectivity)
            x = next_x
        if half_width > 5:
            y = side * half_width / 2
            if random.random() < 0.4:
                scene.add_rotated_object(build_stairs, random.uniform(start, end), 1.5 * y)
            for x in scene.sample_positions(x_range, 4, 9):
                scene.add_slab("building", (x, x + 0.45), (y, y + 0.45), 8, reflectivity)
        for builder, gap in gaps.items():
            for x in scene.sample_positions(x_range, 0.8, 1 + gap / half_width):
                y = half_width - 0.3 if random.random() < 0.35 else random.uniform(0.8, half_width)
                if np.hypot(x, y) > 1.3:
                    scene.add_rotated_object(builder, x, side * y)
