"""Procedural objects ray-cast into a scan: obstacles, people and the ego vehicle."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lidarseg_ros.geometry.ground_plane import MIN_SENSOR_HEIGHT, GroundPlane, estimate_ground_plane
from lidarseg_ros.runtime.jit import allocating_kernel
from lidarseg_ros.simulation.raycast import (
    BOX,
    ELLIPSOID,
    Solid,
    compute_unit_matrices,
    intersect_unit_solid,
    multiply_vector,
)
from lidarseg_ros.training.targets import Scan
from lidarseg_ros.training.transforms.base import Random, copy_scan, create_noise_generator
from lidarseg_ros.training.transforms.placement import GroundSampler, Placement, SceneSample
from lidarseg_ros.training.transforms.pose import build_tilt_matrix, build_yaw_matrix
from lidarseg_ros.training.transforms.rays import EMPTY_RAY, EMPTY_RAY_RANGE, RayIndex

GROUND_CLEARANCE = 0.03  # metres: a lower hit is indistinguishable from the ground, and is ignored


class SolidModel(NamedTuple):
    """K solids prepared for ray casting, in an object frame whose z = 0 is the ground. Metres."""

    matrices: np.ndarray  # (K, 3, 3), from `compute_unit_matrices`
    centres: np.ndarray  # (K, 3)
    materials: np.ndarray  # (3, K) shape, reflectivity and penetration depth
    extent: np.ndarray  # (3,) half length, half width and height


def build_model(solids: list[Solid]) -> SolidModel:
    rows = np.array(solids, np.float64)
    fields, (matrices, half_extents) = Solid(*rows.T), compute_unit_matrices(rows)
    centres = np.array([fields.x, fields.y, fields.z]).T.copy()
    materials = np.array([fields.shape, fields.reflectivity, fields.depth])
    return SolidModel(matrices, centres, materials, (np.abs(centres) + half_extents).max(axis=0))


class PlacedObject(NamedTuple):
    """A model with its scan-from-object pose (4, 4), its target and its surface properties."""

    model: SolidModel
    pose: np.ndarray
    target: int
    roughness: float = 0.01  # standard deviation of the range, in metres
    intensity_noise: float = 0.04
    dropout: float = 0.02  # share of the rays that the surface absorbs or deflects


def build_object_pose(position: np.ndarray, up: np.ndarray, yaw: float) -> np.ndarray:
    pose = build_tilt_matrix(up) @ build_yaw_matrix(yaw)
    pose[:3, 3] = position
    return pose


def cast_objects(scan: Scan, objects: Sequence[PlacedObject], random: Random) -> Scan:
    """Shorten each ray that hits an object in front of its return."""
    if not objects:
        return scan
    scan = copy_scan(scan)
    cast_objects_in_place(scan, RayIndex(scan), objects, random)
    return scan


def cast_objects_in_place(
    scan: Scan, ray_index: RayIndex, objects: Sequence[PlacedObject], random: Random
) -> None:
    for placed in objects:
        matrices, centres, materials, extent = placed.model
        rotation, position = placed.pose[:3, :3], placed.pose[:3, 3]
        indices = ray_index.select_rays(position + rotation[:, 2] * extent[2] / 2, extent)
        surface = placed.roughness, placed.intensity_noise, placed.dropout
        _cast_solids(
            *scan, indices, rotation.T.copy()[None], -position @ rotation, matrices, centres,
            materials, placed.target, surface, int(random.integers(1 << 31)),
        )  # fmt: skip


class ObjectKind(NamedTuple):
    """Objects from `models`, placed up to `max_distance` metres away and labelled `target`."""

    models: Sequence[SolidModel]
    target: int
    placement: Placement
    max_distance: float
    near_structure_probability: float


def sample_objects(
    kinds: Sequence[ObjectKind], scene: SceneSample, random: Random
) -> list[PlacedObject]:
    objects = []
    for kind in kinds:
        if count := kind.placement.sample_count(random):
            sampler = GroundSampler(scene, kind.placement.is_ground)
            objects += [_sample_object(kind, sampler, random) for _ in range(count)]
    return [placed for placed in objects if placed is not None]


def _sample_object(kind: ObjectKind, sampler: GroundSampler, random: Random) -> PlacedObject | None:
    if random.random() < kind.near_structure_probability:
        position = sampler.sample_near_structure(random, 2.5)
    else:
        position = sampler.sample_position(random, 2.5, kind.max_distance)
    if position is None:
        return None
    pose = build_object_pose(position, sampler.plane.up, random.uniform(0, math.tau))
    surface = random.uniform(0.004, 0.025), random.uniform(0.01, 0.08), random.uniform(0, 0.06)
    model = kind.models[int(random.integers(len(kind.models)))]
    return PlacedObject(model, pose, kind.target, *surface)


@dataclass
class InsertEgoVehicle:
    """Inserts the roof, bonnet and boot of the vehicle below the sensor, as `target`."""

    target: int

    def __call__(self, scan: Scan, random: Random) -> Scan:
        gap, roof_length, width, roof_x, bonnet_length, reflectivity, yaw = random.uniform(
            [0.15, 1.3, 1.2, -0.9, 0.9, 0.0, 0], [0.55, 3.0, 1.9, 0.4, 1.6, 0.3, math.tau]
        ).tolist()
        shape, dropout = BOX if random.random() < 0.5 else ELLIPSOID, random.uniform(0, 0.5)
        noise = create_noise_generator(scan, random)
        ground = estimate_ground_plane(scan.points[::13].copy(), MIN_SENSOR_HEIGHT) or GroundPlane()
        roof_z = ground.height - gap
        if roof_z < 1:
            return scan
        body_length, body_z = roof_length + 1.6 * bonnet_length, 0.72 * roof_z
        scale, body_x = 1.0 if shape == BOX else 1.35, roof_x + 0.2 * bonnet_length
        roof = roof_x, 0, roof_z - 0.2, scale * roof_length, scale * width, 0.4
        body = body_x, 0, body_z - 0.25, scale * body_length, scale * (width + 0.2), 0.5
        solids = [Solid(shape, *box, 0, reflectivity) for box in (roof, body)]
        pose = build_object_pose(-ground.height * ground.up, ground.up, yaw)
        vehicle = PlacedObject(build_model(solids), pose, self.target, dropout=dropout)
        return cast_objects(scan, [vehicle], noise)


@allocating_kernel
def _cast_solids(
    points: np.ndarray,
    targets: np.ndarray,
    indices: np.ndarray,
    object_from_scan: np.ndarray,
    origin: np.ndarray,
    matrices: np.ndarray,
    centres: np.ndarray,
    materials: np.ndarray,
    target: int,
    surface: tuple[float, float, float],
    seed: int,
) -> None:
    """`origin`: of the rays, in the object frame."""
    np.random.seed(seed)  # noqa: NPY002 (numba's own generator, not numpy's global one)
    roughness, intensity_noise, dropout = surface
    offsets = origin - centres
    for i in indices:
        x, y, z = multiply_vector(object_from_scan, 0, points[i, 0], points[i, 1], points[i, 2])
        distance, ratio, hit = math.sqrt(x * x + y * y + z * z), 1.0, -1
        for k in range(len(centres)):
            start = multiply_vector(matrices, k, offsets[k, 0], offsets[k, 1], offsets[k, 2])
            direction = multiply_vector(matrices, k, x, y, z)
            enter, leave = intersect_unit_solid(materials[0, k], start, direction)
            if 0 < enter < leave and materials[2, k] > 0:
                enter += np.random.exponential(materials[2, k]) / distance  # noqa: NPY002
            if 0 < enter < min(leave, ratio):
                ratio, hit = enter, k
        if hit < 0 or origin[2] + ratio * z < GROUND_CLEARANCE:
            continue
        if np.random.random() < dropout:  # noqa: NPY002
            ratio, targets[i] = EMPTY_RAY_RANGE / distance, EMPTY_RAY
        else:
            ratio, targets[i] = ratio + roughness * np.random.randn() / distance, target  # noqa: NPY002
        for axis in range(3):
            points[i, axis] *= ratio
        points[i, 3] = max(materials[1, hit] + intensity_noise * np.random.randn(), 0)  # noqa: NPY002
