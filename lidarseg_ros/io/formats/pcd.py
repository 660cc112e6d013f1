"""PCL's `.pcd` files, versions .5 to .7. `pypcd4` gets the header in the form of version .7."""

import struct
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from lidarseg_ros.geometry.poses import build_pose
from lidarseg_ros.inputs import check_point_count
from lidarseg_ros.io.formats.header import MAX_POINT_BYTES, check_data_size, read_header_lines
from lidarseg_ros.io.limits import check_byte_count
from lidarseg_ros.io.overwrite import SIGNATURE
from lidarseg_ros.io.tables import cast_text_columns, pack_fields
from lidarseg_ros.io.text import parse_rows, read_lines, select_rows

_TYPE_CODES = {"F": "f", "I": "i", "U": "u", "B": "u"}
_VALID_TYPES = {"f4", "f8", *(f"{code}{size}" for code in "iu" for size in (1, 2, 4, 8))}
_IDENTITY_VIEWPOINT = (0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0)  # x y z qw qx qy qz
_PADDING_PREFIX = "_padding"


class _Field(NamedTuple):
    name: str
    type_code: str  # numpy's, such as f4
    value_count: int


class _Header(NamedTuple):
    fields: list[_Field]
    point_count: int
    viewpoint: tuple[float, ...]
    encoding: str
    data_offset: int

    @property
    def point_size(self) -> int:
        return sum(int(field.type_code[1]) * field.value_count for field in self.fields)


def count_points(path: Path) -> int:
    return _read_header(path).point_count


def read_table(path: Path) -> np.ndarray:
    from pypcd4 import PointCloud

    header = _read_header(path)
    if header.encoding == "ascii":
        types = {
            name if count == 1 else f"{name}__{index:04}": type_code
            for name, type_code, count in header.fields
            for index in range(count)
        }
        rows = select_rows(read_lines(path, header.data_offset))
        if len(rows) != header.point_count:
            raise ValueError(
                f"has {len(rows)} rows, but its header has POINTS {header.point_count}"
            )
        table = cast_text_columns(parse_rows(rows, path, len(types)), types)
    else:
        stream = BytesIO(_format_header(header) + _read_binary_data(path, header))
        table = PointCloud.from_fileobj(stream).pc_data  # type: ignore[arg-type]
    return table[[name for name in table.dtype.names or () if not name.startswith(_PADDING_PREFIX)]]


def read_viewpoint(path: Path) -> np.ndarray | None:
    """Return VIEWPOINT as a 4x4 pose; None for the default, which says nothing about the sensor."""
    values = _read_header(path).viewpoint
    if values == _IDENTITY_VIEWPOINT or not any(values):
        return None
    if len(values) != 7 or not np.isfinite(values).all() or not any(values[3:]):
        raise ValueError(f"VIEWPOINT is {values}; expected x y z qw qx qy qz")
    return build_pose(values[:3], Rotation.from_quat([*values[4:], values[3]]))


def write_fields(path: Path, fields: dict[str, np.ndarray], viewpoint: np.ndarray | None) -> None:
    if "rgb" in fields:  # PCL stores the packed colour in the bits of a float
        fields = fields | {"rgb": fields["rgb"].astype(np.uint32).view(np.float32)}
    table, values = pack_fields(fields), list(_IDENTITY_VIEWPOINT)
    if viewpoint is not None:
        quaternion = np.roll(Rotation.from_matrix(viewpoint[:3, :3]).as_quat(), 1)
        values = [*viewpoint[:3, 3].tolist(), *quaternion.tolist()]
    descriptions = [_Field(name, table.dtype[name].str[1:], 1) for name in fields]
    with path.open("wb") as file:
        file.write(_format_header(_Header(descriptions, len(table), (*values,), "binary", 0)))
        file.write(table.data)


def _read_header(path: Path) -> _Header:
    lines, data_offset = read_header_lines(path, "DATA")
    entries = {words[0].upper(): words[1:] for words in lines if words[1:]}
    names = entries.get("FIELDS") or entries.get("COLUMNS")
    if not names or "DATA" not in entries or not entries.keys() & {"POINTS", "WIDTH"}:
        raise ValueError("the header needs FIELDS, POINTS and DATA")
    sizes, types, counts = (
        entries.get(key, [default] * len(names))
        for key, default in [("SIZE", "4"), ("TYPE", "F"), ("COUNT", "1")]
    )
    if not len(names) == len(sizes) == len(types) == len(counts):
        raise ValueError(f"SIZE, TYPE and COUNT need one value for each of {len(names)} FIELDS")
    fields = []
    for index, (name, size, letter, count) in enumerate(
        zip(names, sizes, types, counts, strict=True)
    ):
        type_code = _TYPE_CODES.get(letter.upper(), letter) + size
        if type_code not in _VALID_TYPES or not count.isdecimal():
            raise ValueError(f"field {name} has TYPE {letter}, SIZE {size} and COUNT {count}")
        if int(count):
            unique_name = f"{_PADDING_PREFIX}{index}" if name == "_" else name
            fields.append(_Field(unique_name, type_code, int(count)))
    width, height = (int(entries.get(key, "1")[0]) for key in ("WIDTH", "HEIGHT"))
    point_count = int(entries["POINTS"][0]) if "POINTS" in entries else width * height
    viewpoint = tuple(float(value.replace(",", ".")) for value in entries.get("VIEWPOINT", ()))
    header = _Header(fields, point_count, viewpoint, entries["DATA"][0].lower(), data_offset)
    if point_count < 0 or header.encoding not in ("ascii", "binary", "binary_compressed"):
        raise ValueError(f"POINTS {point_count} with DATA {header.encoding} is not valid")
    check_point_count(point_count, path)
    check_byte_count(header.point_size, f"{path}: one point", MAX_POINT_BYTES)
    check_byte_count(header.point_size * point_count, path)
    return header


def _read_binary_data(path: Path, header: _Header) -> bytes:
    size = header.point_size * header.point_count
    with path.open("rb") as file:
        file.seek(header.data_offset)
        if header.encoding == "binary_compressed" and size:
            check_data_size(path, header.data_offset, 8)
            compressed_size, declared_size = struct.unpack("<II", file.read(8))
            if declared_size != size:
                raise ValueError(f"decompresses to {declared_size} bytes; its header needs {size}")
            size = 8 + compressed_size
            file.seek(header.data_offset)
        check_data_size(path, header.data_offset, size)
        return file.read(size)


def _format_header(header: _Header) -> bytes:
    entries = {
        "VERSION": ["0.7"],
        "FIELDS": [field.name for field in header.fields],
        "SIZE": [field.type_code[1] for field in header.fields],
        "TYPE": [field.type_code[0].upper() for field in header.fields],
        "COUNT": [field.value_count for field in header.fields],
        "WIDTH": [header.point_count],
        "HEIGHT": [1],
        "VIEWPOINT": header.viewpoint if len(header.viewpoint) == 7 else _IDENTITY_VIEWPOINT,
        "POINTS": [header.point_count],
        "DATA": [header.encoding],
    }
    lines = (" ".join(map(str, [key, *values])) for key, values in entries.items())  # type: ignore[misc]
    return "\n".join([f"# .PCD v0.7 {SIGNATURE}", *lines, ""]).encode()
