"""The tracking stage."""

from collections.abc import Sequence
from concurrent.futures import Executor, Future
from typing import NamedTuple

import numpy as np

from lidarseg_ros.inference.decoding import PointLabels
from lidarseg_ros.model.classes import SemanticClass
from lidarseg_ros.objects.association import associate_detections
from lidarseg_ros.objects.class_table import ClassTable
from lidarseg_ros.objects.clustering import GridClusterer, compute_level_frame
from lidarseg_ros.objects.detection import Detections, detect_objects
from lidarseg_ros.objects.evidence import update_confidence, update_states
from lidarseg_ros.objects.free_space import FreeSpace
from lidarseg_ros.objects.history import ScanHistory
from lidarseg_ros.objects.point_outputs import PointOutputs
from lidarseg_ros.objects.segments import select_candidates
from lidarseg_ros.objects.tracked_object import TrackedObject, build_objects
from lidarseg_ros.objects.tracks import (
    TRACK_DTYPE,
    compute_moving_boxes,
    correct_tracks,
    predict_tracks,
)
from lidarseg_ros.preprocessing.preprocessor import PreprocessedScan

__all__ = ["ObjectTracker", "TrackedObject", "Tracks"]

_DEFAULT_PERIOD = 0.1  # seconds between scans whose stamps are missing or equal
_TRACK_TIMEOUT, _TENTATIVE_TIMEOUT, _REPORT_TIMEOUT = 1.5, 0.25, 0.35  # seconds unseen
_MIN_ESTABLISHED_HITS = 4
_MAX_TRACKS = 512
_MAX_ID = 0xFFFFFFFF
_RAW_DTYPE = np.dtype((np.void, TRACK_DTYPE.itemsize))  # numpy copies records field by field


class Tracks(NamedTuple):
    """The tracker's output for a scan of N points."""

    labels: PointLabels
    moving: np.ndarray  # (N,) bool
    track_id: np.ndarray  # (N,) uint32; 0 for none
    objects: tuple[TrackedObject, ...]


class _MotionCues(NamedTuple):
    """What the tracker derives from a scan's geometry, without its labels."""

    level_from_rays: np.ndarray
    cloud_from_level: np.ndarray
    free_space: FreeSpace
    vacated_fractions: dict[int, float]
    receded_pixels: np.ndarray
    moving_boxes: np.ndarray


