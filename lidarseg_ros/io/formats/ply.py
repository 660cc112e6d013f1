"""`.ply` files: the `vertex` element. `trimesh` parses the binary ones."""

from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lidarseg_ros.inputs import check_point_count
from lidarseg_ros.io.formats.header import read_header_lines
from lidarseg_ros.io.limits import check_byte_count
from lidarseg_ros.io.overwrite import SIGNATURE
from lidarseg_ros.io.tables import cast_text_columns, pack_fields
from lidarseg_ros.io.text import parse_rows, read_lines, select_rows

_TYPE_NAMES = {
    "i1": "char",
    "u1": "uchar",
    "i2": "short",
    "u2": "ushort",
    "i4": "int",
    "u4": "uint",
    "f4": "float",
    "f8": "double",
}
_TYPE_CODES = {name: code for code, name in _TYPE_NAMES.items()}


class _Element(NamedTuple):
    row_count: int
    properties: list[list[str]]  # the words after `property`


class _Header(NamedTuple):
    encoding: str
    elements: dict[str, _Element]
    data_offset: int


def count_points(path: Path) -> int:
    return _read_header(path).elements["vertex"].row_count


def read_table(path: Path) -> np.ndarray:
    header = _read_header(path)
    vertex = header.elements["vertex"]
    if header.encoding != "ascii" and vertex.row_count:
        return _read_binary_table(path, header)
    types = {words[-1]: _TYPE_CODES.get(words[0], words[0]) for words in vertex.properties}
    row_counts = [element.row_count for element in header.elements.values()]
    start = sum(row_counts[: [*header.elements].index("vertex")])
    rows = select_rows(read_lines(path, header.data_offset))
    if len(rows) != sum(row_counts):
        raise ValueError(f"has {len(rows)} rows, but its header declares {sum(row_counts)}")
    values = parse_rows(rows[start : start + vertex.row_count], path, len(types))
    return cast_text_columns(values, types)


def write_fields(path: Path, fields: dict[str, np.ndarray]) -> None:
    """`trimesh` is not used here, because it writes coordinates as float32."""
    table = pack_fields(
        {
            name: values if values.dtype.str[1:] in _TYPE_NAMES else values.astype(np.float64)
            for name, values in fields.items()
        }
    )
    properties = [[_TYPE_NAMES[table.dtype[name].str[1:]], name] for name in fields]
    with path.open("wb") as file:
        file.write(
            _format_header("binary_little_endian", {"vertex": _Element(len(table), properties)})
        )
        file.write(table.data)


def _read_header(path: Path) -> _Header:
    lines, data_offset = read_header_lines(path, "end_header")
    encoding, elements = "", {}
    properties: list[list[str]] = []
    for keyword, *words in lines:
        if keyword == "format" and words:
            encoding = words[0]
        elif keyword == "element" and len(words) == 2 and words[1].isdecimal():
            elements[words[0]] = _Element(int(words[1]), properties := [])
        elif keyword == "property" and len(words) >= 2:
            properties.append(words)
    if "vertex" not in elements or not encoding.startswith(("ascii", "binary_")):
        raise ValueError("the header needs the lines `format` and `element vertex`")
    check_point_count(elements["vertex"].row_count, path)
    check_byte_count(path.stat().st_size, path)
    return _Header(encoding, elements, data_offset)


def _read_binary_table(path: Path, header: _Header) -> np.ndarray:
    from trimesh.exchange.ply import load_ply

    # trimesh rejects comments that are not UTF-8, and the empty `face` element that PCL writes.
    elements = {name: element for name, element in header.elements.items() if element.row_count}
    with path.open("rb") as file:
        file.seek(header.data_offset)
        stream = BytesIO(_format_header(header.encoding, elements) + file.read())
    mesh = load_ply(stream, fix_texture=False, skip_materials=True)
    return mesh["metadata"]["_ply_raw"]["vertex"]["data"]


def _format_header(encoding: str, elements: dict[str, _Element]) -> bytes:
    lines = ["ply", f"format {encoding} 1.0", f"comment {SIGNATURE}"]
    for name, element in elements.items():
        lines.append(f"element {name} {element.row_count}")
        lines += [" ".join(["property", *words]) for words in element.properties]
    return "\n".join([*lines, "end_header", ""]).encode()
