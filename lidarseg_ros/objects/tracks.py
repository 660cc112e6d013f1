"""The state of the tracks, a structured array in the current level frame, and its filters.

The motion model is a constant-velocity Kalman filter along each of the box's two axes. Its
position measurement is the sum of the displacements from `registration`.
"""

import math

import numpy as np

from lidarseg_ros.model.class_table import OTHER, PEDESTRIAN, ClassTable
from lidarseg_ros.objects.boxes import (
    complete_interval,
    infer_transposition,
    is_width_too_large,
    measure_bounds,
    orient_size,
)
from lidarseg_ros.objects.detection import Detections
from lidarseg_ros.objects.parameters import TRACKING
from lidarseg_ros.objects.registration import BIN_COUNT, register_detections
from lidarseg_ros.runtime.jit import inner_kernel, kernel

TRACK_DTYPE = np.dtype(  # in metres and seconds; see `boxes` for the conventions
    [
        ("key", np.int64),  # unique, also among tracks that have no id
        ("id", np.int64),  # 0 until the track is first reported
        ("hit_count", np.int64),  # scans with a detection
        ("unseen_time", np.float64),  # since the last detection
        ("class_index", np.int64),
        ("probability", np.float64),  # of that class
        ("vote_total", np.float64),  # what its votes would sum to if every probability were 1
        ("centre", np.complex128),
        ("axis", np.complex128),
        ("extent", np.complex128),  # the decaying maximum of the detections' extents
        ("size", np.complex128),  # `extent`, completed by the class's size
        ("is_transposed", np.bool_),  # the length is along the normal of `axis`
        ("shape_weight", np.float64),  # the decaying sum of the detections' weights
        ("is_anchored", np.bool_),  # it stands, so its box is the mean over its detections
        ("ground_z", np.float64),
        ("top", np.float64),  # above the ground
        ("weight", np.float64),  # of the last detection, like `centroid` and `profiles`
        ("centroid", np.complex128),
        ("displacement", np.complex128),  # the filtered position minus the last measured one
        ("velocity", np.complex128),
        ("position_variance", np.float64, (2,)),  # along each axis, like the next two
        ("covariance", np.float64, (2,)),
        ("velocity_variance", np.float64, (2,)),
        ("motion_evidence", np.float64),  # this and the next four are set by `evidence`
        ("evidence_weight", np.float64),  # the decaying sum of the point counts behind it
        ("moving", np.bool_),
        ("confidence", np.float64),
        ("is_reported", np.bool_),
        ("profiles", np.float32, (2, BIN_COUNT)),
    ],
    align=True,
)


@kernel
def predict_tracks(
    tracks: np.ndarray, classes: np.ndarray, step: np.ndarray, period: float
) -> None:
    """Advance `tracks` by `period` seconds. `step` (4, 4) is from the previous level frame."""
    rotation = complex(step[0, 0] + step[1, 1], step[1, 0] - step[0, 1])
    rotation *= 1 / max(abs(rotation), 1e-9)
    for track in tracks:
        x, y, z = track.centre.real, track.centre.imag, track.ground_z + track.top / 2
        centre = complex(
            step[0, 0] * x + step[0, 1] * y + step[0, 2] * z + step[0, 3],
            step[1, 0] * x + step[1, 1] * y + step[1, 2] * z + step[1, 3],
        )
        track.ground_z += step[2, 0] * x + step[2, 1] * y + step[2, 3]
        track.centroid = centre + (track.centroid - track.centre) * rotation
        track.axis *= rotation
        # The velocity of a static track is noise, which must not move it while it is occluded.
        track.velocity *= rotation if track.moving or track.unseen_time == 0 else 0j
        track.centre = centre if track.is_anchored else centre + track.velocity * period
        track.displacement = track.displacement * rotation + track.velocity * period
        track.unseen_time += period
        noise = classes[track.class_index].acceleration_density * period
        for side in range(2):
            covariance, variance = track.covariance[side], track.velocity_variance[side]
            track.position_variance[side] += period * (
                2 * covariance + period * (variance + noise / 3)
            )
            track.covariance[side] += period * (variance + noise / 2)
            track.velocity_variance[side] += noise


