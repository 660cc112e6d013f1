"""Geometry of oriented boxes in the level frame's plane, for kernels.

Positions are complex numbers x + iy, in metres. A box's `axis` is a unit complex number along one
of its sides. Box coordinates are `position * conj(axis)`: the real part is along `axis`, and the
imaginary part along its left normal. Sizes and bounds are complex numbers in box coordinates too.
"""

import math
from typing import Any

import numpy as np

from lidarseg_ros.objects.clustering import WEIGHT, X, Y
from lidarseg_ros.objects.parameters import TRACKING
from lidarseg_ros.runtime.jit import inner_kernel, kernel


@inner_kernel
def get_box_distance(position: complex, centre: complex, axis: complex, size: complex) -> float:
    """Return how far `position` is outside the box; negative inside."""
    offset = (position - centre) * axis.conjugate()
    return max(abs(offset.real) - size.real / 2, abs(offset.imag) - size.imag / 2)


@inner_kernel
def orient_size(size: Any, is_transposed: bool) -> complex:
    """Convert (length, width) to box coordinates; if `is_transposed`, the width is along `axis`."""
    return complex(size[1], size[0]) if is_transposed else complex(size[0], size[1])


@inner_kernel
def infer_transposition(extent: complex, sight: complex, width: float) -> bool:
    """Return whether the length is along the normal of `axis`. `sight` is the line of sight.

    A side of about the class's `width` is taken for the front or the rear, so that the length
    points away from the sensor.
    """
    direction = (
        extent if max(extent.real, extent.imag) > TRACKING.max_end_width_ratio * width else sight
    )
    return abs(direction.imag) > abs(direction.real)


@inner_kernel
def is_width_too_large(extent: complex, is_transposed: bool, width: float) -> bool:
    """Return whether the side that was taken for the class's `width` is clearly the length."""
    sides = orient_size((extent.real, extent.imag), is_transposed)
    return sides.imag > TRACKING.max_end_width_ratio * max(width, sides.real)


@inner_kernel
def complete_interval(lower: float, upper: float, size: float) -> float:
    """Return the centre of an interval of `size` that extends the bounds away from the sensor."""
    slack = max(size - (upper - lower), 0.0) / 2
    return (lower + upper) / 2 + slack * min(
        max((lower + upper) / (upper - lower + 0.1), -1.0), 1.0
    )


@inner_kernel
def measure_bounds(cells: np.ndarray, axis: complex) -> tuple[complex, complex]:
    """Return the lower and the upper bounds of `cells` in box coordinates."""
    min_u, min_v, max_u, max_v = np.inf, np.inf, -np.inf, -np.inf
    for i in range(len(cells)):
        u = axis.real * cells[i, X] + axis.imag * cells[i, Y]
        v = axis.real * cells[i, Y] - axis.imag * cells[i, X]
        min_u, min_v, max_u, max_v = min(min_u, u), min(min_v, v), max(max_u, u), max(max_v, v)
    return complex(min_u, min_v), complex(max_u, max_v)


@kernel
def fit_axes(cells: np.ndarray, groups: np.ndarray, sample: np.ndarray) -> None:
    """Set each group's `axis` so that the most weight lies on the two edges that face the sensor.

    This is search-based L-shape fitting with a closeness criterion, from coarse to fine. A group
    whose `axis` is not 0 keeps it. `sample` is scratch space, for as many cells as are used.
    """
    for group in groups:
        if group.axis != 0:
            continue
        count = min(group.stop - group.start, len(sample))
        for i in range(count):
            for column in range(WEIGHT + 1):
                sample[i, column] = cells[
                    group.start + i * (group.stop - group.start) // count, column
                ]
        best_score = best_angle = centre = 0.0
        step = math.pi / 2 / TRACKING.coarse_angle_count
        for trial in range(-TRACKING.coarse_angle_count, 2 * TRACKING.refinement_count):
            if trial >= 0 and trial % 2 == 0:
                step, centre = step / 2, best_angle
            angle = centre + step * (trial if trial < 0 else 2 * (trial % 2) - 1)
            axis = complex(math.cos(angle), math.sin(angle))
            lower, upper = measure_bounds(sample[:count], axis)
            near_u = lower.real if lower.real + upper.real > 0 else upper.real
            near_v = lower.imag if lower.imag + upper.imag > 0 else upper.imag
            score = 0.0
            for i in range(count):
                u = axis.real * sample[i, X] + axis.imag * sample[i, Y] - near_u
                v = axis.real * sample[i, Y] - axis.imag * sample[i, X] - near_v
                score += sample[i, WEIGHT] / (min(abs(u), abs(v)) + TRACKING.edge_tolerance)
            if score > best_score:
                best_score, best_angle, group.axis = score, angle, axis
