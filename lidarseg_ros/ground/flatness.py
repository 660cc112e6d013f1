"""Finds the pixels that have a solid class, but the shape of the ground."""

import numpy as np

from lidarseg_ros.geometry.spherical import f32
from lidarseg_ros.ground.layout import ImageLayout
from lidarseg_ros.model.class_table import INVALID, SOLID
from lidarseg_ros.runtime.jit import kernel

FLAT_TOLERANCE, _MAX_FLAT_SLOPE = 0.03, 0.2  # metres; rise over run
_MAX_HEIGHT = 0.1  # metres above the level of its cell, for a pixel to be tested
_MAX_OVERHANG, _MAX_SETBACK = 0.3, 0.08  # metres, of a vertical face from its foot


def find_flat_pixels(
    xyz: np.ndarray,
    categories: np.ndarray,
    layout: ImageLayout,
    levels: np.ndarray,
    cells: np.ndarray,
) -> np.ndarray:
    """Return the solid pixels that are level with the next beam, and at the foot of no solid face.

    `xyz` (3, P) are levelled, and `cells` (P,) index the surface's flat `levels`.
    """
    pixels = np.empty(len(categories) + 1, np.int64)
    return pixels[: _compare_with_rows(xyz, categories, layout, levels, cells, pixels)]


@kernel
def _compare_with_rows(
    xyz: np.ndarray,
    categories: np.ndarray,
    layout: ImageLayout,
    levels: np.ndarray,
    cells: np.ndarray,
    pixels: np.ndarray,
) -> int:
    low_count = count = 0
    for pixel in range(len(categories)):
        pixels[np.uint64(low_count)] = pixel
        is_low = xyz[2, pixel] - levels[cells[pixel]] < f32(_MAX_HEIGHT)
        low_count += is_low & (categories[pixel] == SOLID)
    for pixel in pixels[:low_count]:
        distance = np.sqrt(xyz[0, pixel] * xyz[0, pixel] + xyz[1, pixel] * xyz[1, pixel])
        is_foot = is_flat = False
        for direction in (1, -1):  # upward in the image is outward on the ground
            is_first = True
            for offset in range(1, layout.search_rows + 1):
                other = pixel - direction * offset * layout.width
                if not 0 <= other < len(categories) or categories[other] == INVALID:
                    continue
                x, y = xyz[0, other], xyz[1, other]
                run, rise = np.sqrt(x * x + y * y) - distance, xyz[2, other] - xyz[2, pixel]
                is_over = (run > f32(-_MAX_OVERHANG)) & (run < f32(_MAX_SETBACK))
                is_foot |= is_over & (rise > FLAT_TOLERANCE) & (categories[other] == SOLID)
                is_flat |= is_first & (
                    abs(rise) < min(FLAT_TOLERANCE, _MAX_FLAT_SLOPE * direction * run)
                )
                is_first = False
        pixels[count] = pixel
        count += is_flat and not is_foot
    return count
