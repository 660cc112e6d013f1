"""Detection of solid things among the points that the network calls noise.

Precipitation and spray are near the sensor, and scattered in range. A solid thing is a connected
surface: it is large, or it stands on the ground. In a scan with too little noise for precipitation,
only an isolated return is noise. Lengths are in metres.
"""

from typing import Any

import numpy as np

from lidarseg_ros.ground.layout import ImageLayout
from lidarseg_ros.ground.parameters import GROUND
from lidarseg_ros.model.class_table import NOISE, PAVED, SOLID
from lidarseg_ros.runtime.jit import inner_kernel, kernel

_WINDOW_COLUMNS = 2  # to each side; a wider window links the flakes of dense snow


def find_solid_pixels(
    pixels: np.ndarray, levelled: np.ndarray, categories: np.ndarray, layout: ImageLayout
) -> np.ndarray:
    """Return which of the noise `pixels` are on a solid thing. `levelled` is as in `stage`."""
    distances, is_solid_pixel = levelled[3], np.zeros(len(categories), bool)
    is_pending = (categories == NOISE) | (categories == SOLID)
    members = np.empty(len(distances), np.int64)
    links = np.empty((2 * layout.search_rows + 1) * (2 * _WINDOW_COLUMNS + 1), np.int64)
    _fill_surfaces(levelled, categories, layout, is_pending, members, links, is_solid_pixel)
    is_solid = np.empty(len(pixels), bool)
    _mark_solid_pixels(pixels, distances, categories, is_solid_pixel, layout, links, is_solid)
    return is_solid


@kernel
def _mark_solid_pixels(
    pixels: np.ndarray,
    distances: np.ndarray,
    categories: np.ndarray,
    is_solid_pixel: np.ndarray,
    layout: ImageLayout,
    links: np.ndarray,
    is_solid: np.ndarray,
) -> None:
    is_clear = len(pixels) < GROUND.min_precipitation_pixels
    for i in range(len(pixels)):
        pixel, distance = pixels[i], distances[pixels[i]]
        reach = (
            GROUND.max_line_spacing * distance
            if is_clear
            else GROUND.fringe_tolerances * _compute_tolerance(distance)
        )
        is_solid[i] = distance > GROUND.max_noise_distance
        for other in links[: _find_links(pixel, distance, reach, distances, layout, links)]:
            is_neighbour = other != pixel and NOISE <= categories[other] <= SOLID
            is_solid[i] |= is_solid_pixel[other] or (is_clear and is_neighbour)


@inner_kernel
def _compute_tolerance(distance: float) -> float:
    return GROUND.link_tolerance + GROUND.link_tolerance_slope * distance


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
    levelled: np.ndarray, categories: np.ndarray, layout: ImageLayout, seed: int
) -> bool:
    """Return whether the returns above and below `seed` form a straight line with it.

    A pipe that points at the sensor does, although its distance changes from beam to beam.
    """
    z, distances, count = levelled[2], levelled[3], 1
    for stride in (layout.width, -layout.width):
        previous, last = -1, seed
        for other in range(seed + stride, len(z) if stride > 0 else -1, stride):
            if abs(other - last) > layout.search_rows * layout.width:
                break
            run, rise = distances[other] - distances[last], z[other] - z[last]
            is_solid_or_noise = NOISE <= categories[other] <= SOLID
            if not is_solid_or_noise or abs(run) > GROUND.max_line_spacing * distances[last]:
                continue  # this beam has missed it
            if previous >= 0:
                last_run, last_rise = distances[last] - distances[previous], z[last] - z[previous]
                # Compare the distance with that at which this ray meets the line so far.
                ray_slope = (z[other] - layout.sensor_height) / distances[other]
                error = (rise * last_run - last_rise * run) / (ray_slope * last_run - last_rise)
                if not abs(error) < GROUND.line_tolerance or abs(run) < GROUND.link_tolerance:
                    break
                count += 1 + (previous == seed)
            previous, last = last, other
    return count >= GROUND.min_line_pixels


@kernel
def _fill_surfaces(
    levelled: np.ndarray,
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
    distances = levelled[3]
    for seed in range(len(categories)):
        if categories[seed] != NOISE or not is_pending[seed]:
            continue
        members[0], is_pending[seed] = seed, False
        count, index, is_surface = 1, 0, _is_on_line(levelled, categories, layout, seed)
        bottom, top, length = levelled[2, seed], levelled[2, seed], 0.0
        while index < count and not is_surface:
            pixel, index = members[index], index + 1
            bottom, top = min(bottom, levelled[2, pixel]), max(top, levelled[2, pixel])
            offset = np.hypot(
                levelled[0, pixel] - levelled[0, seed], levelled[1, pixel] - levelled[1, seed]
            )
            length = max(length, offset)
            distance, tolerance = distances[pixel], _compute_tolerance(distances[pixel])
            for other in links[: _find_links(pixel, distance, tolerance, distances, layout, links)]:
                is_surface |= bool(is_solid[other] or categories[other] >= PAVED)
                if is_pending[other]:
                    members[count], is_pending[other] = other, False
                    count += 1
            is_large = top - bottom > GROUND.min_solid_height or length > GROUND.min_solid_width
            is_surface |= (
                is_large and count >= GROUND.min_solid_pixels
            ) or count >= GROUND.max_noise_pixels
        for pixel in members[:count]:
            is_solid[pixel] = is_surface
