"""Decides which tracks move, and which are reported as objects."""

import math

import numpy as np

from lidarseg_ros.model.class_table import OTHER, VEHICLE
from lidarseg_ros.objects.boxes import get_box_distance
from lidarseg_ros.runtime.jit import inner_kernel, kernel

_START_SPEED, _STOP_SPEED = 0.6, 0.4  # m/s
_START_EVIDENCE, _STOP_EVIDENCE = 0.12, 0.04  # fractions of the points that violate free space
_UNLABELLED_EVIDENCE_SCALE = 2.5  # of those thresholds, at a confidence of 0
_MIN_UNLABELLED_HITS, _MIN_UNLABELLED_POINTS = 3, 4
_EVIDENCE_TIME, _CONFIDENCE_TIME = 0.3, 0.5  # seconds; time constants of exponential means
_EVIDENCE_PRIOR_COUNT = 2.5  # points; keeps a few stray ones from being a large fraction
# The confidence from which a track is reported: at its first detection, and later.
_INSTANT_CONFIDENCE, _START_CONFIDENCE = 0.7, 0.4
_STOP_CONFIDENCE = 0.25
_PERSON_CONFIDENCE_SCALE = 0.75  # of those; the network is less sure of true people than of cars
_HALF_CONFIDENCE_COUNT = 2  # points
# Metres. A score rises linearly from 0 to 1 between the two values of each pair.
_SPAN_RAMP, _TOP_RAMP = (-0.3, 0.7), (0.0, 0.9)  # the points' vertical extent, and their top
_SHORT_PERSON_RAMP, _TALL_PERSON_RAMP = (0.4, 1.2), (2.6, 2.1)
_MIN_MOVING_TOP = 0.3  # metres; lower detections are ground next to a moving object
# A mirror or an antenna of the ego vehicle: near the sensor, off the ground, and far too small.
_FIXTURE_RADIUS, _MIN_FIXTURE_BOTTOM, _MAX_FIXTURE_POINTS = 2.8, 0.5, 25
# Metres, for a model without road users' classes: the limits of the length and of the height, and
# the largest width, of a person, a car and a lorry. Each must reach down to `_MAX_STANDING_BOTTOM`.
_ROAD_USER_SIZES = (0.15, 1.2, 1.0, 2.2, 1.2), (1.2, 6.5, 1.0, 2.4, 2.6), (5.0, 19.0, 2.4, 4.3, 3.0)
_MAX_STANDING_BOTTOM = 0.8


@inner_kernel
def _apply_ramp(value: float, ramp: tuple[float, float]) -> float:
    return min(max((value - ramp[0]) / (ramp[1] - ramp[0]), 0.0), 1.0)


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
    """Average how much the detections `groups` look like road users.

    A "person" that is part of a pole or a bush has a low purity: most of its segment of the range
    image has other labels. If `is_geometric`, the size stands in for the labels.
    """
    for i in range(len(tracks)):
        track, group = tracks[i], groups[i]
        votes = road_user_votes[i]
        if is_geometric and group.bottom < _MAX_STANDING_BOTTOM:
            votes = group.point_count * _has_road_user_size(track.extent, track.top)
        score = votes / (group.point_count + _HALF_CONFIDENCE_COUNT)
        score *= math.sqrt(group.purity) * _apply_ramp(group.top - group.bottom, _SPAN_RAMP)
        if classes[track.class_index].is_person:
            score *= _apply_ramp(group.top, _SHORT_PERSON_RAMP)
            score *= _apply_ramp(group.top, _TALL_PERSON_RAMP)
        else:
            score *= _apply_ramp(group.top, _TOP_RAMP)
        gain = max(1 - math.exp(-track.unseen_time / _CONFIDENCE_TIME), 1 / track.hit_count)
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
        entered_fraction = group.free_count / (group.point_count + _EVIDENCE_PRIOR_COUNT)
        track.evidence_weight *= math.exp(-track.unseen_time / _EVIDENCE_TIME)
        track.evidence_weight += group.point_count
        evidence, gain = track.motion_evidence, group.point_count / track.evidence_weight
        evidence += gain * (max(entered_fraction, vacated_fractions[i]) - evidence)
        track.motion_evidence, track.unseen_time = evidence, 0.0

        threshold = _STOP_CONFIDENCE if track.is_reported else _START_CONFIDENCE
        if track.hit_count == 1 and not is_first_scan:
            threshold = _INSTANT_CONFIDENCE
        if classes[track.class_index].is_person:
            threshold *= _PERSON_CONFIDENCE_SCALE
        has_class = is_geometric or classes[track.class_index].kind > OTHER
        is_road_user = has_class and track.confidence > threshold

        is_ego_fixture = (
            abs(group.centroid) < _FIXTURE_RADIUS
            and group.bottom > _MIN_FIXTURE_BOTTOM
            and group.point_count < _MAX_FIXTURE_POINTS
            and not classes[group.class_index].is_person
        )
        is_road_user = is_road_user and not is_ego_fixture

        speed = abs(track.velocity)
        deficit = max(1 - track.confidence / _START_CONFIDENCE, 0.0)
        evidence /= 1 + (_UNLABELLED_EVIDENCE_SCALE - 1) * deficit
        if track.top < _MIN_MOVING_TOP or is_ego_fixture:
            track.moving = False
        elif track.moving:
            track.moving = speed > _STOP_SPEED and evidence > _STOP_EVIDENCE
        elif is_road_user or (
            track.hit_count >= _MIN_UNLABELLED_HITS and group.point_count >= _MIN_UNLABELLED_POINTS
        ):
            track.moving = speed > _START_SPEED and evidence > _START_EVIDENCE
        track.is_reported = is_road_user or track.moving


@kernel
def suppress_enclosing_boxes(tracks: np.ndarray, classes: np.ndarray) -> None:
    """A vehicle or an unlabelled object around the sensor is a room, or the ego vehicle."""
    for track in tracks:
        is_around = get_box_distance(0j, track.centre, track.axis, track.size) < 0
        if is_around and classes[track.class_index].kind <= VEHICLE:
            track.is_reported = track.moving = False
