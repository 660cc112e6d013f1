"""Detection of solid things among the points that the network calls noise.

Precipitation and spray are near the sensor, and scattered in range. A solid thing is a connected
surface: it is large, or it stands on the ground. Lengths are in metres.
"""

from typing import Any

import numpy as np

from lidarseg_ros.ground.layout import ImageLayout
from lidarseg_ros.model.class_table import NOISE, PAVED, SOLID
from lidarseg_ros.runtime.jit import inner_kernel, kernel

MAX_NOISE_DISTANCE = 30.0  # a particle beyond it returns too little light
_WINDOW_COLUMNS = 2  # to each side; a wider window links the flakes of dense snow
_LINK_TOLERANCE, _LINK_TOLERANCE_SLOPE = 0.04, 0.008  # in horizontal distance, and per metre of it
_MAX_NOISE_PIXELS = 40  # connected; a small thing close to the sensor has more
_FRINGE = 2.0  # tolerances around a solid thing within which no point is noise
_MIN_SOLID_PIXELS, _MIN_SOLID_HEIGHT, _MIN_SOLID_WIDTH = 3, 0.25, 0.6
_MIN_LINE_PIXELS, _LINE_TOLERANCE = 4, 0.12
_MAX_LINE_SPACING = 0.15  # of the distance


def find_solid_pixels(
    pixels: np.ndarray, xyz: np.ndarray, categories: np.ndarray, layout: ImageLayout
) -> np.ndarray:
    """Return which of the noise `pixels` are on a solid thing. `xyz` (3, P) is levelled."""
    x, y = xyz[0], xyz[1]
    distances, is_solid_pixel = np.sqrt(x * x + y * y), np.zeros(len(categories), bool)
    is_pending, members = (categories == NOISE) | (categories == SOLID), np.empty(len(x), np.int64)
    links = np.empty((2 * layout.search_rows + 1) * (2 * _WINDOW_COLUMNS + 1), np.int64)
    _fill_surfaces(xyz, distances, categories, layout, is_pending, members, links, is_solid_pixel)
    np.putmask(distances, ~is_solid_pixel, np.inf)
    is_solid = np.empty(len(pixels), bool)
    _mark_solid_pixels(xyz, pixels, distances, layout, links, is_solid)
    return is_solid


@kernel
def _mark_solid_pixels(
    xyz: np.ndarray,
    pixels: np.ndarray,
    solid_distances: np.ndarray,
    layout: ImageLayout,
    links: np.ndarray,
    is_solid: np.ndarray,
) -> None:
    for i in range(len(pixels)):
        pixel, distance = np.int64(pixels[i]), np.hypot(xyz[0, pixels[i]], xyz[1, pixels[i]])
        tolerance = _compute_tolerance(distance)
        is_solid[i] = (
            distance > MAX_NOISE_DISTANCE
            or abs(distance - solid_distances[pixel]) < tolerance
            or _find_links(pixel, distance, _FRINGE * tolerance, solid_distances, layout, links) > 0
        )


@inner_kernel
def _compute_tolerance(distance: float) -> float:
    return _LINK_TOLERANCE + _LINK_TOLERANCE_SLOPE * distance


@inner_kernel
def _find_links(
    pixel: Any,
    distance: float,
    tolerance: float,
    distances: np.ndarray,
    layout: ImageLayout,
    links: np.ndarray,
) -> int:
    """Fill `links` with the pixels around `pixel` that are at `distance`; return their count."""
    width = layout.width
    row, column, count = pixel // width, pixel % width, 0
    end = min((row + layout.search_rows + 1) * width, len(distances))
    for offset in range(-_WINDOW_COLUMNS, _WINDOW_COLUMNS + 1):
        first = max(row - layout.search_rows, 0) * width + (column + offset) % width
        for other in range(first, end, width):
            links[count] = other
            count += abs(distance - distances[other]) < tolerance
    return count


@inner_kernel
def _is_on_line(
    xyz: np.ndarray, distances: np.ndarray, categories: np.ndarray, layout: ImageLayout, seed: int
) -> bool:
    """Return whether the returns above and below `seed` form a straight line with it.

    A pipe that points at the sensor does, although its distance changes from beam to beam.
    """
    z, count = xyz[2], 1
    for stride in (layout.width, -layout.width):
        previous, last = -1, seed
        for other in range(seed + stride, len(z) if stride > 0 else -1, stride):
            if abs(other - last) > layout.search_rows * layout.width:
                break
            run, rise = distances[other] - distances[last], z[other] - z[last]
            is_solid_or_noise = NOISE <= categories[other] <= SOLID
            if not is_solid_or_noise or abs(run) > _MAX_LINE_SPACING * distances[last]:
                continue  # this beam has missed it
            if previous >= 0:
                last_run, last_rise = distances[last] - distances[previous], z[last] - z[previous]
                # Compare the distance with that at which this ray meets the line so far.
                ray_slope = (z[other] - layout.sensor_height) / distances[other]
                error = (rise * last_run - last_rise * run) / (ray_slope * last_run - last_rise)
                if not abs(error) < _LINE_TOLERANCE or abs(run) < _LINK_TOLERANCE:
                    break
                count += 1 + (previous == seed)
            previous, last = last, other
    return count >= _MIN_LINE_PIXELS


@kernel
def _fill_surfaces(
    xyz: np.ndarray,
    distances: np.ndarray,
    categories: np.ndarray,
    layout: ImageLayout,
    is_pending: np.ndarray,
    members: np.ndarray,
    links: np.ndarray,
    is_solid: np.ndarray,
) -> None:
    """Set `is_solid` at the pixels that a flood fill from a noise pixel proves to be solid.

    The fill crosses solid classes too, but they prove nothing: the network gives them to flakes.
    """
    for seed in range(len(categories)):
        if categories[seed] != NOISE or not is_pending[seed]:
            continue
        members[0], is_pending[seed] = seed, False
        count, index, is_surface = 1, 0, _is_on_line(xyz, distances, categories, layout, seed)
        bottom, top, length = xyz[2, seed], xyz[2, seed], 0.0
        while index < count and not is_surface:
            pixel, index = members[index], index + 1
            bottom, top = min(bottom, xyz[2, pixel]), max(top, xyz[2, pixel])
            offset = np.hypot(xyz[0, pixel] - xyz[0, seed], xyz[1, pixel] - xyz[1, seed])
            length = max(length, offset)
            distance, tolerance = distances[pixel], _compute_tolerance(distances[pixel])
            for other in links[: _find_links(pixel, distance, tolerance, distances, layout, links)]:
                is_surface |= bool(is_solid[other] or categories[other] >= PAVED)
                if is_pending[other]:
                    members[count], is_pending[other] = other, False
                    count += 1
            is_large = top - bottom > _MIN_SOLID_HEIGHT or length > _MIN_SOLID_WIDTH
            is_surface |= (is_large and count >= _MIN_SOLID_PIXELS) or count >= _MAX_NOISE_PIXELS
        for pixel in members[:count]:
            is_solid[pixel] = is_surface
