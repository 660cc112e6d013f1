"""Assignment of detections to predicted tracks."""

import math

import numpy as np
from scipy.optimize import linear_sum_assignment

from lidarseg_ros.model.class_table import VEHICLE
from lidarseg_ros.objects.boxes import get_box_distance
from lidarseg_ros.objects.parameters import TRACKING
from lidarseg_ros.runtime.jit import kernel


def associate_detections(
    groups: np.ndarray, tracks: np.ndarray, classes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the matched detections in `groups`, and those of their tracks."""
    costs = np.full((len(groups), len(tracks)), TRACKING.max_cost)
    _compute_costs(groups, tracks, classes, costs)
    rows, columns = linear_sum_assignment(costs)
    is_match = costs[rows, columns] < TRACKING.max_cost
    return rows[is_match], columns[is_match]


@kernel
def _compute_costs(
    groups: np.ndarray, tracks: np.ndarray, classes: np.ndarray, costs: np.ndarray
) -> None:
    """Lower `costs` for the pairs that are within the track's gate."""
    for column in range(len(tracks)):
        track, kind = tracks[column], classes[tracks[column].class_index].kind
        sigma = math.sqrt(max(track.position_variance[0], track.position_variance[1]))
        gate = min(TRACKING.min_gate + TRACKING.gate_sigmas * sigma, TRACKING.max_gate)
        for row in range(len(groups)):
            group, group_kind = groups[row], classes[groups[row].class_index].kind
            distance = abs(group.centroid - track.centroid - track.displacement)
            outside = get_box_distance(group.centroid, track.centre, track.axis, track.size)
            if min(distance, outside) > gate:
                continue
            is_incompatible = min(kind, group_kind) == VEHICLE and kind != group_kind
            if is_incompatible and distance > 2 * TRACKING.min_gate:
                continue
            cost = (
                distance / (gate + max(track.size.real, track.size.imag) / 2)
                + TRACKING.size_cost * abs(math.log(group.weight / track.weight))
                + TRACKING.category_cost * (group_kind != kind)
                + TRACKING.gate_cost * math.log(gate / TRACKING.min_gate)
                + TRACKING.tentative_cost * (track.id == 0)
            )
            costs[row, column] = min(cost, TRACKING.max_cost)
