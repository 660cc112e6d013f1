"""Builds the augmentation pipeline of a recipe."""

import logging
from dataclasses import dataclass

import numpy as np

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.simulation.obstacles import build_obstacle
from lidarseg_ros.simulation.people import build_posed_person
from lidarseg_ros.simulation.street import ObjectBuilder
from lidarseg_ros.training.config import AugmentationConfig, TrainingConfig
from lidarseg_ros.training.sources import ScanPool
from lidarseg_ros.training.targets import Scan, Window, get_target_rows
from lidarseg_ros.training.transforms import sensors, weather
from lidarseg_ros.training.transforms.base import Bearings, Compose, Random, RandomApply, Transform
from lidarseg_ros.training.transforms.channels import NormaliseIntensity, has_intensity
from lidarseg_ros.training.transforms.insertion import InsertObjects
from lidarseg_ros.training.transforms.mixing import MixScans
from lidarseg_ros.training.transforms.placement import Placement, SceneSample
from lidarseg_ros.training.transforms.pose import (
    RandomOrigin,
    RandomPose,
    build_yaw_matrix,
    transform_scan,
)
from lidarseg_ros.training.transforms.rays import AddEmptyRays, RemoveEmptyRays
from lidarseg_ros.training.transforms.solids import (
    InsertEgoVehicle,
    ObjectKind,
    SolidModel,
    build_model,
    cast_objects,
    sample_objects,
)
from lidarseg_ros.training.transforms.sprite_bank import HardNegativeMiner, build_sprite_banks
from lidarseg_ros.training.transforms.sprites import SpriteCaster

logger = logging.getLogger(__name__)
_PERSON_WEIGHT = 5.0  # of pasted people, and of hard negatives, relative to every other group
_MAX_MODEL_COUNT = 5000  # of obstacles, and of people
_PAVED = ("road", "parking", "sidewalk")
_GROUND = (*_PAVED, "terrain")
_VEHICLES = ("car", "truck", "other-vehicle", "bus")
_REQUIRED_CLASSES = {
    "obstacles": "other-object",
    "people": "person",
    "ego_vehicle": "car",
    "snow": "outlier",
    "rain": "outlier",
    "spray": "outlier",
}


@dataclass
class Augmentation:
    """The stages of the pipeline, in their order, for single scans and for windows."""

    normalise: NormaliseIntensity
    pose: RandomPose
    rings: Transform
    mixing: Transform
    pattern: Transform
    objects: InsertObjects
    conditions: Transform  # ego vehicle, weather and the remaining sensor properties
    degradation: Transform  # of single scans within a window
    origin: RandomOrigin
    bearings: Bearings

    def __call__(self, scan: Scan, random: Random, visible_row: int | None = None) -> Scan:
        """With `visible_row`, a point of that target row is rotated into the crop."""
        result = Compose([self.normalise, self.pose, self.rings])(scan, random)
        if visible_row is None:
            result = self.mixing(result, random)
        elif len(indices := np.flatnonzero(get_target_rows(result.targets) == visible_row)):
            x, y = result.points[random.choice(indices), :2]
            yaw = 0.7 * random.uniform(*self.bearings) - np.arctan2(y, x)
            result = transform_scan(result, build_yaw_matrix(yaw))
        stages: list[Transform] = [
            self.pattern,
            self.objects,
            self.conditions,
            self.origin,
        ]
        return _match_intensity_presence(Compose(stages)(result, random), scan)

    def augment_window(self, window: Window, random: Random) -> Window:
        """All scans get the same sensor, weather and static solids; no mixing and no sprites.

        Degrading a later scan makes its history the better evidence.
        """
        rotation, shift = self.pose.sample_matrix(random), self.origin.sample_matrix(random)
        pattern_seed, conditions_seed = random.integers(1 << 62, size=2)
        result: Window = []
        for original, original_pose in window:
            pose = rotation @ original_pose @ np.linalg.inv(rotation)
            scan = transform_scan(self.normalise(original), rotation)
            scan = Compose([self.rings, self.pattern])(scan, np.random.default_rng(pattern_seed))
            if not result:
                objects = sample_objects(
                    self.objects.kinds, SceneSample(scan, self.bearings), random
                )
                world_from_first = pose
            current_from_first = np.linalg.inv(pose) @ world_from_first
            moved = [placed._replace(pose=current_from_first @ placed.pose) for placed in objects]
            scan = cast_objects(scan, moved, random)
            scan = self.conditions(scan, np.random.default_rng(conditions_seed))
            scan = self.degradation(scan, random) if result else scan
            scan = _match_intensity_presence(transform_scan(scan, shift), original)
            result.append((scan, pose @ np.linalg.inv(shift)))
        return result


def _match_intensity_presence(scan: Scan, original: Scan) -> Scan:
    """Without this, inserted points would be the only ones with an intensity."""
    if not has_intensity(original):
        scan.points[:, 3] = 0
    return scan