class ObjectTracker:
    """Follows road users, and anything else that moves, from scan to scan."""

    _tracks: np.ndarray  # of TRACK_DTYPE; the first D belong to the last scan's D detections
    _votes: np.ndarray  # (tracks, classes)
    _cues: Future[_MotionCues]

    def __init__(self, classes: Sequence[SemanticClass], executor: Executor) -> None:
        self._table, self._executor = ClassTable(classes), executor
        self._clusterer = GridClusterer(self._table)
        self._key_count = self._id_count = 0
        self.reset()

    def start_scan(self, scan: PreprocessedScan) -> None:
        """Begin, on the executor, the part of the next `update_tracks` that needs no labels."""
        self._cues = self._executor.submit(self._find_motion_cues, scan)

    def update_tracks(self, scan: PreprocessedScan, labels: PointLabels) -> Tracks:
        """Follows `start_scan` with the same `scan`."""
        projected, table, history = scan.projected, self._table, self._history
        cues = self._cues.result()
        allocation = self._executor.submit(PointOutputs.from_labels, labels)
        level_from_rays, free_space = cues.level_from_rays, cues.free_space
        candidates = select_candidates(
            scan, labels, table, history.get_free_spaces(), cues.receded_pixels, cues.moving_boxes
        )
        clusters = self._clusterer.cluster_points(projected, labels, candidates, level_from_rays)
        detections = detect_objects(clusters, table, self._tracks)
        seen = self._correct_tracks(detections, cues.vacated_fractions)
        indices, point_detections = candidates.indices, detections.point_detections
        history.add_scan(free_space, projected.points, candidates, point_detections, seen["key"])

        point_outputs = allocation.result()
        point_outputs.mark_points(indices, point_detections, seen, table)
        return Tracks(*point_outputs, build_objects(self._tracks, table, cues.cloud_from_level))

    def reset(self) -> None:
        """Discard the temporal state. Later tracks get new ids."""
        self._tracks, self._votes = np.zeros(0, TRACK_DTYPE), np.zeros((0, len(self._table.rows)))
        self._history, self._local_from_level = ScanHistory(), np.eye(4)

    def _find_motion_cues(self, scan: PreprocessedScan) -> _MotionCues:
        level_from_rays = compute_level_frame(scan.projected.ground.up)
        self._predict_tracks(scan, level_from_rays)
        free_space = FreeSpace.from_image(scan.projected.image, scan.motion.local_from_rays)
        return _MotionCues(
            level_from_rays,
            np.linalg.inv(level_from_rays @ scan.rays_from_cloud),
            free_space,
            self._history.measure_vacated_fractions(free_space),
            self._history.find_receded_pixels(free_space),
            compute_moving_boxes(self._tracks, level_from_rays),
        )

    def _predict_tracks(self, scan: PreprocessedScan, level_from_rays: np.ndarray) -> None:
        period = float(scan.motion.period or _DEFAULT_PERIOD)
        local_from_level = scan.motion.local_from_rays @ level_from_rays.T
        step = np.linalg.inv(local_from_level) @ self._local_from_level
        predict_tracks(self._tracks, self._table.rows, step, period)
        self._history.advance_time(period)
        self._local_from_level = local_from_level

    def _correct_tracks(self, detections: Detections, vacated: dict[int, float]) -> np.ndarray:
        """Update the tracks, and return a view of those of `detections`."""
        groups, table = detections.groups, self._table
        self._reorder_tracks(*associate_detections(groups, self._tracks, table.rows), len(groups))
        seen = self._tracks[: len(groups)]
        correct_tracks(seen, self._votes[: len(groups)], detections, table)
        update_confidence(seen, groups, detections.votes @ table.is_road_user, table.rows)
        fractions = np.array([vacated.get(key, 0.0) for key in seen["key"].tolist()])
        update_states(seen, groups, fractions, table.rows, not self._history)

        indices = np.flatnonzero(seen["is_reported"] & (seen["id"] == 0))
        seen["id"][indices] = np.arange(self._id_count, self._id_count + len(indices)) % _MAX_ID + 1
        self._id_count += len(indices)
        return seen

    def _reorder_tracks(self, rows: np.ndarray, columns: np.ndarray, detection_count: int) -> None:
        """Move the tracks `columns` to the indices `rows`, with new ones in the gaps.

        The unmatched tracks that have not timed out follow the first `detection_count`.
        """
        old, unseen_time = self._tracks, self._tracks["unseen_time"]
        is_established = (old["id"] > 0) & (old["hit_count"] >= _MIN_ESTABLISHED_HITS)
        is_kept = unseen_time < np.where(is_established, _TRACK_TIMEOUT, _TENTATIVE_TIMEOUT)
        is_kept[columns] = False
        old["is_reported"] &= ~is_kept | (is_established & (unseen_time < _REPORT_TIMEOUT))
        kept = np.flatnonzero(is_kept)[: _MAX_TRACKS - detection_count]

        count = detection_count + len(kept)
        tracks, votes = np.zeros(count, TRACK_DTYPE), np.zeros((count, self._votes.shape[1]))
        tracks["key"] = np.arange(self._key_count, self._key_count + count)
        self._key_count += count
        sources = np.concatenate([columns, kept])
        targets = np.concatenate([rows, np.arange(detection_count, count)])
        tracks.view(_RAW_DTYPE)[targets] = old.view(_RAW_DTYPE)[sources]
        votes[targets] = self._votes[sources]
        self._tracks, self._votes = tracks, votes
