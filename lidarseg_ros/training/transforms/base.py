"""The transform interface, its combinators, and helpers that transforms share.

A transform never modifies its input. Those that model a sensor or the weather draw their
parameters from `random` before anything that depends on the scan, so equal seeds give equal
conditions for all scans of a window.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lidarseg_ros.training.targets import Scan

Random = np.random.Generator
Transform = Callable[[Scan, Random], Scan]
Bearings = tuple[float, float]  # minimum and maximum azimuth of the crop, in radians


@dataclass
class Compose:
    """Applies `transforms` in order."""

    transforms: Sequence[Transform]

    def __call__(self, scan: Scan, random: Random) -> Scan:
        for transform in self.transforms:
            scan = transform(scan, random)
        return scan


class RandomApply:
    """Applies at most one of the (probability, transform) options, with its own generator."""

    def __init__(self, *options: tuple[float, Transform]) -> None:
        self._options = options

    def __call__(self, scan: Scan, random: Random) -> Scan:
        value, seed = random.random(), random.integers(1 << 62)
        for probability, transform in self._options:
            value -= probability
            if value < 0 and len(scan.points):
                return transform(scan, np.random.default_rng(seed))
        return scan


def create_noise_generator(scan: Scan, random: Random) -> Random:
    """A generator for per-point noise, which differs between the scans of a window."""
    checksum = zlib.crc32(scan.points[::997].tobytes())
    return np.random.default_rng([int(random.integers(1 << 62)), checksum])


def select_points(scan: Scan, mask: np.ndarray) -> Scan:
    return Scan(scan.points.compress(mask, axis=0), scan.targets.compress(mask))


def concatenate_scans(*scans: Scan) -> Scan:
    return Scan(*map(np.concatenate, zip(*scans, strict=True)))


def copy_scan(scan: Scan) -> Scan:
    return Scan(scan.points.copy(), scan.targets.copy())


def sample_log_uniform(random: Random, minimum: float, maximum: float) -> float:
    return minimum * (maximum / minimum) ** random.random()
