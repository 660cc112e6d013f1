"""Transforms that imitate other sensors. Angles are in radians unless stated."""

from dataclasses import dataclass

import numpy as np

from lidarseg_ros.geometry.spherical import to_spherical
from lidarseg_ros.simulation.sensors import SENSORS
from lidarseg_ros.training.targets import Scan
from lidarseg_ros.training.transforms.base import (
    Bearings,
    Random,
    concatenate_scans,
    create_noise_generator,
    select_points,
)
from lidarseg_ros.training.transforms.rays import is_dense, resample_scan

_MIN_POINT_COUNT = 2000  # a result with fewer points is discarded


def _select_usable(result: Scan, original: Scan) -> Scan:
    return result if len(result.points) >= _MIN_POINT_COUNT else original


def _wrap_angles(angles: np.ndarray) -> np.ndarray:
    return angles - 2 * np.pi * np.rint(angles / (2 * np.pi))


def _resample_beams(scan: Scan, degrees: np.ndarray, column_count: int) -> Scan:
    azimuths = (np.arange(column_count, dtype=np.float32) + 0.5) * (2 * np.pi / column_count)
    elevations = np.tile(np.radians(degrees, dtype=np.float32), column_count)
    return resample_scan(scan, np.repeat(azimuths - np.pi, len(degrees)), elevations)


class SelectRings:
    """Keeps every second to fourth beam of a scan whose points are stored beam by beam."""

    def __call__(self, scan: Scan, random: Random) -> Scan:
        stride = random.choice([2, 2, 3, 4])
        is_kept = np.arange(256) % stride == random.integers(stride)
        steps = np.diff(to_spherical(scan.points).azimuth)
        steps *= np.sign(np.median(steps[::61])) if len(steps) else 1
        steps[steps < -0.5] += 2 * np.pi
        steps[steps > 2 * np.pi - 0.5] -= 2 * np.pi
        rings = np.r_[0, (np.cumsum(steps) / (2 * np.pi)).astype(np.int32)]
        if not 48 <= rings[-1] <= 130:
            return scan
        return select_points(scan, is_kept.take(rings, mode="clip"))


class ResampleBeams:
    """Resamples a dense scan with 16 to 40 beams, evenly spaced or denser at the horizon."""

    def __call__(self, scan: Scan, random: Random) -> Scan:
        layout, beam_count = random.random(), random.choice([16, 24, 32, 32, 40])
        if layout < 0.45:
            degrees = SENSORS[str(random.choice(["hdl32", "hdl32", "vlp32", "vlp16"]))].elevations
        elif layout < 0.75:
            degrees = np.linspace(random.uniform(2, 15), random.uniform(-30, -15), beam_count)
        else:
            uniform = np.linspace(0.8, -1, beam_count)
            linear_share = random.uniform(0.2, 0.5)
            degrees = 24 * (linear_share * uniform + (1 - linear_share) * uniform**5) - 1
        degrees = degrees + random.uniform(-0.7, 0.7)
        column_count = int(random.choice([900, 1024, 1085]))
        if not is_dense(scan):
            return scan
        return _select_usable(_resample_beams(scan, degrees, column_count), scan)


class StackSensors:
    """Resamples a dense scan with two 32-beam sensors; the second is offset and may be inverted."""

    def __call__(self, scan: Scan, random: Random) -> Scan:
        degrees = SENSORS["vlp32"].elevations
        second_degrees = degrees * random.choice([-1, 1]) + random.uniform(-1, 1)
        offset = np.array([*random.normal(0, 0.02, 2), -random.uniform(0.08, 0.3), 0], np.float32)
        if not is_dense(scan):
            return scan
        second = _resample_beams(Scan(scan.points - offset, scan.targets), second_degrees, 900)
        second = Scan(second.points + offset, second.targets)
        return _select_usable(concatenate_scans(_resample_beams(scan, degrees, 900), second), scan)