def compute_moving_boxes(tracks: np.ndarray, level_from_rays: np.ndarray) -> np.ndarray:
    """Return (B, 3, 4) float32: for moving tracks, the map from the ray frame to a unit box."""
    indices, boxes = np.flatnonzero(tracks["moving"]), []
    for track in tracks[
        indices[tracks["confidence"][indices].argsort()[: TRACKING.max_search_boxes]]
    ]:
        axis, centre = track["axis"], track["centre"] * track["axis"].conjugate()
        half_size = np.array([[track["size"].real], [track["size"].imag], [track["top"]]]) / 2
        rows = [
            [axis.real, axis.imag, 0, -centre.real],
            [-axis.imag, axis.real, 0, -centre.imag],
            [0, 0, 1, -track["ground_z"] - track["top"] / 2],
        ]
        boxes.append(rows @ level_from_rays / (half_size + TRACKING.search_margin))
    return np.array(boxes, np.float32).reshape(-1, 3, 4)


def correct_tracks(
    tracks: np.ndarray, votes: np.ndarray, detections: Detections, table: ClassTable
) -> None:
    """Update `tracks[i]` and its class `votes[i]` with detection i. Zeros start a new track."""
    groups = detections.groups
    # A scan's vote grows as the root of its point count, since the points' errors are correlated.
    decay = np.exp(tracks["unseen_time"] / -TRACKING.vote_time)
    weight = np.sqrt(groups["point_count"])
    votes *= decay[:, None]
    votes += detections.votes / weight[:, None]
    is_driving = tracks["moving"] & (np.abs(tracks["velocity"]) > TRACKING.min_heading_speed)
    for i in np.flatnonzero(is_driving & (table.rows["kind"][groups["class_index"]] == OTHER)):
        if (
            abs(tracks["extent"][i]) > TRACKING.min_vehicle_diagonal
        ):  # a vehicle, whatever its labels
            votes[i, table.generic_vehicle] += TRACKING.motion_vote * weight[i]
    tracks["vote_total"] = tracks["vote_total"] * decay + weight
    tracks["class_index"] = classes = table.select_classes(votes)
    tracks["probability"] = np.minimum(
        votes[np.arange(len(votes)), classes] / tracks["vote_total"], 1
    )

    _update_axes(tracks, groups, table.rows)
    _update_motion(tracks, register_detections(tracks, groups, detections.cells), table.rows)
    _update_boxes(tracks, groups, detections.cells, table.rows)


@kernel
def _update_axes(tracks: np.ndarray, groups: np.ndarray, classes: np.ndarray) -> None:
    """Turn each axis towards the fitted one and the velocity, modulo 90 degrees."""
    for i in range(len(tracks)):
        track, group = tracks[i], groups[i]
        if track.hit_count == 0:
            track.axis = group.axis
        elif classes[track.class_index].kind != PEDESTRIAN:
            fitted, speed = group.axis * track.axis.conjugate(), abs(track.velocity)
            target = fitted * fitted * fitted * fitted
            if track.moving and speed > TRACKING.min_heading_speed:
                heading = track.velocity * track.axis.conjugate() * (1 / speed)
                target += heading * heading * heading * heading * TRACKING.heading_weight
            past_weight = track.shape_weight if track.is_anchored else track.weight
            target = target * group.weight + past_weight
            angle = math.atan2(target.imag, target.real) / 4
            track.axis *= complex(math.cos(angle), math.sin(angle))


