"""Points from a structured array with named fields, as in a PointCloud2 or a point-cloud file."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lidarseg_ros.errors import LidarsegError

Columns = tuple[np.ndarray, np.ndarray | None, np.ndarray | None]  # points (N, 4), ring, times
# In order of preference: calibrated values first.
_INTENSITY_FIELDS = ("reflectivity", "intensity", "intensities", "i", "reflectance", "remission")
_RING_FIELDS = ("ring", "channel")
_TIME_FIELDS = ("time", "t", "timestamp", "time_stamp", "offset_time")
_SAMPLE_STEP = 251
_MAX_FLOAT32_COORDINATE = 8192  # from here on, float32 resolves only a millimetre


def extract_columns(table: np.ndarray) -> Columns:
    """Return the points (N, 4), ring and times. Points are float32 unless that loses precision."""
    stored_names = table.dtype.names or ()
    # CloudCompare saves `intensity` as `scalar_Intensity`.
    names = {name.lower().removeprefix("scalar_"): name for name in reversed(stored_names)}
    if missing := [axis for axis in "xyz" if axis not in names]:
        raise LidarsegError(f"the cloud has no field {missing[0]}, only {list(stored_names)}")
    selected = [names[axis] for axis in "xyz"]
    coordinate_type = select_coordinate_type(*(table[name] for name in selected))
    intensities = [names[name] for name in _INTENSITY_FIELDS if name in names]
    with np.errstate(over="ignore", invalid="ignore"):
        # Some packet profiles leave a field at zero.
        while len(intensities) > 1 and not _has_nonzero_value(table[intensities[0]]):
            del intensities[0]
        points = _stack_fields(table, selected + intensities[:1], coordinate_type)
    ring, times = (
        next((table[names[name]].reshape(-1) for name in candidates if name in names), None)
        for candidates in (_RING_FIELDS, _TIME_FIELDS)
    )
    return points.reshape(-1, 4), ring, times


def _has_nonzero_value(values: np.ndarray) -> bool:
    """NaN counts as zero. A sample usually decides it."""
    return any((np.abs(part) > 0).any() for part in (values.flat[::_SAMPLE_STEP], values))


def _stack_fields(table: np.ndarray, names: list[str], dtype: type) -> np.ndarray:
    """Return the fields `names`, x y z and any intensity, along a last axis of length 4."""
    points: np.ndarray = np.empty((*table.shape, 4), dtype)
    is_copied = [False] * 4
    if dtype is np.float32 and table.itemsize >= 16 and not table.dtype.hasobject:
        # Drivers start each point with float32 x y z, and one copy of 16 bytes is the fastest.
        fields: Any = table.dtype.fields
        is_copied = [fields[name][:2] == (dtype, 4 * index) for index, name in enumerate(names)]
        prefix = np.dtype({"names": ["bytes"], "formats": ["V16"], "itemsize": table.itemsize})
        points.view("V16")[..., 0] = table.view(prefix)["bytes"]
    for index, name in enumerate(names):
        if not is_copied[index]:
            points[..., index] = table[name]
    points[..., len(names) :] = 0
    return points


def select_coordinate_type(*coordinates: np.ndarray) -> type:
    """Return float64 if float32 would lose a millimetre of the `coordinates`, as it does in UTM."""
    for values in coordinates:
        if np.can_cast(values.dtype, np.float32):
            continue
        if (np.isfinite(values) & (np.abs(values) >= _MAX_FLOAT32_COORDINATE)).any():
            return np.float64
    return np.float32


def build_table(
    points: np.ndarray, ring: np.ndarray | None = None, times: np.ndarray | None = None
) -> np.ndarray:
    """The inverse of `extract_columns`."""
    coordinates: np.ndarray = points[:, :3].astype(select_coordinate_type(points[:, :3]))
    fields = dict(zip("xyz", coordinates.T, strict=True))
    fields["intensity"] = points[:, 3].astype("<f4")
    if ring is not None:
        fields["ring"] = ring.astype("<u2")
    if times is not None:
        fields["time"] = times.astype("<f8")
    return pack_fields(fields)


def pack_fields(fields: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the (N,) `fields` as one little-endian structured array without padding."""
    dtype = [(name, values.dtype.newbyteorder("<")) for name, values in fields.items()]
    return np.rec.fromarrays([*fields.values()], dtype).view(np.dtype(dtype), np.ndarray)


def cast_text_columns(values: np.ndarray, types: Mapping[str, str]) -> np.ndarray:
    """Pack float64 `values` (N, C) with the declared `types`; large coordinates stay float64."""
    fields = dict(zip(types, values.T, strict=True))
    with np.errstate(over="ignore", invalid="ignore"):
        for name, column in fields.items():
            if name.lower() not in ("x", "y", "z") or select_coordinate_type(column) is np.float32:
                fields[name] = column.astype(types[name])
    return pack_fields(fields)
