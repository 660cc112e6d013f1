"""The class prior of a room, which a network that is trained on streets lacks."""

import numpy as np

from lidarseg_ros.model.class_table import VEHICLE, ClassTable
from lidarseg_ros.scan_data import ScanData

_MAX_ROOM_RANGE, _MAX_OUTSIDE_SHARE = 12.0, 0.03  # metres, and the share of returns beyond them
_MIN_UPWARD_SHARE = 0.25  # of the returns; on a street, few are above the sensor
_VEHICLE_LOGIT = -30.0  # added to those of the vehicles
_STRIDE = 7  # pixels between samples


def apply_room_prior(scan: ScanData, table: ClassTable) -> None:
    """Rule out cars, lorries and buses if near walls enclose the view."""
    ranges, z = scan.image.range[::_STRIDE], scan.image.points[::_STRIDE, 2]
    return_count = np.count_nonzero(ranges)
    if (
        np.count_nonzero(ranges > _MAX_ROOM_RANGE) < _MAX_OUTSIDE_SHARE * return_count
        and np.count_nonzero(z > 0) > _MIN_UPWARD_SHARE * return_count
    ):
        scan.logits[table.rows["kind"][: len(scan.logits)] == VEHICLE] += _VEHICLE_LOGIT
