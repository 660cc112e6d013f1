"""Estimation of a scan's beam elevations, and their assignment to image rows."""

import math
from statistics import median
from typing import NamedTuple

import numpy as np

from lidarseg_ros.geometry.spherical import (
    BIN_ELEVATIONS,
    ELEVATION_BIN_COUNT,
    Spherical,
    get_elevation_bin,
)
from lidarseg_ros.runtime.jit import kernel

_OUTLIER_FRACTION = 0.002
_MIN_BEAMS, _MAX_RINGS = 8, 512
_MAX_BEAM_BINS = 10
# Copies of a histogram, so that consecutive points do not wait for each other's store.
_LANE_COUNT = 4
_DENSITY_FRACTIONS = np.linspace(0, 1, 17)  # of the field of view
_MAX_VIEW_SPAN, _HORIZON_BAND = 70.0, (-42.0, 26.0)  # degrees


class Beams(NamedTuple):
    """The vertical field of view and the beam elevations, in degrees in the ray frame."""

    bottom: float
    top: float
    elevations: np.ndarray | None  # ascending; None if the beams overlap, or there are none
    counts: np.ndarray  # points per elevation bin

    def limit_view(self) -> "Beams":
        """Narrow a very tall view without beams, as a tilted sensor's, to the band at the horizon.

        Steeper points share the first or the last row.
        """
        if self.elevations is not None or self.top - self.bottom < _MAX_VIEW_SPAN:
            return self
        bottom, top = np.clip([self.bottom, self.top], *_HORIZON_BAND).tolist()
        return self._replace(bottom=bottom, top=top)

    def compute_rows(self, height: int) -> np.ndarray:
        """Return each elevation bin's image row. Rows follow the beams, however they are spaced."""
        if self.elevations is not None:
            beams = self.elevations
            knots = np.concatenate([[2 * beams[0] - beams[1]], beams, [2 * beams[-1] - beams[-2]]])
            row_positions = np.arange(-0.5, len(beams) + 1) * height / len(beams)
            if len(beams) <= height:  # mid-row, or 16 and 32 beams would lie on the rows' borders
                row_positions = np.floor(row_positions) + 0.5
        else:
            knots = self.bottom + (self.top - self.bottom) * _DENSITY_FRACTIONS
            cumulative = np.interp(knots, BIN_ELEVATIONS, self.counts.cumsum())
            density = cumulative[1:] - cumulative[:-1]
            density = np.concatenate([density[:1], density, density[-1:]])
            # The square root, because a low density may be open sky rather than sparse beams.
            density = np.sqrt(density[:-2] + 2 * density[1:-1] + density[2:])
            cumulative = np.concatenate([[0], (density + 1).cumsum()])
            row_positions = cumulative * (height / cumulative[-1])
        rows = height - row_positions
        rows = np.interp(BIN_ELEVATIONS, knots, rows).astype(np.int32)
        return np.minimum(np.maximum(rows, 0), height - 1)


def estimate_beams(
    spherical: Spherical,
    ring: np.ndarray | None,
    bottom: float | None = None,
    top: float | None = None,
) -> Beams:
    """Use `ring`, else histogram peaks. `bottom` and `top`, in degrees, override the estimate."""
    counts = _compute_histogram(spherical)
    cumulative_counts = counts.cumsum()
    outlier_count = _OUTLIER_FRACTION * cumulative_counts[-1]
    limits = [math.ceil(outlier_count), math.ceil(cumulative_counts[-1] - outlier_count)]
    ends = BIN_ELEVATIONS[cumulative_counts.searchsorted(limits)]
    elevations = None
    if bottom is None and top is None:
        elevations = None if ring is None else _estimate_ring_elevations(spherical, ring)
        elevations = _find_elevation_peaks(counts) if elevations is None else elevations
    bottom = ends[0] if bottom is None else bottom
    top = ends[1] if top is None else top
    if elevations is not None:
        bottom, top = elevations[[0, -1]]
    return Beams(float(bottom), float(max(top, bottom + 1)), elevations, counts)


def _estimate_ring_elevations(spherical: Spherical, ring: np.ndarray) -> np.ndarray | None:
    """Return None if `ring` does not separate beams: a constant, or a rosette's line number."""
    sums = np.zeros((_MAX_RINGS, 3))
    _sum_by_ring(spherical.range, spherical.elevation, ring, sums)
    count, total, squares = sums[sums[:, 0] > 0].T
    means = total / count
    variances, means = np.abs(squares / count - means * means), np.array(sorted({*means.tolist()}))
    if len(means) < _MIN_BEAMS:
        return None
    is_distinct = median(np.sqrt(variances).tolist()) < median((means[1:] - means[:-1]).tolist())
    return np.degrees(means) if is_distinct else None


