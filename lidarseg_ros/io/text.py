"""Tables of numbers in text files, as programs, editors and spreadsheets save them."""

import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import NamedTuple

import numpy as np

from lidarseg_ros.errors import LidarsegError, wrap_errors
from lidarseg_ros.inputs import check_point_count
from lidarseg_ros.io.limits import check_byte_count

_COMMENT = re.compile(r"//|%|#(?!N/A|[A-Z/0]+[!?])")  # #DIV/0! is a spreadsheet's invalid value
_PADDING = ' \t,;"\xa0\x1a'
_COMMA_DELIMITER = re.compile(r',\s|\s,|","|^\S*$')
# The coordinates' column names in Ouster Studio and in ParaView
_AXES = {f"{stem}:{i}": axis for stem in ("point", "points") for i, axis in enumerate("xyz")}


class NumberTable(NamedTuple):
    """The rows of a text file, and the column names of its header line."""

    values: np.ndarray  # (row count, column count) float64
    names: tuple[str, ...]  # lower case, without units; empty if no header line has one per column


def read_lines(path: Path, offset: int = 0) -> list[str]:
    """Return the UTF-8 lines from byte `offset` on."""
    with wrap_errors(path), path.open("rb") as file:
        check_byte_count(path.stat().st_size, path)
        file.seek(offset)
        data = file.read()
    # Twice the point limit allows for blank lines, and bounds the size of the list.
    check_point_count(max(data.count(b"\n"), data.count(b"\r")) // 2, path)
    with wrap_errors(f"{path}: is not UTF-8 text"):
        return data.decode("utf-8-sig").splitlines()


def select_rows(lines: Sequence[str]) -> list[str]:
    """Return the stripped `lines` that are neither empty nor comments."""
    stripped = (line.strip(_PADDING) for line in lines)
    return [line for line in stripped if line and not _COMMENT.match(line)]


def read_number_table(path: Path) -> NumberTable:
    """Read the rows of numbers that follow any title and header lines."""
    lines = read_lines(path)
    start = next((index for index, line in enumerate(lines) if _is_data_row(line)), len(lines))
    values = parse_rows(select_rows(lines[start:]), path)
    headers = [_parse_names(line) for line in reversed(lines[:start])]
    # A title or a line of units has fewer distinct names than there are columns.
    names = next((n for n in headers if len({*n}) == len(n) == values.shape[1]), ())
    for header in headers if len(values) and not names else ():
        if {*"xyz"} <= {*header}:  # an empty column would shift the others
            raise LidarsegError(
                f"{path}: the header has {len(header)} names, but the rows have "
                f"{values.shape[1]} numbers"
            )
    return NumberTable(values, names)


def parse_rows(rows: Sequence[str], source: object, column_count: int | None = None) -> np.ndarray:
    """Parse `rows` of numbers that are separated by white space, commas or semicolons.

    A comma is the decimal separator if another character separates the columns and no number has
    a decimal point. `column_count` defaults to the most common one of the first rows.
    """
    if not rows:
        return np.zeros((0, column_count or 0))
    check_point_count(len(rows), source)
    replacements = {";": " ", '"': " ", "\xa0": " ", "\N{MINUS SIGN}": "-"}
    if ";" not in rows[0] and _COMMA_DELIMITER.search(rows[0]):
        replacements[","] = " "
    elif not any("." in row for row in rows):
        replacements[","] = "."
    translation = str.maketrans(replacements)
    column_count = column_count or mode(len(row.translate(translation).split()) for row in rows[:9])
    try:
        values = np.loadtxt((row.translate(translation) for row in rows), ndmin=2)
        if values.shape == (len(rows), column_count):
            return values
    except ValueError:
        pass
    for index, row in enumerate(rows):
        tokens = row.translate(translation).partition("#")[0].split()
        if len(tokens) != column_count or not all(map(_is_number, tokens)):
            raise LidarsegError(
                f"{source}: data row {index + 1} is {row[:60]!r}; expected {column_count} "
                f"number{'s' * (column_count != 1)} such as -1234.5, with one decimal separator "
                "throughout and no thousands separator"
            )
    raise LidarsegError(f"{source}: the rows are not {column_count} numbers each")


def _is_number(token: str) -> bool:
    try:
        float(token)
    except ValueError:
        return False
    return token.isascii() and "_" not in token


def _is_data_row(line: str) -> bool:
    """A row with one malformed value is data, so that it is reported and not skipped as a title."""
    if not select_rows([line]):
        return False
    tokens = [match[0] for match in islice(re.finditer(r'[^\s,;"]+', line), 64)]
    numeric = [bool(re.match(r"[-+\N{MINUS SIGN}]?(\.?\d|nan$|inf$)", t, re.I)) for t in tokens]
    return 3 * sum(numeric) >= 2 * len(numeric) > 0


def _parse_names(line: str) -> tuple[str, ...]:
    line = re.sub(r"\[.*?\]|\(.*?\)", "", line[:4096].lower()).lstrip("#/% ")
    names = re.split(r"[,;\t]" if re.search(r"[,;\t]", line) else r"\s", line)
    names = [name.strip(_PADDING) for name in names if name.strip(_PADDING)]
    return tuple(names if "x" in names else (_AXES.get(name, name) for name in names))