@dataclass
class ResampleRingless:
    """Resamples a scan with a rosette or raster pattern that is 60 to 120 degrees wide."""

    bearings: Bearings

    def __call__(self, scan: Scan, random: Random) -> Scan:
        centre, is_rosette = random.uniform(*self.bearings) / 2, random.random() < 0.4
        half_width, bottom, top = np.radians(random.uniform([30, -19, 4], [60, -9, 14])).tolist()
        time = np.linspace(0, 1, int(random.uniform(20_000, 34_000) * half_width), dtype=np.float32)
        line_count, curvature = random.uniform(70, 150), random.uniform(-0.06, 0.06)
        phase = create_noise_generator(scan, random).uniform(0, 2 * np.pi)
        top = min(top, float(to_spherical(scan.points[::61].copy()).elevation.max()))
        if is_rosette:
            radius, angle = np.sin(2 * np.pi * line_count * time), 97 * time + phase
            u, v = radius * np.cos(angle), radius * np.sin(angle)
        else:
            u = 2 * (time * line_count % 1) - 1
            v = 2 * time - 1 + curvature * u * u
        azimuths = _wrap_angles(centre + half_width * u)
        result = resample_scan(scan, azimuths, bottom + (top - bottom) * (v + 1) / 2)
        return _select_usable(result, scan)


class DropColumns:
    """Keeps the points within 360 to 900 evenly spaced azimuth intervals."""

    def __call__(self, scan: Scan, random: Random) -> Scan:
        column_count = int(random.integers(360, 900))
        source_column_count = 1900 if len(scan.points) > 50_000 else 1024
        columns = to_spherical(scan.points).azimuth * (column_count / (2 * np.pi))
        mask = columns - np.floor(columns) < column_count / source_column_count
        return _select_usable(select_points(scan, mask), scan)


@dataclass
class LimitFieldOfView:
    """Keeps 70 to 270 degrees of azimuth."""

    bearings: Bearings

    def __call__(self, scan: Scan, random: Random) -> Scan:
        centre, half_width = random.uniform(*self.bearings), np.radians(random.uniform(35, 135))
        offsets = _wrap_angles(to_spherical(scan.points).azimuth - centre)
        return _select_usable(select_points(scan, np.abs(offsets) < half_width), scan)


class OccludeSectors:
    """Removes 30 to 60% of the azimuths, in regular sectors that repeat every 4 to 20 degrees."""

    def __call__(self, scan: Scan, random: Random) -> Scan:
        period, share = np.radians(random.uniform(4, 20)), random.uniform(0.3, 0.6)
        phases = to_spherical(scan.points).azimuth / period + random.random()
        return _select_usable(select_points(scan, phases - np.floor(phases) > share), scan)


class AddRangeNoise:
    """Moves points along their rays, with a standard deviation of 0.5 to 3 cm."""

    def __call__(self, scan: Scan, random: Random) -> Scan:
        deviation, noise = random.uniform(0.005, 0.03), create_noise_generator(scan, random)
        ranges, points = to_spherical(scan.points).range, scan.points.copy()
        errors = (noise.random(len(points), np.float32) - 0.5) * (deviation * 12**0.5)
        ratios = 1 + errors / np.maximum(ranges, 0.5)
        for axis in range(3):
            points[:, axis] *= ratios
        return Scan(points, scan.targets)


class AddDualReturns:
    """Adds a weaker second return slightly behind 3 to 25% of the points."""

    def __call__(self, scan: Scan, random: Random) -> Scan:
        share, noise = random.uniform(0.03, 0.25), create_noise_generator(scan, random)
        second = select_points(scan, noise.random(len(scan.points), np.float32) < share)
        second.points[:, :3] *= 1 + noise.exponential(0.002, (len(second.points), 1))
        second.points[:, 3] *= noise.uniform(0.5, 1)
        return concatenate_scans(scan, second)
