"""The text header that precedes the data of a `.pcd` or `.ply` file."""

import re
from codecs import BOM_UTF8
from pathlib import Path

_MAX_HEADER_BYTES = 1 << 16
MAX_POINT_BYTES = 4096


def read_header_lines(path: Path, last_keyword: str) -> tuple[list[list[str]], int]:
    """Return the words of each line up to the one with `last_keyword`, and the data's offset."""
    with path.open("rb") as file:
        head = file.read(_MAX_HEADER_BYTES)
    pattern = rb"[\r\n][ \t]*%b\b[^\r\n]*(\r\n|\n|\r|$)" % last_keyword.encode()
    if not (end := re.search(pattern, head, re.IGNORECASE)):
        raise ValueError(
            f"is not a {path.suffix} file: no UTF-8 header line starts with {last_keyword}"
        )
    lines = head[: end.end()].removeprefix(BOM_UTF8).splitlines()
    # Comments may be in any encoding.
    return [words for line in lines if (words := line.decode(errors="replace").split())], end.end()


def check_data_size(path: Path, offset: int, expected_size: int) -> None:
    if (size := path.stat().st_size - offset) < expected_size:
        raise ValueError(
            f"is truncated: {size} bytes of data, but its header needs {expected_size}"
        )
