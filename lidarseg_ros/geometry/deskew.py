"""De-skewing: compensation for the sensor's motion during one sweep.

Points are moved to the middle of the sweep, where they are displaced least, so that the range image
keeps its density. `Sweep.compute_offset` relates that instant to the scan's stamp.
"""

import math
from typing import NamedTuple

import numpy as np

from lidarseg_ros.geometry.poses import integrate_twist, measure_twist
from lidarseg_ros.geometry.spherical import MIN_RANGE, f32
from lidarseg_ros.runtime.jit import inner_kernel, kernel

_MAX_RESIDUAL = 0.05  # metres, of a point 10 m away, that a wrong twist may leave
_MAX_SWEEP_PERIODS = 2.0  # a longer sweep shows that the field holds something other than times
_MAX_KEY = np.int64(2**63 - 1)


class Sweep(NamedTuple):
    """The timing of a scan's points. A twist is the motion in one scan period."""

    times: np.ndarray  # (N,) in any unit
    middle: float  # in the unit of `times`
    span: float  # in the unit of `times`
    duration: float  # in scan periods
    delay: float  # from the stamp to the middle, in scan periods
    twist: np.ndarray = np.zeros(6)  # that de-skewing assumes

    def compute_offset(self, twist: np.ndarray) -> np.ndarray:
        """Return the 4x4 pose at the middle of the sweep, in the ray frame at the stamp."""
        return integrate_twist(self.delay * twist)

    def is_close(self, twist: np.ndarray) -> bool:
        """Return whether de-skewing with `twist` would give nearly the same points."""
        return measure_twist(self.duration * (twist - self.twist)) / 2 < _MAX_RESIDUAL

    def get_kernel_arguments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `times` and `timing` of `apply_twist`. The former is empty at a standstill."""
        timing = np.concatenate([[self.middle, 1 / self.span], self.duration * self.twist])
        return self.times if self.twist.any() else self.times[:0], timing


NO_SWEEP = Sweep(np.zeros(0), 0.0, 1.0, 1.0, 0.0)


def parse_sweep(
    times: np.ndarray | None, stamp: float | None, period: float | None
) -> Sweep | None:
    """Return the timing, or None if `times` are unusable. `stamp` and `period` are in seconds.

    `times` may be in s, ms, µs or ns: the unit follows from a sweep lasting between a millisecond
    and a second. They count from the stamp or from its epoch. With any other origin, the stamp is
    taken as the start of the sweep.
    """
    if times is None:
        return None
    first, last = _find_time_range(times)
    span, middle = last - first, (first + last) / 2
    if not 0 < span < math.inf:
        return None
    unit = 1000.0 ** -min(max(math.ceil(math.log10(span) / 3), 0), 3)
    duration = span * unit / period if period else 1.0
    if duration > _MAX_SWEEP_PERIODS:
        return None
    delays = [(middle - origin) / span for origin in ((stamp or 0) / unit, 0, first)]
    if abs(delays[1]) < 0.6:  # times that include 0 are relative, even if the stamp is near 0 too
        del delays[0]
    return Sweep(times, middle, span, duration, duration * next(d for d in delays if abs(d) < 1.1))


@inner_kernel
def _flip_negative_bits(bits: np.int64) -> np.int64:
    """Map a float64's bits to an integer with the same order. It is its own inverse."""
    return bits ^ bits >> 63 & _MAX_KEY


@kernel
def _find_time_range(times: np.ndarray) -> tuple[float, float]:
    """The minimum and maximum are taken of integers, since those of floats do not vectorise."""
    first, last = _MAX_KEY, -_MAX_KEY
    for i in range(len(times)):
        key = _flip_negative_bits(np.float64(times[i]).view(np.int64))
        # Drivers leave the time of an empty cell at 0.
        is_valid = (times[i] != 0) & (times[i] == times[i])
        first = min(first, key if is_valid else _MAX_KEY)
        last = max(last, key if is_valid else -_MAX_KEY)
    return (
        np.int64(_flip_negative_bits(first)).view(np.float64),
        np.int64(_flip_negative_bits(last)).view(np.float64),
    )


@inner_kernel
def apply_twist(times: np.ndarray, timing: np.ndarray, values: np.ndarray) -> None:
    """De-skew the flattened `values` in place, by the twist's exponential to second order."""
    middle, scale = timing[0], timing[1]
    a, b, c = f32(timing[2]), f32(timing[3]), f32(timing[4])
    u, v, w = f32(timing[5]), f32(timing[6]), f32(timing[7])
    for i in range(len(times)):
        x, y, z, intensity = values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3]
        t = f32((times[i] - middle) * scale)
        t = t if (abs(t) <= 1) & (x * x + y * y + z * z > f32(MIN_RANGE**2)) else f32(0)
        half = t / f32(2)
        dx, dy, dz = b * z - c * y + u, c * x - a * z + v, a * y - b * x + w
        values[4 * i] = x + t * (dx + half * (b * dz - c * dy))
        values[4 * i + 1] = y + t * (dy + half * (c * dx - a * dz))
        values[4 * i + 2] = z + t * (dz + half * (a * dy - b * dx))
        values[4 * i + 3] = intensity + f32(0) * t  # a store of every field lets this vectorise
