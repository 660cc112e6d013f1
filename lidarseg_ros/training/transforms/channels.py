"""Intensity normalisation of scans, and augmentation of the network's input channels."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lidarseg_ros.preprocessing.normalisation import InputNormalisation
from lidarseg_ros.training.targets import Scan
from lidarseg_ros.training.transforms.base import Random


def has_intensity(scan: Scan) -> bool:
    sample = scan.points[::61, 3]
    return bool((sample != sample[:1]).any())


@dataclass
class NormaliseIntensity:
    """Maps intensity quantiles to the model's `levels`. A constant intensity becomes 0."""

    levels: Mapping[float, float]

    def __call__(self, scan: Scan, random: Random | None = None) -> Scan:
        points = scan.points.copy()
        if has_intensity(scan):
            quantiles, levels = np.array(sorted(self.levels.items()), np.float32).T.copy()
            values = points[:, 3].copy()
            ordered = np.sort(values[::13])
            knots = ordered[(quantiles * (len(ordered) - 1)).astype(int)]
            normalisation = InputNormalisation(np.zeros(3), 0.0, knots, levels)
            points[:, 3] = normalisation.map_intensities(values, np.ones_like(values))
        else:
            points[:, 3] = 0
        return Scan(points, scan.targets)


def rotate_channels(channels: np.ndarray, rotations: np.ndarray) -> None:
    """Multiply x and y (indices 1 and 2 of axis 1) by the complex `rotations`, in place."""
    rotated = (channels[:, 1] + 1j * channels[:, 2]) * rotations
    channels[:, 1], channels[:, 2] = rotated.real, rotated.imag


def perturb_channels(inputs: list[np.ndarray], no_intensity: float, random: Random) -> None:
    """Add a ground height error and intensity noise to channel-first `inputs`, in place.

    With probability `no_intensity`, the intensity is set to 0.
    """
    offset, is_dropped = np.float32(random.normal(0, 0.06)), random.random() < no_intensity
    gamma, noise = random.uniform(0.85, 1.18), random.uniform(0, 0.12)
    for distance, _, _, z, intensity, *_ in inputs:
        z += (distance > 0) * offset
        if is_dropped:
            intensity[:] = 0
        else:
            intensity **= gamma
            intensity *= 1 + noise * 12**0.5 * (random.random(intensity.shape, np.float32) - 0.5)
