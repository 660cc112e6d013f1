"""Geometric primitives, and their intersection with a sensor's rays."""

import math
from typing import NamedTuple

import numpy as np

from lidarseg_ros.runtime.jit import allocating_kernel, inner_kernel
from lidarseg_ros.simulation.sensors import Sensor

BOX, CYLINDER, ELLIPSOID = range(3)
_RANGE_NOISE = 0.008
_DROPOUT_PROBABILITY = 0.02
Vector = tuple[float, float, float]


class Solid(NamedTuple):
    """A box, a cylinder along its own z axis, or an ellipsoid. Metres, seconds and radians."""

    shape: int
    x: float  # the centre, at time 0
    y: float
    z: float
    length: float  # along x
    width: float
    height: float
    label: int  # as in a .label file
    reflectivity: float
    depth: float = 0.0  # mean penetration depth of a ray: foliage, grass, glass, railings
    speed: float = 0.0  # along x
    pitch: float = 0.0  # about y, applied before yaw
    yaw: float = 0.0


def transform_solids(solids: list[Solid], yaw: float, x: float = 0, y: float = 0) -> list[Solid]:
    """Rotate `solids` by `yaw` about the origin, then translate them by (`x`, `y`)."""
    cos, sin = math.cos(yaw), math.sin(yaw)
    return [
        s._replace(x=x + cos * s.x - sin * s.y, y=y + sin * s.x + cos * s.y, yaw=s.yaw + yaw)
        for s in solids
    ]


