"""One simulated scan in the layout of each driver, and malformed clouds."""

from typing import NamedTuple

import numpy as np

from lidarseg_ros.inputs import MAX_POINTS
from lidarseg_ros.io import pointcloud2
from lidarseg_ros.io.bags.translation import TYPES
from lidarseg_ros.io.bags.writer import BUILD
from lidarseg_ros.io.drivers import CLOUD
from lidarseg_ros.simulation.drive import drive
from lidarseg_ros.simulation.sensors import SENSORS

LABEL_FIELDS = "label", "probability", "rgb", "moving", "obstacle", "track_id", "height"
XYZ = "x:f4:0 y:f4:4 z:f4:8 "
DRIVERS = {  # the fields, and point_step
    "velodyne": (XYZ + "intensity:f4:12 ring:u2:16 time:f4:18", 22),
    "velodyne-old": (XYZ + "intensity:f4:16 ring:u2:20", 32),
    "ouster": (XYZ + "intensity:f4:16 t:u4:20 reflectivity:u2:24 ring:u2:26 range:u4:32", 48),
    "hesai": (XYZ + "intensity:f4:12 ring:u2:16 timestamp:f8:18", 26),
    "livox": (XYZ + "intensity:f4:12 tag:u1:16 line:u1:17 timestamp:f8:18", 26),
    "autoware": (XYZ + "intensity:u1:12 return_type:u1:13 channel:u2:14", 16),
    "autoware-long": (XYZ + "intensity:u1:12 channel:u2:14 azimuth:f4:16 time_stamp:u4:28", 32),
    "kitti2bag": (XYZ + "i:f4:12", 16),
    "doubles": ("z:f8:1 y:f8:9 x:f8:17 intensity:u2:25", 27),
    "labelled": (XYZ + "label:u2:12 rgb:f4:16 intensity:f4:20", 24),
    "bare": (XYZ, 12),
}


class Case(NamedTuple):
    cloud: object
    clean: np.ndarray | None  # the points that it should be labelled like; None if it is refused
    agreement: float = 0.97


def build_driver_cloud(points, driver, width=None, big_endian=False, padding=0, **overrides):
    description, step = DRIVERS[driver]
    names, dtypes, offsets = zip(*(field.split(":") for field in description.split()), strict=True)
    layout = {"names": names, "formats": dtypes, "offsets": [*map(int, offsets)], "itemsize": step}
    table, (x, y, z, intensity) = np.zeros(len(points), layout), np.nan_to_num(points, posinf=0).T
    ring = np.round(np.degrees(np.arctan2(z, np.hypot(x, y))) / 1.33 + 23).clip(0, 127)
    seconds = (np.arctan2(y, x) + np.pi) / (20 * np.pi)
    values = {
        **dict(zip("xyz", points.T, strict=False)),
        **dict.fromkeys(["intensity", "reflectivity"], intensity.round()),
        **dict.fromkeys(["ring", "channel"], ring),
        **dict.fromkeys(["t", "time_stamp"], 1e9 * seconds),
        "i": intensity / 255,
        "time": seconds - 0.1,
        "timestamp": (1.7e9 + seconds.astype(float)) * (1e9 if driver == "livox" else 1),
        "line": np.arange(len(points)) % 6,
        "label": 7,
    } | overrides
    for name in values.keys() & names:
        table[name] = values[name]
    cloud = BUILD.build_cloud(table, 0)
    cloud.width = width or len(points)
    cloud.height, cloud.is_bigendian = len(points) // cloud.width, big_endian
    rows = (table.byteswap() if big_endian else table).view(np.uint8).reshape(cloud.height, -1)
    cloud.data = np.pad(rows, [(0, 0), (0, padding)]).ravel()
    cloud.row_step = rows.shape[1] + padding
    return cloud


def _replace_attributes(cloud, **changes):
    vars(cloud).update(changes)
    return cloud


