"""Decides which tracks move, and which are reported as objects."""

import math
from typing import Any

import numpy as np

from lidarseg_ros.model.class_table import OTHER, VEHICLE
from lidarseg_ros.objects.boxes import get_box_distance, orient_size
from lidarseg_ros.objects.parameters import TRACKING
from lidarseg_ros.runtime.jit import inner_kernel, kernel

_PERSON_HEIGHT, _MAX_BOTTOM, _MAX_LENGTH = 1.7, 2.0, 3.0  # metres
# Logistic regressions on `_compute_features`, for vehicles and people; see docs/tracking.md.
_FEATURE_WEIGHTS = np.array(
    [
        [-8.22, 0.69, 2.91, 2.52, -0.89, 0.06, -0.18],
        [-4.73, 0.51, 2.69, 2.24, -2.11, -2.77, -1.49],
    ]
)
# Metres, for a model without road users' classes: the limits of the length and of the height, and
# the largest width, of a person, a car and a lorry. Each must reach down to `_MAX_STANDING_BOTTOM`.
_ROAD_USER_SIZES = (0.15, 1.2, 1.0, 2.2, 1.2), (1.2, 6.5, 1.0, 2.4, 2.6), (5.0, 19.0, 2.4, 4.3, 3.0)
_MAX_STANDING_BOTTOM = 0.8


@inner_kernel
def _compute_features(group: Any, extent: complex, probability: float) -> tuple[float, ...]:
    """`probability` is the mean of the labels. A part of a pole or a bush has a low purity."""
    log_area = math.log(group.point_count * (abs(group.centroid) + 1) * (abs(group.centroid) + 1))
    bottom, length = min(max(group.bottom, 0.0), _MAX_BOTTOM), max(extent.real, extent.imag)
    height_error = abs(group.top - _PERSON_HEIGHT)
    return 1.0, log_area, probability, group.purity, bottom, height_error, min(length, _MAX_LENGTH)


@inner_kernel
def _has_road_user_size(extent: complex, top: float) -> bool:
    length, width = max(extent.real, extent.imag), min(extent.real, extent.imag)
    for min_length, max_length, min_top, max_top, max_width in _ROAD_USER_SIZES:
        if min_length < length < max_length and min_top < top < max_top and width < max_width:
            return True
    return False


@kernel
def update_confidence(
    tracks: np.ndarray,
    groups: np.ndarray,
    road_user_votes: np.ndarray,
    classes: np.ndarray,
    is_geometric: bool,
) -> None:
    """Average the probability that each of the detections `groups` is a road user.

    If `is_geometric`, the size stands in for the labels.
    """
    for i in range(len(tracks)):
        track, group = tracks[i], groups[i]
        is_candidate = classes[group.class_index].kind > OTHER
        probability = road_user_votes[i] / group.point_count
        if is_geometric and group.bottom < _MAX_STANDING_BOTTOM:
            is_candidate, probability = _has_road_user_size(track.extent, track.top), 1.0
        logit, weights = 0.0, _FEATURE_WEIGHTS[int(classes[track.class_index].is_person)]
        for index, feature in enumerate(_compute_features(group, track.extent, probability)):
            logit += weights[index] * feature
        score = is_candidate / (1 + math.exp(-logit))
        gain = max(1 - math.exp(-track.unseen_time / TRACKING.confidence_time), 1 / track.hit_count)
        track.confidence += gain * (score - track.confidence)


@kernel
def update_states(
    tracks: np.ndarray,
    groups: np.ndarray,
    vacated_fractions: np.ndarray,
    classes: np.ndarray,
    is_first_scan: bool,
    is_geometric: bool,
) -> None:
    """Set `moving` and `is_reported`, each with hysteresis, and mark the tracks as seen.

    A track moves if it has a speed and violates free space: its points are where earlier rays
    passed, or `vacated_fractions` of its earlier points are where rays pass now.
    """
    for i in range(len(tracks)):
        track, group = tracks[i], groups[i]
        entered_fraction = group.free_count / (group.point_count + TRACKING.evidence_prior_count)
        track.evidence_weight *= math.exp(-track.unseen_time / TRACKING.evidence_time)
        track.evidence_weight += group.point_count
        evidence, gain = track.motion_evidence, group.point_count / track.evidence_weight
        evidence += gain * (max(entered_fraction, vacated_fractions[i]) - evidence)
        track.motion_evidence, track.unseen_time = evidence, 0.0

        threshold = TRACKING.stop_confidence if track.is_reported else TRACKING.start_confidence
        if track.hit_count == 1 and not is_first_scan:
            threshold = TRACKING.instant_confidence
        has_class = is_geometric or classes[track.class_index].kind > OTHER
        is_road_user = has_class and track.confidence > threshold

        is_ego_fixture = (
            abs(group.centroid) < TRACKING.fixture_radius
            and group.bottom > TRACKING.min_fixture_bottom
            and group.point_count < TRACKING.max_fixture_points
            and not classes[group.class_index].is_person
        )
        is_road_user = is_road_user and not is_ego_fixture

        speed = abs(track.velocity)
        deficit = max(1 - track.confidence / TRACKING.start_confidence, 0.0)
        evidence /= 1 + (TRACKING.unlabelled_evidence_scale - 1) * deficit
        if track.top < TRACKING.min_moving_top or is_ego_fixture:
            track.moving = False
        elif track.moving:
            track.moving = speed > TRACKING.stop_speed and evidence > TRACKING.stop_evidence
        elif is_road_user or (
            track.hit_count >= TRACKING.min_unlabelled_hits
            and group.point_count >= TRACKING.min_unlabelled_points
        ):
            track.moving = speed > TRACKING.start_speed and evidence > TRACKING.start_evidence
        track.is_reported = is_road_user or track.moving


@kernel
def suppress_impossible_boxes(tracks: np.ndarray, classes: np.ndarray) -> None:
    """Withdraw the boxes of vehicles and unlabelled objects that are in occupied space.

    One around the sensor is a room, or the ego vehicle. Of two vehicles that overlap, the one with
    the smaller detection is a fragment that was completed into the other.
    """
    for track in tracks:
        kind = classes[track.class_index].kind
        if kind <= VEHICLE and get_box_distance(0j, track.centre, track.axis, track.size) < 0:
            track.is_reported = track.moving = False
        for other in tracks[: len(tracks) if track.is_reported and kind == VEHICLE else 0]:
            is_vehicle = other.is_reported and classes[other.class_index].kind == VEHICLE
            is_larger = other.weight > track.weight and other.unseen_time <= track.unseen_time
            may_be_part = other.moving or not track.moving
            if is_vehicle and is_larger and may_be_part and _is_fragment(track, other):
                track.is_reported = False


@inner_kernel
def _is_fragment(track: Any, other: Any) -> bool:
    """Return whether `track` overlaps the box of `other`, or is a few points at its border."""
    distance = get_box_distance(track.centroid, other.centre, other.axis, other.size)
    if (
        distance < TRACKING.max_fragment_distance
        and track.weight < TRACKING.max_fragment_share * other.weight
    ):
        return True
    offset, turn = (
        (track.centre - other.centre) * other.axis.conjugate(),
        track.axis * other.axis.conjugate(),
    )
    size = orient_size((track.size.real, track.size.imag), abs(turn.imag) > abs(turn.real))
    along = ((size.real + other.size.real) / 2 - abs(offset.real)) / size.real
    across = ((size.imag + other.size.imag) / 2 - abs(offset.imag)) / size.imag
    return min(max(along, 0.0), 1.0) * min(max(across, 0.0), 1.0) > TRACKING.max_overlap