def _find_elevation_peaks(counts: np.ndarray) -> np.ndarray | None:
    runs = np.zeros((4, ELEVATION_BIN_COUNT // 2))
    runs = runs[:, : _find_peak_runs(counts, runs)]
    starts, ends, sizes, moments = runs[:, runs[2] > 0.01 * runs[2].max(initial=0)]
    if len(sizes) < _MIN_BEAMS or (ends - starts).max() > _MAX_BEAM_BINS:
        return None
    if sizes.sum() < 0.97 * counts.sum() or (ends - starts).sum() > 0.6 * (ends[-1] - starts[0]):
        return None
    # Near and far returns of one beam can make two peaks, much closer than beams are.
    centres = np.concatenate([[-np.inf], moments / sizes, [np.inf]])
    gaps = centres[1:] - centres[:-1]
    beam = np.concatenate([[0], (gaps[1:-1] > 0.4 * np.minimum(gaps[:-2], gaps[2:])).cumsum()])
    peaks = np.bincount(beam, moments) / np.bincount(beam, sizes)
    log_gaps = np.log(peaks[1:] - peaks[:-1])
    regular_count = np.count_nonzero(np.abs(log_gaps[1:] - log_gaps[:-1]) < 0.5)
    return peaks if len(peaks) >= _MIN_BEAMS and regular_count > 0.75 * (len(peaks) - 2) else None


def _compute_histogram(spherical: Spherical) -> np.ndarray:
    """Return the number of valid points in each elevation bin."""
    lanes = np.zeros((_LANE_COUNT, ELEVATION_BIN_COUNT + 1), np.int32)
    slots = np.empty(len(spherical.range), np.uint16)
    _count_elevations(spherical.range, spherical.elevation, slots, lanes.reshape(-1))
    return lanes[:, :-1].sum(axis=0, dtype=np.int64)


@kernel
def _count_elevations(
    ranges: np.ndarray, elevations: np.ndarray, slots: np.ndarray, lanes: np.ndarray
) -> None:
    """The last bin of each lane takes the invalid points. `slots` is scratch memory."""
    for i in range(len(ranges)):  # a separate loop, so that it vectorises
        index = get_elevation_bin(elevations[i])
        index = index if ranges[i] > 0 else np.uint32(ELEVATION_BIN_COUNT)
        slots[i] = index + (i & _LANE_COUNT - 1) * (ELEVATION_BIN_COUNT + 1)
    for i in range(len(ranges)):
        lanes[slots[i]] += 1


@kernel
def _find_peak_runs(counts: np.ndarray, runs: np.ndarray) -> int:
    """Return the number of runs of bins that reach a tenth of the maximum around them.

    The rows of the zeroed `runs` receive their start, end, point count and sum of elevations.
    """
    run_count, end = 0, -1
    for index in range(len(counts)):
        if counts[index] <= 2:
            continue
        maximum = 0
        for neighbour in range(max(index - 6, 0), min(index + 7, len(counts))):
            maximum = max(maximum, counts[neighbour])
        if counts[index] > 0.1 * maximum:
            if index != end:
                runs[0, run_count] = index
                run_count += 1
            runs[1, run_count - 1] = end = index + 1
            runs[2, run_count - 1] += counts[index]
            runs[3, run_count - 1] += counts[index] * BIN_ELEVATIONS[index]
    return run_count


@kernel
def _sum_by_ring(
    ranges: np.ndarray, elevations: np.ndarray, ring: np.ndarray, sums: np.ndarray
) -> None:
    """Add the point count, the elevations and their squares to each ring's row of `sums`."""
    # A cloud may be ordered by ring. Its quarters are interleaved, so that stores are independent.
    quarter = (len(ranges) + 3) // 4
    for start in range(quarter):
        for part in range(4):
            i = np.uint64(part * quarter + start)
            if i < np.uint64(len(ranges)) and ranges[i] > 0 and np.uint32(ring[i]) < _MAX_RINGS:
                row, elevation = np.uint32(ring[i]), np.float64(elevations[i])
                sums[row, 0] += 1
                sums[row, 1] += elevation
                sums[row, 2] += elevation * elevation