def build_cases():
    """Return the cases by name, which is also the frame id. Their stamps are 1 s, 2 s ..."""
    points = next(drive(SENSORS["hdl32"], 1, seed=5)).points
    points = points[: len(points) // 32 * 32]
    with_invalid = points.copy()
    with_invalid[0::150], with_invalid[50::150, :3], with_invalid[100::150, 0] = np.nan, 0, np.inf
    raised, rotated = points + np.float32([-1, 0, 1.8, 0]), points[:, [1, 0, 2, 3]] * [-1, 1, 1, 1]
    large = np.tile(next(drive(SENSORS["os1-128"], 1, seed=5)).points, (2, 1))
    few = points[:64]
    cases = {name: Case(build_driver_cloud(points, name), points) for name in DRIVERS} | {
        "bare": Case(build_driver_cloud(points, "bare"), points[:, :3]),
        "organised": Case(build_driver_cloud(with_invalid, "velodyne", width=32), with_invalid),
        "ouster-rows": Case(
            build_driver_cloud(with_invalid, "ouster", len(with_invalid) // 32, intensity=0),
            with_invalid,
        ),
        "raw-counts": Case(
            build_driver_cloud(points, "ouster", intensity=points[:, 3] ** 2 / 9, reflectivity=0),
            points,
        ),
        "vehicle-frame": Case(build_driver_cloud(raised, "autoware"), points, 0.9),
        "rotated": Case(build_driver_cloud(rotated, "hesai"), points, 0.9),
        "big-endian": Case(build_driver_cloud(points, "doubles", big_endian=True), points),
        "padded-rows": Case(build_driver_cloud(points, "hesai", width=32, padding=5), points),
        "whole-row-step": Case(
            _replace_attributes(c := build_driver_cloud(points, "hesai", 32), row_step=len(c.data)),
            points,
        ),
        "empty": Case(
            _replace_attributes(
                build_driver_cloud(few, "bare"), width=0, fields=[], point_step=0, data=np.uint8([])
            ),
            points[:0],
        ),
        "few": Case(build_driver_cloud(few, "kitti2bag"), few),
        "large": Case(build_driver_cloud(large, "kitti2bag"), large),
        "no-z": Case(
            _replace_attributes(c := build_driver_cloud(few, "bare"), fields=c.fields[:2]), None
        ),
        "short": Case(_replace_attributes(build_driver_cloud(few, "bare"), width=65), None),
        "too-many": Case(
            _replace_attributes(build_driver_cloud(few, "bare"), width=MAX_POINTS + 1), None
        ),
        "last": Case(build_driver_cloud(points, "kitti2bag"), points),
    }
    for second, (name, case) in enumerate(cases.items(), 1):
        case.cloud.header.frame_id, case.cloud.header.stamp.sec = name, second
    return cases


def serialise_cloud(cloud):
    return bytes(TYPES.serialize_cdr(cloud, CLOUD))


def assert_cases_labelled(cases, outputs, segmenter):
    """`outputs`: the serialised labelled clouds."""
    clouds = [TYPES.deserialize_cdr(raw, CLOUD) for raw in outputs]
    valid_cases = {name: case for name, case in cases.items() if case.clean is not None}
    assert [cloud.header.frame_id for cloud in clouds] == list(valid_cases)
    for cloud, (name, (sent, clean, agreement)) in zip(clouds, valid_cases.items(), strict=True):
        assert (cloud.header, cloud.height, cloud.width) == (sent.header, sent.height, sent.width)
        kept = [field.name for field in sent.fields if field.name not in ("label", "rgb")]
        assert [field.name for field in cloud.fields] == [*kept, *LABEL_FIELDS]
        if len(clean):
            table = pointcloud2.view_records(cloud)
            for field in kept:
                np.testing.assert_array_equal(table[field], pointcloud2.view_records(sent)[field])
            segmenter.reset()
            labels = table["label"].ravel()
            assert np.mean(labels == segmenter(clean).label) >= agreement, name
            invalid = ~np.isfinite(clean[:, :3]).all(axis=1) | ~clean[:, :3].any(axis=1)
            assert not labels[invalid].any() and labels[~invalid].all(), name
