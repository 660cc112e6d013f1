"""Structured and organised arrays as the input of `Segmenter`."""

import numpy as np
import pytest

from lidarseg_ros import LidarsegError
from lidarseg_ros.inputs import validate_scan

POINTS = np.arange(1, 49, dtype=np.float32).reshape(12, 4)
RING, TIMES = np.arange(12) % 3, np.arange(12) * 1000
OUSTER = {
    "names": ["x", "y", "z", "intensity", "t", "ring"],
    "formats": ["f4", "f4", "f4", "f4", "u4", "u2"],
    "offsets": [0, 4, 8, 16, 20, 26],
    "itemsize": 48,
}


def build_records(points, dtype=OUSTER):
    records = np.zeros(len(points), dtype)
    for name, values in zip(OUSTER["names"], points.T, strict=False):
        records[name] = values
    return records


@pytest.mark.parametrize("shape", [(12,), (3, 4)])
@pytest.mark.parametrize("byte_order", "<>")
def test_fields_give_points_ring_and_times(shape, byte_order):
    records = build_records(POINTS, np.dtype(OUSTER).newbyteorder(byte_order))
    records["ring"], records["t"] = RING, TIMES
    scan = validate_scan(records.reshape(shape))
    for actual, expected in [(scan.points, POINTS), (scan.ring, RING), (scan.times, TIMES)]:
        np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(validate_scan(records, ring=RING + 1).ring, RING + 1)
    np.testing.assert_array_equal(validate_scan(records[::-2]).points, POINTS[::-2])


def test_organised_array_is_flattened_by_rows_with_its_ring():
    scan = validate_scan(POINTS.reshape(3, 4, 4), ring=RING.reshape(3, 4), times=TIMES)
    for actual, expected in [(scan.points, POINTS), (scan.ring, RING), (scan.times, TIMES)]:
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("points", "cause"),
    [
        (np.zeros(3, [("x", "f4"), ("y", "f4")]), "no field z"),
        (np.full(3, "a", [(axis, "U4") for axis in "xyz"]), "points: "),
        (np.zeros((2, 3, 5)), r"not \(2, 3, 5\)"),
        (np.broadcast_to(np.float32(0), (3000, 3000, 4)), "over the limit"),
    ],
)
def test_unusable_array_is_rejected(points, cause):
    with pytest.raises(LidarsegError, match=cause):
        validate_scan(points)


def test_segmenter_labels_records_like_their_columns(segmenter, simulated):
    points = simulated[0].points[::4]
    expected = segmenter(points).label
    segmenter.reset()
    records = build_records(points)[["x", "y", "z", "intensity"]]
    np.testing.assert_array_equal(segmenter(records).label, expected)
