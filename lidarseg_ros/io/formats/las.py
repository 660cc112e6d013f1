"""`.las` and `.laz` files, through `laspy`."""

import struct
from pathlib import Path
from typing import Any

import numpy as np

from lidarseg_ros.inputs import check_point_count
from lidarseg_ros.io.formats.header import check_data_size
from lidarseg_ros.io.limits import check_byte_count
from lidarseg_ros.io.overwrite import SIGNATURE
from lidarseg_ros.io.tables import pack_fields

SUFFIXES = (".las", ".laz")
_SCALE = 0.001  # metres
# Both have time and colour. LAS 1.4 allows GeoTIFF keys only in the legacy formats, 0 to 5.
_WKT_POINT_FORMAT, _GEOTIFF_POINT_FORMAT = 7, 3
_MAX_LEGACY_POINT_FORMAT = 5
_MAX_UINT16 = 65535
# The minor version, the offset of the points, and the counts of plain and extended metadata records
_HEADER = struct.Struct("<25xB70xII139xI")
_MIN_RECORD_BYTES = 54


def count_points(path: Path) -> int:
    import laspy

    _check_record_counts(path)
    with laspy.open(path, read_evlrs=False) as reader:
        header = reader.header
    check_point_count(header.point_count, path)
    check_byte_count(size := header.point_count * header.point_format.size, path)
    if not header.are_points_compressed:
        check_data_size(path, header.offset_to_point_data, size)
    return int(header.point_count)


def read_table(path: Path) -> np.ndarray:
    import laspy

    count_points(path)
    with laspy.open(path, read_evlrs=False) as reader:
        points = reader.read_points(-1)
    names = [name for name in points.point_format.dimension_names if name not in ("X", "Y", "Z")]
    fields = {name: np.asarray(points[name]) for name in ["x", "y", "z", *names]}
    return pack_fields({name: values for name, values in fields.items() if values.ndim == 1})


def write_fields(path: Path, fields: dict[str, np.ndarray], source: Path | None) -> None:
    """Write the finite points. Fields that LAS does not define become extra dimensions.

    A LAS `source` supplies the coordinate reference system, the scales and the offsets.
    """
    import laspy

    is_finite = np.logical_and.reduce([np.isfinite(fields[axis]) for axis in "xyz"])
    fields = {name: values[is_finite] for name, values in fields.items()}
    header = laspy.LasHeader(point_format=_WKT_POINT_FORMAT, version="1.4")
    header.global_encoding.wkt = True
    header.generating_software = SIGNATURE
    if source and source.suffix.lower() in SUFFIXES:
        _copy_georeference(source, header)
    elif is_finite.any():
        header.scales = np.full(3, _SCALE)
        header.offsets = np.round([np.median(fields[axis]) for axis in "xyz"]).astype(np.float64)
    standard_types = {
        dimension.name: dimension.dtype or np.uint8 for dimension in header.point_format.dimensions
    }
    standard_types |= dict.fromkeys("xyz", np.float64)
    header.add_extra_dims(
        [
            laspy.ExtraBytesParams(name, values.dtype)
            for name, values in fields.items()
            if name not in standard_types
        ]
    )
    points = laspy.ScaleAwarePointRecord.zeros(int(is_finite.sum()), header=header)
    points["return_number"] = points["number_of_returns"] = np.ones(len(points), np.uint8)
    for name, values in fields.items() if len(points) else ():
        if name in ("intensity", "red", "green", "blue"):
            values = _scale_to_uint16(values)
        points[name] = values.astype(standard_types.get(name, values.dtype))
    with path.open("wb") as file:
        laspy.LasData(header, points).write(file, do_compress=path.suffix.lower() == ".laz")


def _check_record_counts(path: Path) -> None:
    """`laspy` allocates and loops by these header fields without comparing them to the file."""
    with path.open("rb") as file:
        head = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
    minor_version, data_offset, record_count, extended_count = _HEADER.unpack(head)
    record_count += extended_count if minor_version >= 4 else 0
    if max(data_offset, record_count * _MIN_RECORD_BYTES) > path.stat().st_size:
        raise ValueError("is truncated or not a LAS file: its header describes more than it holds")


def _copy_georeference(source: Path, header: Any) -> None:
    import laspy

    with laspy.open(source) as reader:
        original = reader.header
    header.scales, header.offsets = original.scales, original.offsets
    header.global_encoding.gps_time_type = original.global_encoding.gps_time_type
    records = [*original.vlrs, *(original.evlrs or ())]
    header.vlrs.extend(record for record in records if record.user_id == "LASF_Projection")
    is_legacy = original.point_format.id <= _MAX_LEGACY_POINT_FORMAT
    if is_legacy and not original.global_encoding.wkt and header.vlrs.get("GeoKeyDirectoryVlr"):
        header.point_format = laspy.PointFormat(_GEOTIFF_POINT_FORMAT)
        header.global_encoding.wkt = False


def _scale_to_uint16(values: np.ndarray) -> np.ndarray:
    """uint8, and floats from 0 to 1, get the full 16-bit range; other values are rounded."""
    if values.dtype == np.uint8:
        return values.astype(np.uint16) * 257
    is_normalised = values.dtype.kind == "f" and not (values > 1).any()
    scaled = np.nan_to_num(values.astype(np.float64)) * (_MAX_UINT16 if is_normalised else 1)
    return scaled.round().clip(0, _MAX_UINT16)
