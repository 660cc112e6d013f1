"""Assignment of detections to predicted tracks."""

import math

import numpy as np
from scipy.optimize import linear_sum_assignment

from lidarseg_ros.model.class_table import VEHICLE
from lidarseg_ros.objects.boxes import get_box_distance
from lidarseg_ros.runtime.jit import kernel

_MIN_GATE, _MAX_GATE = 0.5, 8.0  # metres from the predicted box or centroid
_GATE_SIGMAS = 2.5
_SIZE_COST, _CATEGORY_COST, _GATE_COST, _TENTATIVE_COST = 0.3, 0.5, 0.3, 0.3
_MAX_COST = 3.0


def associate_detections(
    groups: np.ndarray, tracks: np.ndarray, classes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the matched detections in `groups`, and those of their tracks."""
    costs = np.full((len(groups), len(tracks)), _MAX_COST)
    _compute_costs(groups, tracks, classes, costs)
    rows, columns = linear_sum_assignment(costs)
    is_match = costs[rows, columns] < _MAX_COST
    return rows[is_match], columns[is_match]


@kernel
def _compute_costs(
    groups: np.ndarray, tracks: np.ndarray, classes: np.ndarray, costs: np.ndarray
) -> None:
    """Lower `costs` for the pairs that are within the track's gate."""
    for column in range(len(tracks)):
        track, kind = tracks[column], classes[tracks[column].class_index].kind
        sigma = math.sqrt(max(track.position_variance[0], track.position_variance[1]))
        gate = min(_MIN_GATE + _GATE_SIGMAS * sigma, _MAX_GATE)
        for row in range(len(groups)):
            group, group_kind = groups[row], classes[groups[row].class_index].kind
            distance = abs(group.centroid - track.centroid - track.displacement)
            outside = get_box_distance(group.centroid, track.centre, track.axis, track.size)
            if min(distance, outside) > gate:
                continue
            is_incompatible = min(kind, group_kind) == VEHICLE and kind != group_kind
            if is_incompatible and distance > 2 * _MIN_GATE:
                continue
            cost = (
                distance / (gate + max(track.size.real, track.size.imag) / 2)
                + _SIZE_COST * abs(math.log(group.weight / track.weight))
                + _CATEGORY_COST * (group_kind != kind)
                + _GATE_COST * math.log(gate / _MIN_GATE)
                + _TENTATIVE_COST * (track.id == 0)
            )
            costs[row, column] = min(cost, _MAX_COST)
