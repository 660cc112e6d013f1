"""The class prior of a room, which a network that is trained on streets lacks."""

import numpy as np

from lidarseg_ros.model.class_table import NOISE, VEHICLE, ClassTable
from lidarseg_ros.scan_data import ScanData

_MAX_ROOM_RANGE, _MAX_OUTSIDE_SHARE = 12.0, 0.03  # metres, and the share of returns beyond them
_MIN_UPWARD_SHARE = 0.25  # of the returns; on a street, few are above the sensor
_EXCLUDED_LOGIT = -30.0  # added to those of the classes that are ruled out
_STRIDE = 7  # pixels between samples


def apply_room_prior(scan: ScanData, table: ClassTable) -> None:
    """Rule out cars, lorries, buses and precipitation if near walls enclose the view."""
    ranges, z = scan.image.range[::_STRIDE], scan.image.points[::_STRIDE, 2]
    return_count = np.count_nonzero(ranges)
    if (
        np.count_nonzero(ranges > _MAX_ROOM_RANGE) < _MAX_OUTSIDE_SHARE * return_count
        and np.count_nonzero(z > 0) > _MIN_UPWARD_SHARE * return_count
    ):
        rows = table.rows[: len(scan.logits)]
        scan.logits[(rows["kind"] == VEHICLE) | (rows["category"] == NOISE)] += _EXCLUDED_LOGIT
