"""Detection of steps, drops and steep rises along the columns of the range image.

A column is a profile of the ground along one bearing. Lengths are in metres, and slopes
are rise over run.
"""

import numpy as np

from lidarseg_ros.geometry.spherical import f32
from lidarseg_ros.ground.parameters import GROUND
from lidarseg_ros.model.class_table import INVALID, NOISE, PAVED
from lidarseg_ros.runtime.jit import inner_kernel, kernel

# Flags of `ScanData.pixel_shapes`.
IS_RISE, IS_EDGE = 2, 4  # on a rise, or at the edge of a drop; they apply to ground classes
IS_STEP = IS_RISE | IS_EDGE
IS_REFLECTION = 8  # a pixel is a mirror image under the ground


def get_default_max_step(sensor_height: float) -> float:
    return min(max(sensor_height / 10, 0.05), 0.2)


def find_step_pixels(
    levelled: np.ndarray,
    categories: np.ndarray,
    levels: np.ndarray,
    width: int,
    sensor_height: float,
    max_step: float,
) -> np.ndarray:
    """Return each pixel's flags. `levelled` is as in `stage`; `levels` (P,) is the surface's z."""
    flags, height = np.zeros(len(categories), np.uint8), len(categories) // width
    _walk_columns(
        levelled[3], levelled[2], categories, levels, f32(sensor_height), f32(max_step),
        np.empty((2, height), f32), np.empty(height, np.uint32), flags,
    )  # fmt: skip
    return flags


@kernel
def _walk_columns(
    distances: np.ndarray,
    heights: np.ndarray,
    categories: np.ndarray,
    levels: np.ndarray,
    sensor_height: np.float32,
    max_step: np.float32,
    profile: np.ndarray,
    pixels: np.ndarray,
    flags: np.ndarray,
) -> None:
    width, r, z = len(categories) // len(pixels), profile[0], profile[1]
    for column in range(width):
        count = 0
        for row in range(len(pixels) - 1, -1, -1):  # outwards
            pixel, index = np.uint32(row * width + column), np.uint32(count)
            pixels[index], r[index], z[index] = pixel, distances[pixel], heights[pixel]
            count += (categories[pixel] != INVALID) & (categories[pixel] != NOISE)
        # The ground's lowest intercept of a line of `max_slope`, and the return that gives it.
        bound, foot, is_rising = f32(np.inf), 0, False
        if count > 1 and z[0] > max_step and z[1] - z[0] > abs(r[1] - r[0]):
            # The foot of this face is below the lowest beam, on the ground plane.
            flags[pixels[0]], z[0], bound = IS_RISE, 0, -f32(GROUND.max_slope) * r[0]
        for j in range(count):
            pixel, own_r, own_z = pixels[np.uint32(j)], r[np.uint32(j)], z[np.uint32(j)]
            if categories[pixel] >= PAVED:
                intercept, was_rising = own_z - f32(GROUND.max_slope) * own_r, is_rising
                is_rising = intercept > bound + max_step or (
                    was_rising
                    and own_z - z[foot] > max_step + GROUND.recovery_slope * (own_r - r[foot])
                )
                if is_rising:
                    for k in range(j if was_rising else foot, j + 1):
                        flags[pixels[k]] |= IS_RISE * (z[k] - z[foot] > max_step)
                elif intercept < bound and own_z > levels[pixel] - f32(GROUND.max_anchor_depth):
                    bound, foot = intercept, j
            elif own_z > sensor_height:
                break  # no ground is behind it
            i = _find_step_start(r, z, j, max_step)
            if i < 0 or categories[pixels[i]] < PAVED or flags[pixels[i]] & IS_REFLECTION:
                continue
            if own_z > z[i]:
                if categories[pixel] >= PAVED and own_r - r[i] < GROUND.max_rise_run:
                    flags[pixel] |= IS_RISE * (_measure_step(r, z, count, i, j) > max_step)
            elif own_r > r[i] and abs(z[i] - levels[pixels[i]]) < GROUND.max_anchor_depth:
                _mark_drop(r, z, pixels[:count], i, j, sensor_height, max_step, flags)


@inner_kernel
def _mark_drop(
    r: np.ndarray,
    z: np.ndarray,
    pixels: np.ndarray,
    edge: int,
    low: int,
    sensor_height: np.float32,
    max_step: np.float32,
    flags: np.ndarray,
) -> None:
    """Flag the returns from `low` on as a reflection, or else return `edge` as that of a drop."""
    if _is_reflection(r, z, len(pixels), edge, low, sensor_height):
        for k in range(low, len(pixels)):
            if z[k] > z[edge] - max_step / 2:
                break
            flags[pixels[k]] |= IS_REFLECTION
    elif not flags[pixels[edge]] & IS_RISE:
        flags[pixels[edge]] |= IS_EDGE * (_measure_step(r, z, len(pixels), edge, low) > max_step)


@inner_kernel
def _find_step_start(r: np.ndarray, z: np.ndarray, j: int, max_step: np.float32) -> int:
    """Return the last return before `j` whose z differs abruptly by over `max_step`, or -1."""
    for i in range(j - 1, -1, -1):
        run, rise = r[np.uint32(j)] - r[np.uint32(i)], abs(z[np.uint32(j)] - z[np.uint32(i)])
        if i < j - 2 and abs(run) > f32(GROUND.face_depth):
            break
        if rise > max(max_step, f32(GROUND.min_step_slope) * run):
            return i
        if i < j - 1 and rise < max_step / f32(4):
            break  # level ground
    return -1


@inner_kernel
def _measure_step(r: np.ndarray, z: np.ndarray, count: int, i: int, j: int) -> float:
    """Return the height from return `i` to `j` that the slopes beside them do not explain."""
    run, sign, slope = max(r[j] - r[i], 0.0), 1.0 if z[j] > z[i] else -1.0, 0.0
    for start, direction in ((i, -1), (j, 1)):
        other = start + direction
        while 0 <= other < count and direction * (r[other] - r[start]) < GROUND.min_baseline:
            other += direction
        if 0 <= other < count:
            slope = max(slope, sign * (z[other] - z[start]) / (r[other] - r[start]))
    return abs(z[j] - z[i]) - min(slope, GROUND.max_slope) * run


@inner_kernel
def _is_reflection(
    r: np.ndarray, z: np.ndarray, count: int, edge: int, low: int, sensor_height: np.float32
) -> bool:
    """Return whether return `low` is under the ground, or under a thing that stands on it.

    A wall that is higher than the sensor may be that of a stairwell, so it proves nothing.
    """
    top, has_floor = -np.inf, False
    for k in range(low + 1, count):
        if r[k] < r[low] - GROUND.overhang and z[k] < sensor_height:
            return True
        if r[k] < r[low] + GROUND.overhang:
            top = max(top, z[k])
        else:
            has_floor |= z[k] < z[edge] - GROUND.max_anchor_depth
    return not has_floor and bool(z[edge] + GROUND.max_anchor_depth < top < sensor_height)
