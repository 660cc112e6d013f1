"""Labelled scans on disk, so that a drive can be read several times without being in memory."""

from pathlib import Path
from typing import NamedTuple

import numpy as np


class SpooledScan(NamedTuple):
    """N points in the input's order, de-skewed and in the ray frame."""

    xyz: np.ndarray  # (N, 3) float32 metres; zero where the label is 0
    label: np.ndarray  # (N,) uint16
    probability: np.ndarray  # (N,) float16
    track: np.ndarray  # (N,) int32 indices in `TrackTable`; 0 for none
    moving: np.ndarray  # (N,) bool
    is_elevated: np.ndarray  # (N,) bool: clearly above the ground surface, whatever its label
    beam_rows: np.ndarray  # `ImageGrid.rows`


class ScanSpool:
    """Stores each scan, by its index, as a file in `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def write_scan(self, index: int, scan: SpooledScan) -> None:
        np.savez(self._directory / f"{index}.npz", **scan._asdict())

    def read_scan(self, index: int) -> SpooledScan:
        with np.load(self._directory / f"{index}.npz") as arrays:
            return SpooledScan(**arrays)