def build_augmentation(
    config: TrainingConfig,
    pool: ScanPool,
    bearings: Bearings,
    miner: HardNegativeMiner | None = None,
) -> Augmentation:
    """Objects are placed between the azimuths `bearings`."""
    options, names = config.augmentation, [entry.name for entry in config.model.classes]
    _validate_classes(config, names)
    rows = {key: names.index(n) if n in names else -1 for key, n in _REQUIRED_CLASSES.items()}
    is_ground, is_paved = (pool.targets.build_row_mask(group) for group in (_GROUND, _PAVED))
    normalise = NormaliseIntensity(config.model.normalisation.intensity_levels)
    groups = [[names.index(name) for name in group] for group in config.paste]
    banks = build_sprite_banks(pool, groups, is_ground, normalise, miner) if groups else []
    is_person = ["person" in group for group in config.paste]
    weights = [_PERSON_WEIGHT if each else 1.0 for each in is_person]
    if miner:
        logger.info("Mined %d hard negatives", len(banks[-1]))
        is_person.append(False)
        weights.append(_PERSON_WEIGHT)
    placement = Placement(options.sprites, is_ground, bearings)
    sprites = SpriteCaster(banks, weights, is_person, placement)
    kinds = []
    if options.obstacles:  # low obstacles would be hidden in grass, so most stand on paved ground
        models = _build_models(build_obstacle, config)
        on_paved = Placement(0.8 * options.obstacles, is_paved, bearings)
        on_any_ground = Placement(0.2 * options.obstacles, is_ground, bearings)
        kinds.append(ObjectKind(models, rows["obstacles"], on_paved, 35, 0))
        kinds.append(ObjectKind(models, rows["obstacles"], on_any_ground, 25, 0.5))
    if options.people:
        models = _build_models(build_posed_person, config)
        placement = Placement(options.people, is_ground, bearings)
        kinds.append(ObjectKind(models, rows["people"], placement, 35, 0.25))
    is_vehicle = pool.targets.build_row_mask(_VEHICLES)
    spray = weather.AddSpray(rows["spray"], is_vehicle, is_paved, bearings)
    conditions: list[Transform] = [
        RandomApply((options.ego_vehicle, InsertEgoVehicle(rows["ego_vehicle"]))),
        RandomApply((options.wet_ground, weather.WetGround(is_paved))),
        RandomApply((options.spray, spray)),
        RandomApply(
            (options.snow, weather.AddPrecipitation(rows["snow"], (0.003, 0.14), (2.0, 9.0))),
            (options.rain, weather.AddPrecipitation(rows["rain"], (0.0005, 0.015), (1.5, 6.0))),
        ),
        RemoveEmptyRays(),
        RandomApply((options.stacked, sensors.StackSensors())),
        RandomApply((options.columns, sensors.DropColumns())),
        RandomApply((options.field_of_view, sensors.LimitFieldOfView(bearings))),
        RandomApply((options.range_noise, sensors.AddRangeNoise())),
        RandomApply((options.dual_returns, sensors.AddDualReturns())),
    ]
    faults: list[Transform] = [sensors.ResampleBeams(), sensors.OccludeSectors()]
    if rows["snow"] >= 0:
        snow = weather.AddPrecipitation(rows["snow"], (0.03, 0.14), (2.0, 9.0))
        faults.append(Compose([snow, RemoveEmptyRays()]))
    pattern: list[Transform] = [
        RandomApply(
            (options.beams, sensors.ResampleBeams()),
            (options.ringless, sensors.ResampleRingless(bearings)),
        )
    ]
    if groups or any(getattr(options, key) for key in _REQUIRED_CLASSES):
        pattern.append(AddEmptyRays())
    return Augmentation(
        normalise=normalise,
        pose=RandomPose(),
        rings=RandomApply((options.rings, sensors.SelectRings())),
        mixing=RandomApply((options.mixing, MixScans(pool, normalise))),
        pattern=Compose(pattern),
        objects=InsertObjects(sprites, kinds, bearings),
        conditions=Compose(conditions),
        degradation=RandomApply(*((options.degraded / len(faults), each) for each in faults)),
        origin=RandomOrigin(options.mounting_height, options.origin_error),
        bearings=bearings,
    )


def _build_models(builder: ObjectBuilder, config: TrainingConfig) -> list[SolidModel]:
    random = np.random.default_rng(config.seed)
    count = min(config.steps * config.batch_size, _MAX_MODEL_COUNT)
    return [build_model(builder(random)) for _ in range(count)]


def build_geometric_augmentation(options: AugmentationConfig) -> Transform:
    """Pose, beams and origin only, which do not interpret the targets."""
    origin = RandomOrigin(options.mounting_height, options.origin_error)
    return Compose([RandomPose(), RandomApply((options.beams, sensors.ResampleBeams())), origin])


def _validate_classes(config: TrainingConfig, names: list[str]) -> None:
    options = config.augmentation
    for key, name in _REQUIRED_CLASSES.items():
        if getattr(options, key) and name not in names:
            raise LidarsegError(
                f"augmentation.{key} needs the class {name!r}: set it to 0, or use "
                "model.classes: semantickitti-objects"
            )
    for name in sorted({name for group in config.paste for name in group} - set(names)):
        raise LidarsegError(f"paste: {name!r} is not one of the model's classes")
    if (config.paste or options.obstacles or options.people) and not set(_GROUND) & set(names):
        raise LidarsegError(f"inserted objects need one of the classes {', '.join(_GROUND)}")
