"""Points from a structured array with named fields, as in a PointCloud2 or a point-cloud file."""

from collections.abc import Mapping

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from lidarseg_ros.errors import LidarsegError

Columns = tuple[np.ndarray, np.ndarray | None, np.ndarray | None]  # points (N, 4), ring, times
# In order of preference: calibrated values first.
_INTENSITY_FIELDS = ("reflectivity", "intensity", "intensities", "i", "reflectance", "remission")
_RING_FIELDS = ("ring", "channel")
_TIME_FIELDS = ("time", "t", "timestamp", "time_stamp", "offset_time")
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
        while len(intensities) > 1 and not (np.abs(table[intensities[0]]) > 0).any():
            del intensities[0]
        selected += intensities[:1]
        points: np.ndarray = np.empty((*table.shape, 4), coordinate_type)
        points[..., : len(selected)] = structured_to_unstructured(table[selected], coordinate_type)
        points[..., len(selected) :] = 0
    ring, times = (
        next((table[names[name]].reshape(-1) for name in candidates if name in names), None)
        for candidates in (_RING_FIELDS, _TIME_FIELDS)
    )
    return points.reshape(-1, 4), ring, times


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