def compute_unit_matrices(solids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Matrices (K, 3, 3) that map offsets from each solid's centre to its unit primitive, and the
    half extents (K, 3) of its axis-aligned bounding box. `solids`: K rows of `Solid`."""
    fields = Solid(*solids.T)
    half_sizes = np.array([fields.length, fields.width, fields.height]).T[:, :, None] / 2
    cp, sp = np.cos(fields.pitch), np.sin(fields.pitch)
    cy, sy = np.cos(fields.yaw), np.sin(fields.yaw)
    entries = [cy * cp, sy * cp, -sp, -sy, cy, 0 * cy, cy * sp, sy * sp, cp]
    axes = np.array(entries).T.reshape(-1, 3, 3)
    return np.ascontiguousarray(axes / half_sizes), np.abs(axes * half_sizes).sum(axis=1)


def cast_rays(
    solids: np.ndarray, sensor: Sensor, origin: np.ndarray, heading: float, time: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Points (N, 4) in the frame of a level sensor, and their labels. `solids`: rows of `Solid`."""
    fields = Solid(*solids.T)
    centres = np.column_stack([fields.x + fields.speed * time, fields.y, fields.z]) - origin
    matrices, half_extents = compute_unit_matrices(solids)
    in_range = np.flatnonzero(np.all(np.abs(centres) - half_extents < sensor.max_range, axis=1))
    random = np.random.default_rng(seed)
    azimuth_jitter, elevation_jitter = (
        random.uniform(-1, 1, (2, sensor.columns, len(sensor.elevations)))
        if sensor.scatter
        else (0, 0)
    )
    azimuths = (
        (np.arange(sensor.columns)[:, None] + azimuth_jitter / 2) * 2 * np.pi / sensor.columns
    )
    elevations = np.radians(sensor.elevations + sensor.scatter * elevation_jitter)
    rays = _compute_directions(azimuths + heading, elevations)
    radii = np.hypot(*half_extents[in_range, :2].T)
    ranges, hit_indices = _cast_rays(
        solids[in_range, 0], centres[in_range], matrices[in_range], radii,
        np.asarray(fields.depth)[in_range], rays, heading, seed,
    )  # fmt: skip

    returned = (ranges < sensor.max_range) & (random.random(ranges.shape) > _DROPOUT_PROBABILITY)
    returned &= np.pi - np.abs(azimuths - np.pi) <= np.radians(sensor.horizontal_fov) / 2
    hit = Solid(*solids[in_range[hit_indices[returned]]].T)
    count = int(returned.sum())
    distance = ranges[returned] + random.normal(0, _RANGE_NOISE, count)
    noise = random.normal(0, np.where(np.asarray(hit.depth) > 0, 0.09, 0.04))
    intensity = np.clip(hit.reflectivity + noise, 0, 1) * sensor.full_intensity
    xyz = _compute_directions(azimuths, elevations)[returned] * distance[:, None]
    return np.column_stack([xyz, intensity]).astype(np.float32), np.asarray(hit.label, np.uint32)


def _compute_directions(azimuths: np.ndarray, elevations: np.ndarray) -> np.ndarray:
    planar = np.cos(elevations)
    parts = planar * np.cos(azimuths), planar * np.sin(azimuths), np.sin(elevations)
    return np.stack(np.broadcast_arrays(*parts), axis=-1)


@inner_kernel
def _intersect_slab(origin: float, direction: float) -> tuple[float, float]:
    first, second = (-1 - origin) / direction, (1 - origin) / direction
    return min(first, second), max(first, second)


@inner_kernel
def _solve_quadratic(a: float, half_b: float, c: float) -> tuple[float, float]:
    discriminant = half_b * half_b - a * c
    if discriminant < 0:
        return math.inf, -math.inf
    root = math.sqrt(discriminant)
    return (-half_b - root) / a, (-half_b + root) / a


@inner_kernel
def multiply_vector(matrices: np.ndarray, index: int, x: float, y: float, z: float) -> Vector:
    """The product of `matrices[index]` and (x, y, z)."""
    return (
        matrices[index, 0, 0] * x + matrices[index, 0, 1] * y + matrices[index, 0, 2] * z,
        matrices[index, 1, 0] * x + matrices[index, 1, 1] * y + matrices[index, 1, 2] * z,
        matrices[index, 2, 0] * x + matrices[index, 2, 1] * y + matrices[index, 2, 2] * z,
    )


@inner_kernel
def intersect_unit_solid(shape: int, origin: Vector, direction: Vector) -> tuple[float, float]:
    """The ray parameters of entry and exit for the primitive that spans -1 to 1 on each axis.

    The ray misses unless entry < exit.
    """
    ox, oy, oz = origin
    dx, dy, dz = direction
    a, half_b, c = dx * dx + dy * dy, ox * dx + oy * dy, ox * ox + oy * oy - 1
    if shape == BOX:
        along, across = _intersect_slab(ox, dx), _intersect_slab(oy, dy)
        enter, leave = max(along[0], across[0]), min(along[1], across[1])
    elif shape == CYLINDER:
        enter, leave = _solve_quadratic(a, half_b, c)
    else:
        enter, leave = _solve_quadratic(a + dz * dz, half_b + oz * dz, c + oz * oz)
    enter_z, leave_z = _intersect_slab(oz, dz)
    return max(enter, enter_z), min(leave, leave_z)


@allocating_kernel
def _cast_rays(
    shapes: np.ndarray,
    centres: np.ndarray,
    matrices: np.ndarray,
    radii: np.ndarray,
    depths: np.ndarray,
    rays: np.ndarray,
    heading: float,
    seed: int,
) -> tuple[np.ndarray, np.ndarray]:
    np.random.seed(seed)  # noqa: NPY002 (numba's own generator, not numpy's global one)
    columns, beams = rays.shape[:2]
    ranges = np.full((columns, beams), np.inf)
    hit_indices = np.zeros((columns, beams), np.int64)
    for solid in range(len(shapes)):
        cx, cy, cz = centres[solid]
        # Only the columns that the solid's bounding circle covers.
        sine = radii[solid] / math.hypot(cx, cy)
        half_span = int(math.asin(sine) * columns / (2 * math.pi)) + 2 if sine < 1 else columns // 2
        middle = int((math.atan2(cy, cx) - heading) * columns / (2 * math.pi))
        origin = multiply_vector(matrices, solid, -cx, -cy, -cz)
        for unwrapped in range(middle - half_span, middle + half_span + columns % 2):
            column = unwrapped % columns
            for beam in range(beams):
                x, y, z = rays[column, beam, 0], rays[column, beam, 1], rays[column, beam, 2]
                direction = multiply_vector(matrices, solid, x, y, z)
                enter, leave = intersect_unit_solid(shapes[solid], origin, direction)
                leave = min(leave, ranges[column, beam])
                if 0 < enter < leave:
                    enter += np.random.exponential(1.0) * depths[solid]  # noqa: NPY002
                    if enter < leave:
                        ranges[column, beam], hit_indices[column, beam] = enter, solid
    return ranges, hit_indices
