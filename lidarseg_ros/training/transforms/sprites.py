"""Recorded objects ray-cast into a scan, so that they take on its sensor's scan pattern."""

import math

import numpy as np

from lidarseg_ros.runtime.jit import allocating_kernel
from lidarseg_ros.training.targets import Scan
from lidarseg_ros.training.transforms.base import Random
from lidarseg_ros.training.transforms.placement import GroundSampler, Placement, SceneSample
from lidarseg_ros.training.transforms.rays import RayIndex, estimate_beam_spacing
from lidarseg_ros.training.transforms.sprite_bank import CELL_SIZE, Sprite

_CHILD_PROBABILITY, _GROUP_PROBABILITY, _NEAR_STRUCTURE_PROBABILITY = 0.12, 0.25, 0.35
_MAX_DISTANCE = 45.0


class SpriteCaster:
    """Casts sprites from `banks`, in proportion to `weights`. People also come in groups."""

    def __init__(
        self,
        banks: list[list[Sprite]],
        weights: list[float],
        is_person: list[bool],
        placement: Placement,
    ) -> None:
        self.banks, self._is_person, self._placement = banks, is_person, placement
        self._weights = np.array(weights) * [bool(bank) for bank in banks]

    def cast_in_place(
        self, scan: Scan, ray_index: RayIndex, scene: SceneSample, random: Random
    ) -> None:
        count = self._placement.sample_count(random)
        if not count or not self._weights.any():
            return
        sampler, spacing = (
            GroundSampler(scene, self._placement.is_ground),
            estimate_beam_spacing(scan),
        )
        for group in random.choice(len(self.banks), count, p=self._weights / self._weights.sum()):
            bank, is_person = self.banks[group], self._is_person[group]
            sprite = _sample_sprite(bank, random)
            position = _sample_position(sprite, spacing, sampler, random)
            if position is None:
                continue
            _cast_sprite(scan, ray_index, sprite, position, is_person, random)
            has_companions = is_person and random.random() < _GROUP_PROBABILITY
            for _ in range(random.integers(1, 4) if has_companions else 0):
                nearby = sampler.project_to_ground(position[:2] + random.normal(0, 0.8, 2))
                if nearby is not None:
                    _cast_sprite(
                        scan, ray_index, _sample_sprite(bank, random), nearby, True, random
                    )


def _sample_sprite(bank: list[Sprite], random: Random) -> Sprite:
    """The more finely resolved of two random sprites."""
    sprites = [bank[int(random.random() * len(bank))] for _ in range(2)]
    return min(sprites, key=lambda sprite: sprite.resolution)


def _sample_position(
    sprite: Sprite, beam_spacing: float, sampler: GroundSampler, random: Random
) -> np.ndarray | None:
    minimum = max(2.5, 0.5 * sprite.resolution / beam_spacing)  # any nearer, it would be blocky
    if sprite.extent[0] > 1.2:  # the perspective of a deep object holds only near its distance
        minimum = max(minimum, 0.7 * sprite.distance)
        return sampler.sample_position(random, minimum, 1.6 * sprite.distance)
    if random.random() < _NEAR_STRUCTURE_PROBABILITY:
        return sampler.sample_near_structure(random, minimum)
    return sampler.sample_position(random, minimum, _MAX_DISTANCE)


def _cast_sprite(
    scan: Scan,
    ray_index: RayIndex,
    sprite: Sprite,
    position: np.ndarray,
    is_person: bool,
    random: Random,
) -> None:
    is_child = is_person and random.random() < _CHILD_PROBABILITY
    scale = random.uniform(0.55, 0.8) if is_child else random.uniform(0.9, 1.1)
    lateral_scale = scale * random.uniform(0.9, 1.15) * (1 if random.random() < 0.5 else -1)
    intensities = sprite.intensities * np.float32(random.uniform(0.6, 1.4))
    if not intensities.any():  # recorded without intensity
        intensities += np.abs(random.normal(random.uniform(0.05, 0.4), 0.06, len(intensities)))
    extent = np.array([scale, abs(lateral_scale), scale]) * sprite.extent
    indices = ray_index.select_rays(position + np.array([0, 0, extent[2] / 2]), extent)
    _sample_grid(
        *scan, indices, position, (lateral_scale, scale), sprite.grid, sprite.corner,
        sprite.depths, intensities, sprite.targets, random.normal(0, 0.008, len(indices)),
    )  # fmt: skip


@allocating_kernel
def _sample_grid(
    points: np.ndarray,
    targets: np.ndarray,
    indices: np.ndarray,
    position: np.ndarray,
    scales: tuple[float, float],
    grid: np.ndarray,
    corner: np.ndarray,
    depths: np.ndarray,
    intensities: np.ndarray,
    sprite_targets: np.ndarray,
    range_noise: np.ndarray,
) -> None:
    distance = math.hypot(position[0], position[1])
    cos, sin = position[0] / distance, position[1] / distance
    for k, i in enumerate(indices):
        x, y = points[i, 0] * cos + points[i, 1] * sin, points[i, 1] * cos - points[i, 0] * sin
        column = (y * distance / x / scales[0] - corner[0]) / CELL_SIZE
        height = (points[i, 2] * distance / x - position[2]) / scales[1]
        row = (height - corner[1]) / CELL_SIZE
        if x > 1 and 0 <= column < grid.shape[0] and 0 <= row < grid.shape[1]:
            source = grid[int(column), int(row)]
            depth = distance + scales[1] * depths[source] + range_noise[k]
            if source >= 0 and 0.5 < depth < x:
                for axis in range(3):
                    points[i, axis] *= depth / x
                points[i, 3], targets[i] = intensities[source], sprite_targets[source]