@kernel
def _update_motion(tracks: np.ndarray, innovations: np.ndarray, classes: np.ndarray) -> None:
    for i in range(len(tracks)):
        track = tracks[i]
        track.displacement = 0j
        for side in range(2):
            if track.hit_count == 0:
                sigma = classes[track.class_index].speed_sigma
                track.position_variance[side] = 4 * TRACKING.min_measurement_variance
                track.velocity_variance[side] = sigma * sigma
                continue
            error, direction = innovations[i, side, 0], track.axis * 1j if side else track.axis
            noise = (
                TRACKING.min_measurement_variance
                + TRACKING.measurement_scale * innovations[i, side, 1]
            )
            variance, covariance = track.position_variance[side], track.covariance[side]
            total = max(variance + noise, error * error / TRACKING.max_innovation_sigmas**2)
            if not track.is_anchored:
                track.centre += direction * (error * variance / total)
            track.displacement += direction * (error * (variance / total - 1))
            track.velocity += direction * (error * covariance / total)
            track.velocity_variance[side] -= covariance * covariance / total
            track.covariance[side] *= 1 - variance / total
            track.position_variance[side] *= 1 - variance / total


@kernel
def _update_boxes(
    tracks: np.ndarray, groups: np.ndarray, cells: np.ndarray, classes: np.ndarray
) -> None:
    for i in range(len(tracks)):
        track, group, prior = tracks[i], groups[i], classes[tracks[i].class_index]
        lower, upper = measure_bounds(cells[group.start : group.stop], track.axis)
        seen, limit = upper - lower, orient_size(prior.max_size, track.is_transposed)
        decay = math.exp(-track.unseen_time / TRACKING.extent_time)
        past = track.extent * (decay if prior.kind != PEDESTRIAN else 0.0)
        extent = complex(
            max(seen.real, min(past.real, limit.real)), max(seen.imag, min(past.imag, limit.imag))
        )
        is_transposed = track.is_transposed
        if track.hit_count == 0:
            is_transposed = infer_transposition(extent, lower + upper, prior.min_size[1])
        elif is_width_too_large(extent, is_transposed, prior.min_size[1]):
            is_transposed = not is_transposed
        if track.moving and abs(track.velocity) > TRACKING.min_heading_speed:
            velocity = track.velocity * track.axis.conjugate()
            is_transposed = abs(velocity.imag) > abs(velocity.real)
        size = orient_size(prior.min_size, is_transposed)
        size = complex(max(size.real, extent.real), max(size.imag, extent.imag))

        growth = max(seen.real - track.size.real, seen.imag - track.size.imag)
        is_reset = track.hit_count == 0 or is_transposed != track.is_transposed
        is_reset |= growth > TRACKING.max_gradual_growth
        centre, known = track.centre * track.axis.conjugate(), 0j if is_reset else extent
        fitted = track.axis * complex(
            _update_centre(centre.real, lower.real, upper.real, known.real, size.real),
            _update_centre(centre.imag, lower.imag, upper.imag, known.imag, size.imag),
        )
        speed, sigma = (
            abs(track.velocity),
            math.sqrt(max(track.velocity_variance[0], track.velocity_variance[1])),
        )
        is_standing = speed < TRACKING.max_anchored_speed + TRACKING.max_anchored_sigmas * sigma
        is_standing |= (
            track.hit_count > 1 and track.motion_evidence < TRACKING.min_unanchored_evidence
        )
        track.is_anchored = is_standing and not track.moving and prior.kind != PEDESTRIAN
        track.shape_weight *= math.exp(-track.unseen_time / TRACKING.shape_time) * track.is_anchored
        track.shape_weight += group.weight
        gain = 1.0 if is_reset else group.weight / track.shape_weight
        track.centre += gain * (fitted - track.centre)
        track.size += gain * (size - track.size)
        track.extent, track.is_transposed = extent, is_transposed
        track.top, track.ground_z = max(group.top, track.top * decay), group.ground_z
        track.weight, track.centroid = group.weight, group.centroid
        track.hit_count += 1


@inner_kernel
def _update_centre(centre: float, lower: float, upper: float, extent: float, size: float) -> float:
    """A view of only a part of `extent` moves `centre` just as far as contains the bounds."""
    fraction = min((upper - lower + 0.1) / (extent + 0.1), 1.0)
    centre += math.pow(fraction, 4.0) * (complete_interval(lower, upper, size) - centre)
    return min(max(centre, upper - size / 2), lower + size / 2)
