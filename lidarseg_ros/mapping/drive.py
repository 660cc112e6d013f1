"""The first pass over a recording: labels its scans, and stores what the later passes need."""

import logging
from pathlib import Path

import numpy as np

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.io.scans import Scan
from lidarseg_ros.labeller import Labeller
from lidarseg_ros.mapping.parts import PosedScan, ScanRecord, split_into_parts
from lidarseg_ros.mapping.spool import ScanSpool, SpooledScan
from lidarseg_ros.mapping.track_table import TrackTable
from lidarseg_ros.result import Result
from lidarseg_ros.scan_data import ScanData

logger = logging.getLogger(__name__)

_MIN_ELEVATED_HEIGHT = 0.2  # metres


class LabelledDrive:
    """Scans labelled in time order. Their points are in the temporary `directory`."""

    def __init__(self, labeller: Labeller, directory: Path, first_number: int = 0) -> None:
        self.classes = labeller.segmenter.classes
        self.spool, self.tracks = ScanSpool(directory), TrackTable()
        self.records: list[ScanRecord] = []
        self._labeller, self._next_number = labeller, first_number

    def add_scan(self, scan: Scan) -> tuple[Result, ScanData] | None:
        """Label and store `scan`. One without points is skipped, so that it is no discontinuity."""
        number, self._next_number = self._next_number, self._next_number + 1
        if not np.nan_to_num(scan.points[:, :3]).any():
            return None
        if scan.pose is None and self._labeller.segmenter.settings.temporal == "none":
            raise LidarsegError(f"scan {number} has no pose, and temporal=none estimates none")
        result, processed = self._labeller.process_scan(scan)
        spooled = SpooledScan(
            np.where(result.label[:, None] > 0, processed.points[:, :3], np.float32(0)),
            result.label.astype(np.uint16),
            result.probability.astype(np.float16),
            self.tracks.add_result(scan.frame, processed, result),
            result.moving,
            result.height > _MIN_ELEVATED_HEIGHT,
            processed.image.grid.rows,
        )
        self.spool.write_scan(number, spooled)
        self.records.append(ScanRecord.from_scan(number, scan, processed))
        return result, processed

    def split_into_parts(self) -> list[list[PosedScan]]:
        """Return the scans by world frame. Parts are never overlaid, and a warning says so."""
        if not self.records:
            raise LidarsegError("no scan has a valid point")
        parts = split_into_parts(self.records)
        if len(parts) > 1:
            first = parts[1][0].record
            logger.warning(
                "The map has %d parts that no poses relate to each other; the second starts at "
                "scan %d: %s", len(parts), first.number, first.discontinuity,
            )  # fmt: skip
        return parts
