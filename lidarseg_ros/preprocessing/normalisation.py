"""The network input: a range image that is independent of mounting height and intensity scale."""

from typing import NamedTuple

import numpy as np

from lidarseg_ros.geometry.spherical import f32
from lidarseg_ros.model.metadata import INPUT_CHANNELS, NormalisationConfig
from lidarseg_ros.runtime.jit import kernel
from lidarseg_ros.scan_data import ScanData

# Row and column offsets that fill an empty pixel, in order: enough for 16 beams on 64 rows.
_NEIGHBOURS = ((1, 0), (-1, 0), (0, 1), (0, -1), (2, 0), (-2, 0))
# How far scenery alone moves the estimates of one mounting, in metres and radians.
_HEIGHT_TOLERANCE, _TILT_TOLERANCE = 0.25, np.radians(4.5)
_MIN_INTENSITY_LEVELS = 5  # distinct values; fewer mislead the network more than none do


class InputNormalisation(NamedTuple):
    """z becomes `up` times the point, plus `z_offset`. Intensities at `knots` become `levels`."""

    up: np.ndarray
    z_offset: float
    knots: np.ndarray
    levels: np.ndarray

    def map_intensities(self, values: np.ndarray, ranges: np.ndarray) -> np.ndarray:
        """Return the normalised `values`; 0 where `ranges` is 0."""
        mapped = np.zeros_like(values)
        _interpolate_levels(values, ranges, self.knots, self.levels, mapped)
        return mapped


def estimate_normalisation(scan: ScanData, config: NormalisationConfig) -> InputNormalisation:
    """Level the ground at `config.ground_z`, and match the intensity quantiles to the config's.

    Every increasing intensity scale then gives about the same image, and a coarse one gives zeros.
    For an imported model, which has `config.means`, scans like its training data stay unchanged.
    """
    image, ground, quantiles = scan.image, scan.ground, sorted(config.intensity_levels)
    intensities = np.sort(image.points[::4, 3][image.range[::4] > 0])
    if np.count_nonzero(np.diff(intensities)) + 1 >= _MIN_INTENSITY_LEVELS:
        knots = intensities[(np.array(quantiles) * (len(intensities) - 1)).astype(int)]
    else:
        knots = np.full(len(quantiles), np.finfo(np.float32).max)
    levels = np.array([config.intensity_levels[quantile] for quantile in quantiles], np.float32)
    up, z_offset = ground.up, ground.height + config.ground_z
    if config.means is None:
        return InputNormalisation(up, z_offset, knots, levels)
    if abs(z_offset) < _HEIGHT_TOLERANCE and ground.tilt < _TILT_TOLERANCE:
        up, z_offset = np.array([0.0, 0, 1]), 0.0
    if knots[0] == knots[-1]:  # it was never trained without intensities, so use their mean
        knots, levels = np.array([[-2e30, -1e30], [0, config.means[4]]], np.float32)
    elif knots[-1] < 1.3 * levels[-1] and 0.5 < knots.sum() / levels.sum() < 1.5:
        knots = levels = np.array([0, 1 << 20], np.float32)
    return InputNormalisation(up, z_offset, knots, levels)


def build_network_input(scan: ScanData, config: NormalisationConfig) -> np.ndarray:
    """Return (6, H, W) of `INPUT_CHANNELS`. An empty pixel repeats a neighbour, with `hit` 0.

    With `config.means`, it holds those instead, unless the sensor leaves many rows empty.
    """
    image, normalisation, means = scan.image, estimate_normalisation(scan, config), config.means
    height, width, _ = image.grid
    fills = means is None or np.mean((image.range.reshape(height, -1) > 0).mean(1) < 0.1) > 0.25
    offsets = np.array(
        [row * width + column for row, column in _NEIGHBOURS * bool(fills)], np.int64
    )
    channels = np.empty((len(INPUT_CHANNELS), height * width), np.float32)
    _fill_channels(
        image.points, image.range, offsets, normalisation.up, normalisation.z_offset, channels
    )
    channels[4] = normalisation.map_intensities(channels[4], channels[0])
    if means is not None:
        channels[:5, channels[0] == 0] = np.array(means)[:, None]
    return channels.reshape(len(INPUT_CHANNELS), height, width)


@kernel
def _fill_channels(
    points: np.ndarray,
    ranges: np.ndarray,
    offsets: np.ndarray,
    up: np.ndarray,
    z_offset: float,
    channels: np.ndarray,
) -> None:
    """An empty pixel takes the first filled one at the flat `offsets` from it."""
    a, b, c, offset = f32(up[0]), f32(up[1]), f32(up[2]), f32(z_offset)
    for pixel in range(len(ranges)):
        source = np.uint32(pixel)
        if ranges[pixel] == 0:
            for index in range(len(offsets)):
                neighbour = np.uint32(pixel + offsets[index])
                if neighbour < len(ranges) and ranges[neighbour] > 0:
                    source = neighbour
                    break
        x, y, z, distance = points[source, 0], points[source, 1], points[source, 2], ranges[source]
        channels[0, pixel], channels[1, pixel], channels[2, pixel] = distance, x, y
        channels[3, pixel] = x * a + y * b + z * c + offset if distance > 0 else f32(0)
        channels[4, pixel], channels[5, pixel] = points[source, 3], ranges[pixel] > 0


@kernel
def _interpolate_levels(
    values: np.ndarray,
    ranges: np.ndarray,
    knots: np.ndarray,
    levels: np.ndarray,
    mapped: np.ndarray,
) -> None:
    """Interpolate linearly as a sum of ramps, which needs no search and allows equal knots."""
    for k in range(len(knots) - 1):
        start, rise = knots[k], levels[k + 1] - levels[k]
        slope = f32(1) / max(knots[k + 1] - start, f32(1e-20))
        for i in range(len(values)):
            fraction = min(max((values[i] - start) * slope, f32(0)), f32(1))
            mapped[i] += rise * fraction if ranges[i] > 0 else f32(0)
