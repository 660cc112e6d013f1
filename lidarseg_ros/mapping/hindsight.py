"""Decides from a whole drive which points are static, and builds their map."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lidarseg_ros.fusion.bayes_filter import SemanticMap
from lidarseg_ros.fusion.posterior import FUSION
from lidarseg_ros.mapping.carving import count_free_scans
from lidarseg_ros.mapping.drive import LabelledDrive
from lidarseg_ros.mapping.parts import PosedScan
from lidarseg_ros.mapping.spool import SpooledScan
from lidarseg_ros.mapping.voxels import VoxelGrid
from lidarseg_ros.model.class_table import NOISE, SOLID, ClassTable

Progress = Callable[[Iterable[Any], str], Iterable[Any]]  # wraps the scans of a described pass

_EVIDENCE_VOXEL_SIZE = 0.2  # metres
_MIN_FREE_SCANS, _MIN_FREE_RATIO = 2, 0.5  # that see through a voxel; the ratio is to its hits
_MIN_TRAVEL, _MIN_UNCONFIRMED_TRAVEL = 1.0, 10.0  # metres, with and without carving's support
# Of a track's points that are in carved voxels: of all, and of those that were `moving`.
_MIN_TRANSIENT_FRACTION, _MIN_MOVING_FRACTION = 0.5, 0.3
_MIN_DYNAMIC_RATIO = 0.5  # of a voxel's hits


class HindsightLabels(NamedTuple):
    """The labels of a scan's N points, in the input's order, given the whole drive."""

    label: np.ndarray  # (N,) uint32: the map's if static, else the track's, else the scan's own
    probability: np.ndarray  # (N,) float32
    is_static: np.ndarray  # (N,) bool: whether the point belongs in the map


class HindsightMap:
    """The static voxels, of `voxel_size` metres, of `scans`: one part of a complete `drive`.

    `label_scan` reads the drive's spool, so its directory must still exist.
    """

    def __init__(
        self,
        drive: LabelledDrive,
        scans: Sequence[PosedScan],
        voxel_size: float,
        track_progress: Progress = lambda items, description: items,
    ) -> None:
        self.scans, self._spool, self._track_progress = scans, drive.spool, track_progress
        self._categories = ClassTable(drive.classes).build_category_lookup()
        self._track_label, self._track_probability = drive.tracks.pool_labels()
        origin = scans[0].world_from_rays[:3, 3]
        self._evidence = VoxelGrid(_EVIDENCE_VOXEL_SIZE, origin)
        self._is_transient = self._find_transient_voxels()
        self._is_dynamic = self._find_dynamic_tracks(drive)
        self._is_transient |= self._find_dynamic_voxels()
        self._grid = VoxelGrid(voxel_size, origin)
        for scan, placed in self._read_scans("Mapping"):
            _insert_scan(self._grid, scan, placed, self._find_static_points(scan, placed))

    def get_map(self) -> SemanticMap:
        """Return one point for each voxel, in the world frame of the part."""
        label, probability = self._grid.compute_labels(np.arange(len(self._grid.voxels)))
        return SemanticMap(self._grid.compute_positions(), label.astype(np.uint32), probability)

    def label_scan(self, placed: PosedScan) -> HindsightLabels:
        """Return the labels of one of `scans`."""
        scan = self._read_scan(placed)
        is_static = self._find_static_points(scan, placed)
        label, probability = scan.label.astype(np.uint32), scan.probability.astype(np.float32)
        indices = np.flatnonzero(is_static & (scan.track == 0))
        rows = self._grid.find_rows(scan.xyz[indices], placed.world_from_rays)
        indices, rows = indices[rows >= 0], rows[rows >= 0]  # a skewed scan is not in the map
        label[indices], probability[indices] = self._grid.compute_labels(rows)
        return HindsightLabels(label, probability, is_static)

    def _find_transient_voxels(self) -> np.ndarray:
        """Return, for each row of `_evidence` and then for row -1, whether it was seen through."""
        for scan, placed in self._read_scans("Collecting obstacles"):
            _insert_scan(self._evidence, scan, placed, self._find_obstacles(scan))
        scans = ((scan, placed.world_from_rays) for scan, placed in self._read_scans("Carving"))
        free_counts = count_free_scans(self._evidence.compute_positions(), scans)
        min_counts = _MIN_FREE_RATIO * self._evidence.voxels["hit_count"]
        return np.append(free_counts >= np.maximum(min_counts, _MIN_FREE_SCANS), False)

    def _find_dynamic_tracks(self, drive: LabelledDrive) -> np.ndarray:
        """Return (T,) whether each track ever really moved. Track 0 is no track."""
        summaries = drive.tracks.summaries
        counts = np.zeros((len(summaries), 2, 2))  # of points, by track, `moving` and transience
        for scan, placed in self._read_scans("Checking tracks"):
            indices = np.flatnonzero(scan.track)
            rows = self._evidence.find_rows(scan.xyz[indices], placed.world_from_rays)
            flags = np.array([scan.moving[indices], self._is_transient[rows]], int)
            np.add.at(counts, (scan.track[indices], *flags), 1)
        total, moving = counts.sum(axis=1), counts[:, 1]
        is_vacated = total[:, 1] > _MIN_TRANSIENT_FRACTION * total.sum(axis=1)
        is_confirmed = moving[:, 1] > _MIN_MOVING_FRACTION * moving.sum(axis=1)
        travel = np.array([summary.travel for summary in summaries])
        return is_vacated | (travel > np.where(is_confirmed, _MIN_TRAVEL, _MIN_UNCONFIRMED_TRAVEL))

    def _find_dynamic_voxels(self) -> np.ndarray:
        """Return, like `_find_transient_voxels`, whether most hits were by dynamic tracks.

        This removes a waiting vehicle from the scans in which its track was lost.
        """
        counts = np.zeros(len(self._evidence.voxels) + 1, np.int32)
        for scan, placed in self._read_scans("Removing tracks"):
            xyz = scan.xyz[self._is_dynamic[scan.track]]
            counts[self._evidence.find_rows(xyz, placed.world_from_rays)] += 1  # once for a scan
        return np.append(
            counts[:-1] >= _MIN_DYNAMIC_RATIO * self._evidence.voxels["hit_count"], False
        )

    def _find_obstacles(self, scan: SpooledScan) -> np.ndarray:
        """Return (N,) which points can be carved. A vehicle's side may have a ground label."""
        categories = self._categories[scan.label]
        return (categories == SOLID) | ((categories > SOLID) & scan.is_elevated)

    def _find_static_points(self, scan: SpooledScan, placed: PosedScan) -> np.ndarray:
        is_static = (self._categories[scan.label] > NOISE) & ~self._is_dynamic[scan.track]
        # A track is decided as a whole, so that no holes are carved through its windows.
        indices = np.flatnonzero(self._find_obstacles(scan) & (scan.track == 0))
        rows = self._evidence.find_rows(scan.xyz[indices], placed.world_from_rays)
        is_static[indices] = ~self._is_transient[rows]
        return is_static

    def _read_scans(self, description: str) -> Iterator[tuple[SpooledScan, PosedScan]]:
        scans = [placed for placed in self.scans if not placed.is_skewed]
        for placed in self._track_progress(scans, description):
            yield self._read_scan(placed), placed

    def _read_scan(self, placed: PosedScan) -> SpooledScan:
        """Return the scan with each track's pooled label on its points."""
        scan = self._spool.read_scan(placed.record.number)
        indices = np.flatnonzero(self._track_label[scan.track])
        scan.label[indices] = self._track_label[scan.track[indices]]
        scan.probability[indices] = self._track_probability[scan.track[indices]]
        return scan


def _insert_scan(grid: VoxelGrid, scan: SpooledScan, placed: PosedScan, mask: np.ndarray) -> None:
    xyz = scan.xyz.compress(mask, axis=0)
    weight = 1 / (np.sqrt(np.einsum("ij,ij->i", xyz, xyz)) + np.float32(FUSION.range_offset))
    label, probability = scan.label[mask], scan.probability[mask]
    grid.insert_points(
        xyz, placed.world_from_rays, weight, label, probability, placed.record.number
    )
