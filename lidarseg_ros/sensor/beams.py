"""Estimation of a scan's beam elevations, and their assignment to image rows."""

import math
from statistics import median
from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter1d

from lidarseg_ros.geometry.spherical import (
    BIN_ELEVATIONS,
    ELEVATION_BIN_COUNT,
    Spherical,
    f32,
)

_OUTLIER_FRACTION = 0.002
_MIN_BEAMS, _MAX_RINGS = 8, 512
_MAX_BEAM_BINS = 10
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


def measure_view(counts: np.ndarray) -> tuple[float, float]:
    """Return the lowest and the highest elevation, in degrees, of a histogram without outliers."""
    cumulative_counts = counts.cumsum()
    outlier_count = _OUTLIER_FRACTION * cumulative_counts[-1]
    limits = [math.ceil(outlier_count), math.ceil(cumulative_counts[-1] - outlier_count)]
    bottom, top = BIN_ELEVATIONS[cumulative_counts.searchsorted(limits)].tolist()
    return bottom, top


def estimate_beams(
    spherical: Spherical,
    ring: np.ndarray | None,
    bottom: float | None = None,
    top: float | None = None,
) -> Beams:
    """Use `ring`, else histogram peaks. `bottom` and `top`, in degrees, override the estimate."""
    counts = _compute_histogram(spherical)
    ends = measure_view(counts)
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
    is_valid = (spherical.range > 0) & (ring >= 0) & (ring < _MAX_RINGS)
    ring, elevation = ring[is_valid], spherical.elevation[is_valid].astype(np.float64)
    sums = np.array([np.bincount(ring, weights) for weights in (None, elevation, elevation**2)])
    count, total, squares = sums[:, sums[0] > 0]
    means = total / count
    variances, means = np.abs(squares / count - means * means), np.array(sorted({*means.tolist()}))
    if len(means) < _MIN_BEAMS:
        return None
    is_distinct = median(np.sqrt(variances).tolist()) < median((means[1:] - means[:-1]).tolist())
    return np.degrees(means) if is_distinct else None


def _find_elevation_peaks(counts: np.ndarray) -> np.ndarray | None:
    # Runs of bins that reach a tenth of the maximum around them.
    is_peak = (counts > 2) & (counts > 0.1 * maximum_filter1d(counts, 13))
    starts, ends = np.flatnonzero(np.diff(is_peak, prepend=False, append=False)).reshape(-1, 2).T
    sums = np.pad(np.cumsum([counts, counts * BIN_ELEVATIONS], axis=1), [(0, 0), (1, 0)])
    runs = np.array([starts, ends, *(sums[:, ends] - sums[:, starts])])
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
    positions = spherical.elevation[spherical.range > 0] * f32(ELEVATION_BIN_COUNT / math.pi)
    bins = (positions + f32(ELEVATION_BIN_COUNT / 2)).astype(np.intp)
    return np.bincount(bins.clip(0, ELEVATION_BIN_COUNT - 1), minlength=ELEVATION_BIN_COUNT)
