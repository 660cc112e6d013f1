"""The PointCloud2 codec, for the message classes of rclpy and of rosbags."""

from array import array
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.inputs import check_point_count
from lidarseg_ros.io.tables import Columns, extract_columns

Cloud = Any  # anything with the attributes of sensor_msgs/PointCloud2
_NUMERIC_DTYPES = dict(enumerate(["i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8"], 1))
_DATATYPES = {np.dtype(f"<{dtype}"): datatype for datatype, dtype in _NUMERIC_DTYPES.items()}
_DTYPES = _NUMERIC_DTYPES | {11: "u1"}  # PointField.BOOL
_MAX_POINT_STEP = 4096
_BLOCK_SIZE = 8192  # points that stay in the L2 cache while their fields are written


class Field(NamedTuple):
    """The attributes of a sensor_msgs/PointField."""

    name: str
    offset: int
    datatype: int
    count: int = 1  # type: ignore[assignment]


class Layout(NamedTuple):
    """The points of a cloud, without row padding."""

    fields: list[Field]
    point_step: int
    data: "array[int]"  # the only type that rclpy accepts without a Python loop


def view_records(cloud: Cloud) -> np.ndarray:
    """Return a structured (height, width) view. An array field shows its first element."""
    check_point_count(cloud.height * cloud.width)
    fields = {}
    for field in cloud.fields:
        if field.datatype not in _DTYPES or _get_end_offset(field) > cloud.point_step:
            raise LidarsegError(f"field {field.name!r} has no known type, or overruns the point")
        fields[field.name] = (_get_byte_order(cloud) + _DTYPES[field.datatype], field.offset)
    if not 0 < cloud.point_step <= _MAX_POINT_STEP:
        raise LidarsegError(
            f"a point_step of {cloud.point_step} bytes is not 1 to {_MAX_POINT_STEP}"
        )
    formats, offsets = zip(*fields.values(), strict=True) if fields else ((), ())
    layout: Any = {"names": [*fields], "formats": formats, "offsets": offsets}
    return _view_points(cloud, np.dtype(layout | {"itemsize": int(cloud.point_step)}))


def decode_cloud(cloud: Cloud) -> Columns:
    """Return the points (N, 4), and their rings and times if the cloud has such fields."""
    if not cloud.height * cloud.width:
        return np.zeros((0, 4), np.float32), None, None
    return extract_columns(view_records(cloud))


def encode_cloud(table: np.ndarray) -> Layout:
    """Encode a little-endian structured array."""
    columns: Any = table.dtype.fields or {}
    fields = [Field(name, offset, _DATATYPES[dtype]) for name, (dtype, offset) in columns.items()]
    return Layout(fields, table.dtype.itemsize, array("B", table.tobytes()))


def select_points(layout: Layout, mask: np.ndarray) -> Layout:
    """Return the points where the (N,) `mask` is true."""
    indices = np.flatnonzero(mask)
    data = _allocate_bytes(len(indices) * layout.point_step)
    dtype = f"V{layout.point_step}"
    # With the default mode, numpy would buffer the output.
    np.frombuffer(layout.data, dtype).take(indices, out=np.frombuffer(data, dtype), mode="clip")
    return layout._replace(data=data)


def append_fields(cloud: Cloud, columns: Mapping[str, np.ndarray]) -> Layout:
    """Return the cloud's points with the (N,) `columns` appended, each aligned to its size.

    The cloud's fields keep their offsets; a column replaces a field of the same name.
    """
    point_count = cloud.height * cloud.width
    fields = [
        Field(f.name, f.offset, f.datatype, f.count) for f in cloud.fields if f.name not in columns
    ]
    input_size = max(map(_get_end_offset, fields), default=0)
    if not point_count:  # the fields of an empty cloud have not been validated
        input_size = min(cloud.point_step, _MAX_POINT_STEP)
    point_step, appended = input_size, []
    for name, column in columns.items():
        offset = -(-point_step // column.itemsize) * column.itemsize
        appended.append(Field(name, offset, _DATATYPES[column.dtype]))
        point_step = _get_end_offset(appended[-1])
    data = _allocate_bytes(point_step * point_count)

    def view_column(dtype: Any, offset: int) -> np.ndarray:
        return np.ndarray((point_count,), dtype, data, offset, (point_step,))

    if point_count:
        source = _view_points(cloud, np.dtype(f"V{input_size}"))
        copies = [(view_column(source.dtype, 0), source.reshape(-1))]
        for field in appended:
            dtype = _get_byte_order(cloud) + _DTYPES[field.datatype]
            copies.append((view_column(dtype, field.offset), columns[field.name]))
        for start in range(0, point_count, _BLOCK_SIZE):
            for destination, values in copies:
                destination[start : start + _BLOCK_SIZE] = values[start : start + _BLOCK_SIZE]
    return Layout(fields + appended, point_step, data)


def _allocate_bytes(size: int) -> "array[int]":
    return array("B", [0]) * size


def _get_byte_order(cloud: Cloud) -> str:
    return ">" if cloud.is_bigendian else "<"


def _get_end_offset(field: Field) -> int:
    size = np.dtype(_DTYPES.get(field.datatype, "u1")).itemsize
    return field.offset + size * max(field.count, 1)


def _view_points(cloud: Cloud, dtype: np.dtype) -> np.ndarray:
    row_size = cloud.width * cloud.point_step
    # Some publishers leave row_step at 0, and some set it to the size of the whole cloud.
    is_unpadded = len(cloud.data) == cloud.height * row_size
    row_step = row_size if is_unpadded else max(cloud.row_step, row_size)
    required_size = (cloud.height - 1) * row_step + row_size
    if len(cloud.data) < required_size:
        raise LidarsegError(
            f"the cloud has {len(cloud.data)} bytes, but its header needs {required_size}"
        )
    return np.ndarray(
        (cloud.height, cloud.width), dtype, cloud.data, 0, (row_step, cloud.point_step)
    )
