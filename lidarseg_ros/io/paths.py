"""File types by suffix, and the order and stamps that file names imply."""

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from pathlib import Path

import numpy as np

CLOUD_SUFFIXES = (".pcd", ".ply", ".las", ".laz")  # readable and writable
TEXT_SUFFIXES = (".xyz", ".csv")
SCAN_SUFFIXES = (".bin", *CLOUD_SUFFIXES, ".npy", *TEXT_SUFFIXES)
_BAG_SUFFIXES = (".db3", ".mcap", ".bag", ".bag.active", ".db3.zstd", ".mcap.zstd")
_NUMBER_PATTERN = re.compile(r"([0-9]+(?:\.[0-9]+)?)")
_DECIMAL_PATTERN = re.compile(r"([0-9]+)\.([0-9]+)")
_EPOCH_RANGE = (1e9, 4e9)  # seconds: the years 2001 to 2096
_MIN_NANOSECOND_STEP = 1_000_000


def list_files(path: Path) -> list[Path]:
    """Return the file itself, or the directory's visible files in the order of their numbers."""
    entries: Iterable[Path] = [path] if path.is_file() else path.glob("[!.]*")
    return _sort_by_numbers([*filter(Path.is_file, entries)])


def list_scan_files(path: Path) -> list[Path]:
    """Return the file itself, or the directory's scans in time order."""
    if path.is_file():
        return [path]
    files = [file for file in list_files(path) if file.suffix.lower() in SCAN_SUFFIXES]
    # Beside other scans, these files are tables, labels, calibrations or exports.
    for suffixes in ((".csv",), (".npy", ".xyz")):
        files = [file for file in files if file.suffix.lower() not in suffixes] or files
    return _sort_by_numbers(files)


def list_bag_files(path: Path) -> list[Path]:
    if path.suffix.lower() == ".cdr" and path.is_file():
        return [path]
    files = [file for file in list_files(path) if file.name.lower().endswith(_BAG_SUFFIXES)]
    # `ros2 bag play` leaves a decompressed copy beside a compressed file.
    return [
        file
        for file in files
        if not (file.suffix.lower() == ".zstd" and file.with_suffix("") in files)
    ]


def parse_name_stamps(paths: Sequence[Path]) -> list[float] | None:
    """Return the seconds of files that are named by their stamps; None for other names."""
    stems = _pad_nanoseconds([path.stem for path in paths])
    if all(re.fullmatch(r"[0-9]+\.[0-9]{3,}", stem) for stem in stems):
        return [float(stem) for stem in stems]
    if not all(stem.isdecimal() for stem in stems):
        return None
    values = np.array([float(stem) for stem in stems])
    units_per_second = get_units_per_second(values)
    return (values / units_per_second).tolist() if units_per_second > 1 else None


def get_units_per_second(stamps: np.ndarray) -> float:
    """Return 1e3, 1e6 or 1e9 for `stamps` in ms, µs or ns since the epoch; otherwise 1."""
    for units in (1e3, 1e6, 1e9):
        if ((stamps >= _EPOCH_RANGE[0] * units) & (stamps < _EPOCH_RANGE[1] * units)).all():
            return units
    is_simulation_time = len(stamps) > 1 and np.median(np.diff(stamps)) >= _MIN_NANOSECOND_STEP
    return 1e9 if is_simulation_time else 1


def _sort_by_numbers(paths: list[Path]) -> list[Path]:
    keys = [
        [
            Decimal(part) if index % 2 else part
            for index, part in enumerate(_NUMBER_PATTERN.split(name))
        ]
        for name in _pad_nanoseconds([path.name for path in paths])
    ]
    return [path for _, path in sorted(zip(keys, paths, strict=True))]


def _pad_nanoseconds(names: list[str]) -> list[str]:
    """Restore the zeros that `f"{sec}.{nanosec}"` omits: 899.50000000 is then 899.05 s."""
    matches = [match for name in names if (match := _DECIMAL_PATTERN.search(name))]
    fractions = [match[2] for match in matches if match[2] != "0"]
    lengths = {len(fraction) for fraction in fractions}
    if len(lengths) < 2 or max(lengths) != 9 or any(f.startswith("0") for f in fractions):
        return names

    def pad_fraction(match: re.Match[str]) -> str:
        return f"{match[1]}.{match[2]:0>9}"

    def compute_jitter(stamps: Iterable[str]) -> float:
        return float(np.diff(sorted(map(float, stamps))).std())

    # Without a trailing zero they may be shortened decimals; the more regular reading is taken.
    if not any(fraction.endswith("0") for fraction in fractions) and (
        compute_jitter(match[0] for match in matches) <= compute_jitter(map(pad_fraction, matches))
    ):
        return names
    return [_DECIMAL_PATTERN.sub(pad_fraction, name, count=1) for name in names]
