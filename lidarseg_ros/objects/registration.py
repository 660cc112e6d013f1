"""The displacement of an object between two scans, from the shape of its points.

A centroid shifts when the viewpoint or an occlusion changes. So the cells' weights are projected
on the box's two axes, and each of these profiles is cross-correlated with the previous scan's.
"""

import math

import numpy as np

from lidarseg_ros.objects.clustering import WEIGHT, X, Y
from lidarseg_ros.objects.parameters import TRACKING
from lidarseg_ros.runtime.jit import kernel

BIN_COUNT, _BIN_SIZE = 192, 0.1  # metres
_MAX_SHIFT = 25  # bins


def register_detections(tracks: np.ndarray, groups: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Compare detection i with the last one of `tracks[i]`, and replace that track's `profiles`.

    Return (D, 2, 2): along each axis, the measured minus the predicted displacement in metres,
    and the measurement's variance. The prediction selects among the correlation's maxima.
    """
    profiles = np.zeros((len(tracks), 2, BIN_COUNT), np.float32)
    _build_profiles(tracks, groups, cells, profiles)
    profiles = np.sqrt(profiles * np.sqrt(profiles))  # or one dense face outweighs the outline
    profiles /= np.sqrt(np.einsum("ijk,ijk->ij", profiles, profiles) + 1e-9)[..., None]
    innovations = np.zeros((len(tracks), 2, 2))
    _correlate_profiles(tracks, groups, profiles, np.empty(2 * _MAX_SHIFT + 1), innovations)
    tracks["profiles"] = profiles
    return innovations


@kernel
def _build_profiles(
    tracks: np.ndarray, groups: np.ndarray, cells: np.ndarray, profiles: np.ndarray
) -> None:
    """Spread each cell's weight with a quadratic B-spline. The centroid is in the middle."""
    for k in range(len(groups)):
        group, axis = groups[k], tracks[k].axis
        for i in range(group.start, group.stop):
            x, y = cells[i, X] - group.centroid.real, cells[i, Y] - group.centroid.imag
            for side in range(2):
                position = (axis.real * x + axis.imag * y) / _BIN_SIZE + BIN_COUNT / 2
                x, y = y, -x
                if 1 <= position < BIN_COUNT - 1:
                    index = int(position)
                    fraction, weight = position - index, cells[i, WEIGHT]
                    profiles[k, side, index - 1] += weight * (1 - fraction) * (1 - fraction) / 2
                    profiles[k, side, index] += weight * (0.5 + fraction * (1 - fraction))
                    profiles[k, side, index + 1] += weight * fraction * fraction / 2


@kernel
def _correlate_profiles(
    tracks: np.ndarray,
    groups: np.ndarray,
    profiles: np.ndarray,
    scores: np.ndarray,
    innovations: np.ndarray,
) -> None:
    for k in range(len(tracks)):
        track = tracks[k]
        offset = (track.centroid + track.displacement - groups[k].centroid) * track.axis.conjugate()
        for side in range(2 if track.hit_count else 0):
            for index in range(len(scores)):
                scores[index] = 0
            for i in range(_MAX_SHIFT, BIN_COUNT - _MAX_SHIFT):
                weight = TRACKING.sharpness * track.profiles[side, i]
                for index in range(len(scores) if weight > 0 else 0):
                    scores[index] += weight * profiles[k, side, np.uint32(i - _MAX_SHIFT + index)]
            expected = offset.imag if side else offset.real
            variance = track.position_variance[side] + TRACKING.min_prior_variance
            best, best_score = 1, -math.inf
            for index in range(1, len(scores) - 1):
                error = (index - _MAX_SHIFT) * _BIN_SIZE - expected
                score = scores[index] - error * error / (2 * variance)
                if score > best_score:
                    best, best_score = index, score
            # A parabola gives the maximum between bins; a flat or low one is uncertain.
            curvature = max(2 * scores[best] - scores[best - 1] - scores[best + 1], 0.01)
            fraction = min(max((scores[best + 1] - scores[best - 1]) / (2 * curvature), -1.0), 1.0)
            innovations[k, side, 0] = (best - _MAX_SHIFT + fraction) * _BIN_SIZE - expected
            innovations[k, side, 1] = (
                _BIN_SIZE**2 / curvature * (1 + TRACKING.sharpness - scores[best])
            )
