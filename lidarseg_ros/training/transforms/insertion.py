"""Insertion of sprites and solids, which share one ground estimate and one ray index."""

from collections.abc import Sequence
from dataclasses import dataclass

from lidarseg_ros.training.targets import Scan
from lidarseg_ros.training.transforms.base import Bearings, Random, copy_scan
from lidarseg_ros.training.transforms.placement import SceneSample
from lidarseg_ros.training.transforms.rays import RayIndex
from lidarseg_ros.training.transforms.solids import (
    ObjectKind,
    cast_objects_in_place,
    sample_objects,
)
from lidarseg_ros.training.transforms.sprites import SpriteCaster


@dataclass
class InsertObjects:
    """Inserts `sprites` and solids of each of `kinds` on the ground within `bearings`."""

    sprites: SpriteCaster
    kinds: Sequence[ObjectKind]
    bearings: Bearings

    def __call__(self, scan: Scan, random: Random) -> Scan:
        if not self.sprites.banks and not self.kinds:
            return scan
        scan, ray_index, scene = copy_scan(scan), RayIndex(scan), SceneSample(scan, self.bearings)
        self.sprites.cast_in_place(scan, ray_index, scene, random)
        cast_objects_in_place(scan, ray_index, sample_objects(self.kinds, scene, random), random)
        return scan
