"""Precipitation, spray and wet roads. Intensities are on the model's normalised scale."""

import math
from dataclasses import dataclass

import numpy as np

from lidarseg_ros.geometry.spherical import to_spherical
from lidarseg_ros.simulation.raycast import ELLIPSOID, Solid
from lidarseg_ros.training.targets import Scan, get_target_rows
from lidarseg_ros.training.transforms.base import (
    Bearings,
    Random,
    concatenate_scans,
    copy_scan,
    create_noise_generator,
    sample_log_uniform,
)
from lidarseg_ros.training.transforms.placement import GroundSampler, SceneSample
from lidarseg_ros.training.transforms.pose import build_yaw_matrix
from lidarseg_ros.training.transforms.rays import EMPTY_RAY, EMPTY_RAY_RANGE
from lidarseg_ros.training.transforms.solids import PlacedObject, build_model, cast_objects


def _drop_returns(scan: Scan, ranges: np.ndarray, mask: np.ndarray) -> None:
    """Turn the points in `mask` into empty rays, in place."""
    indices = np.flatnonzero(mask & (ranges > 0))
    scan.points[indices] *= (EMPTY_RAY_RANGE / ranges[indices])[:, None]
    scan.targets[indices] = EMPTY_RAY


@dataclass
class AddPrecipitation:
    """Ends rays on dark particles near the sensor, as `target`, and drops distant returns.

    `hit_shares` and `median_ranges` (metres) are the bounds of a scan's random conditions.
    """

    target: int
    hit_shares: tuple[float, float]
    median_ranges: tuple[float, float]

    def __call__(self, scan: Scan, random: Random) -> Scan:
        share = sample_log_uniform(random, *self.hit_shares)
        median_range, deviation = random.uniform(*self.median_ranges), random.uniform(0.35, 0.7)
        mean_intensity = sample_log_uniform(random, 0.003, 0.12)
        visibility = random.uniform(50, 200) / (1 + 8 * share)
        run_probability, empty_ray_gain = random.uniform(0.55, 0.95), random.uniform(0, 2)
        min_range, has_dual_returns = random.uniform(0.5, 1.5), random.random() < 0.3
        noise, scan = create_noise_generator(scan, random), copy_scan(scan)
        ranges, point_count = to_spherical(scan.points).range, len(scan.points)

        # A particle wins more often where no stronger return competes with it.
        empty = np.flatnonzero(scan.targets == EMPTY_RAY)
        starts = np.r_[
            noise.integers(point_count, size=int(share * run_probability * point_count)),
            empty[noise.random(len(empty)) < share * empty_ray_gain],
        ]
        lengths = noise.geometric(run_probability, len(starts))  # consecutive rays per particle
        steps = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        rays = (np.repeat(starts, lengths) + steps) % point_count
        distances = np.repeat(median_range * noise.lognormal(0, deviation, len(starts)), lengths)
        distances += noise.normal(0, 0.04, len(rays))
        is_hit = (distances > min_range) & (distances < np.minimum(0.9 * ranges[rays] - 0.2, 25))
        rays, distances = rays[is_hit], distances[is_hit]
        particles = scan.points[rays] * (distances / ranges[rays]).astype(np.float32)[:, None]
        particles[:, 3] = noise.exponential(mean_intensity, len(rays))

        transmittance = np.exp(-np.square(ranges / np.float32(visibility)))
        is_lost = (noise.random(point_count, np.float32) > transmittance) & (ranges < 250)
        _drop_returns(scan, ranges, is_lost)
        if has_dual_returns:
            return concatenate_scans(scan, Scan(particles, np.full(len(rays), self.target, "i4")))
        scan.points[rays], scan.targets[rays] = particles, self.target
        return scan


@dataclass
class AddSpray:
    """Adds translucent clouds, as `target`, next to vehicles or else above the road."""

    target: int
    is_vehicle: np.ndarray  # mask over target rows
    is_ground: np.ndarray
    bearings: Bearings

    def __call__(self, scan: Scan, random: Random) -> Scan:
        free_path, intensity = sample_log_uniform(random, 2, 25), random.uniform(0, 0.06)
        noise, sampler = (
            create_noise_generator(scan, random),
            GroundSampler(SceneSample(scan, self.bearings), self.is_ground),
        )
        vehicles = scan.points[::37][self.is_vehicle[get_target_rows(scan.targets[::37])], :2]
        vehicles, clouds = vehicles[np.abs(np.hypot(*vehicles.T) - 16) < 10], []
        for _ in range(noise.integers(1, 4)):
            if len(vehicles) and noise.random() < 0.8:
                xy = vehicles[noise.integers(len(vehicles))]
                position = sampler.project_to_ground(xy * (1 - 2.5 / math.hypot(*xy)))
            else:
                position = sampler.sample_position(noise, 3, 20)
            if position is not None:
                pose = build_yaw_matrix(math.atan2(position[1], position[0]) + noise.normal(0, 0.4))
                pose[:3, 3] = position
                bounds = [-2, -0.7, 0.5, 1, 0.7, 0.6], [1.5, 0.7, 1.1, 3.5, 2, 1.6]
                solids = [
                    Solid(ELLIPSOID, x, y, z, length, width, height, 0, intensity, free_path)
                    for x, y, z, length, width, height in noise.uniform(*bounds, (4, 6)).tolist()
                ]
                clouds.append(PlacedObject(build_model(solids), pose, self.target, 0.03, 0.02, 0.0))
        return cast_objects(scan, clouds, noise)


@dataclass
class WetGround:
    """Darkens the ground, and drops its returns increasingly with range (specular reflection)."""

    is_ground: np.ndarray  # mask over target rows

    def __call__(self, scan: Scan, random: Random) -> Scan:
        half_loss_range, gain = sample_log_uniform(random, 7, 40), random.uniform(0.2, 0.9)
        noise, scan = create_noise_generator(scan, random), copy_scan(scan)
        ranges = to_spherical(scan.points).range
        on_ground = self.is_ground[get_target_rows(scan.targets)]
        scan.points[:, 3] *= np.where(on_ground, np.float32(gain), np.float32(1))
        retained = 1 / (1 + np.square(np.square(ranges / half_loss_range)))
        _drop_returns(scan, ranges, on_ground & (noise.random(len(ranges), np.float32) > retained))
        return scan
