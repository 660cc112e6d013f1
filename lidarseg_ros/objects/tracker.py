"""The tracking stage."""

from concurrent.futures import Executor, Future
from typing import NamedTuple

import numpy as np

from lidarseg_ros.geometry.poses import invert_pose
from lidarseg_ros.model.class_table import PEDESTRIAN, ClassTable
from lidarseg_ros.objects.association import associate_detections
from lidarseg_ros.objects.clustering import GridClusterer
from lidarseg_ros.objects.detection import Detections, detect_objects
from lidarseg_ros.objects.evidence import (
    suppress_impossible_boxes,
    update_confidence,
    update_states,
)
from lidarseg_ros.objects.history import ScanHistory
from lidarseg_ros.objects.parameters import TRACKING
from lidarseg_ros.objects.segments import select_candidates
from lidarseg_ros.objects.tracked_object import TrackedObject, build_objects
from lidarseg_ros.objects.tracks import (
    TRACK_DTYPE,
    compute_moving_boxes,
    correct_tracks,
    predict_tracks,
)
from lidarseg_ros.odometry.stamps import DEFAULT_SCAN_PERIOD
from lidarseg_ros.scan_data import TRACK_SUMMARY_DTYPE, ScanData

__all__ = ["ObjectTracker", "TrackedObject"]

_MAX_ID = 0xFFFFFFFF
_RAW_DTYPE = np.dtype((np.void, TRACK_DTYPE.itemsize))  # numpy copies records field by field


class _MotionFeatures(NamedTuple):
    """What the tracker derives from a scan's geometry, without its classes."""

    vacated_fractions: dict[int, float]
    receded_counts: np.ndarray
    moving_boxes: np.ndarray


class ObjectTracker:
    """Follows road users, and anything else that moves, from scan to scan."""

    _tracks: np.ndarray  # of TRACK_DTYPE; the first D belong to the last scan's D detections
    _votes: np.ndarray  # (tracks, classes)
    _features: Future[_MotionFeatures]

    def __init__(self, table: ClassTable, executor: Executor) -> None:
        self._table, self._executor, self._clusterer = table, executor, GridClusterer(table)
        self._key_count = self._id_count = 0
        self.reset()

    def start_scan(self, scan: ScanData) -> None:
        """Begin, on the executor, the part of the next `update_tracks` that needs no classes."""
        self._features = self._executor.submit(self._find_motion_features, scan)

    def update_tracks(self, scan: ScanData) -> tuple[TrackedObject, ...]:
        """Assign `pixel_tracks` and `tracks`. It follows `start_scan` with the same `scan`."""
        table, history, features = self._table, self._history, self._features.result()
        candidates = select_candidates(
            scan, table, history.get_free_spaces(), features.receded_counts, features.moving_boxes
        )
        detections = detect_objects(
            self._clusterer.cluster_pixels(scan, candidates), table, self._tracks
        )
        matched = self._correct_tracks(detections, features.vacated_fractions)
        rows = detections.point_detections
        history.add_scan(scan.free_space, scan.image.points, candidates, rows, matched["key"])

        scan.tracks, scan.pixel_tracks = (
            self._summarise_tracks(matched),
            np.zeros(len(scan.matches), np.int32),
        )
        scan.pixel_tracks[candidates.pixels] = (rows + 1) * np.append(
            matched["is_reported"], False
        )[rows]
        is_movable = matched["moving"] | (table.rows["kind"][matched["class_index"]] == PEDESTRIAN)
        scan.is_movable = np.append(False, is_movable).take(scan.pixel_tracks)
        cloud_from_level = invert_pose(scan.level_from_rays @ scan.rays_from_cloud)
        return build_objects(self._tracks, table, cloud_from_level)

    def reset(self) -> None:
        """Discard the temporal state. Later tracks get new ids."""
        self._tracks, self._votes = np.zeros(0, TRACK_DTYPE), np.zeros((0, len(self._table.rows)))
        self._history, self._local_from_level = ScanHistory(), np.eye(4)

    def _summarise_tracks(self, tracks: np.ndarray) -> np.ndarray:
        summaries = np.zeros(len(tracks) + 1, TRACK_SUMMARY_DTYPE)
        for name in ("id", "class_index", "probability", "moving"):
            summaries[name][1:] = tracks[name]
        is_road_user = self._table.is_road_user[tracks["class_index"]]
        summaries["probability"][1:] *= is_road_user & (
            tracks["hit_count"] >= TRACKING.min_relabel_hits
        )
        return summaries

    def _find_motion_features(self, scan: ScanData) -> _MotionFeatures:
        self._predict_tracks(scan)
        return _MotionFeatures(
            self._history.measure_vacated_fractions(scan.free_space),
            self._history.count_receded_pixels(scan.free_space),
            compute_moving_boxes(self._tracks, scan.level_from_rays),
        )

    def _predict_tracks(self, scan: ScanData) -> None:
        period = float(scan.motion.period or DEFAULT_SCAN_PERIOD)
        local_from_level = scan.motion.local_from_rays @ invert_pose(scan.level_from_rays)
        step = invert_pose(local_from_level) @ self._local_from_level
        predict_tracks(self._tracks, self._table.rows, step, period)
        self._history.advance_time(period)
        self._local_from_level = local_from_level

    def _correct_tracks(self, detections: Detections, vacated: dict[int, float]) -> np.ndarray:
        """Update the tracks, and return a view of those of `detections`."""
        groups, table = detections.groups, self._table
        self._reorder_tracks(*associate_detections(groups, self._tracks, table.rows), len(groups))
        matched = self._tracks[: len(groups)]
        correct_tracks(matched, self._votes[: len(groups)], detections, table)
        is_geometric, votes = not table.is_road_user.any(), detections.votes @ table.is_road_user
        update_confidence(matched, groups, votes, table.rows, is_geometric)
        fractions = np.array([vacated.get(key, 0.0) for key in matched["key"].tolist()])
        update_states(matched, groups, fractions, table.rows, not self._history, is_geometric)
        suppress_impossible_boxes(self._tracks, table.rows)

        indices = np.flatnonzero(matched["is_reported"] & (matched["id"] == 0))
        matched["id"][indices] = (
            np.arange(self._id_count, self._id_count + len(indices)) % _MAX_ID + 1
        )
        self._id_count += len(indices)
        return matched

    def _reorder_tracks(self, rows: np.ndarray, columns: np.ndarray, detection_count: int) -> None:
        """Move the tracks `columns` to the indices `rows`, with new ones in the gaps.

        The unmatched tracks that have not timed out follow the first `detection_count`.
        """
        old, unseen_time = self._tracks, self._tracks["unseen_time"]
        is_established = (old["id"] > 0) & (old["hit_count"] >= TRACKING.min_established_hits)
        is_kept = unseen_time < np.where(
            is_established, TRACKING.track_timeout, TRACKING.tentative_timeout
        )
        is_kept[columns] = False
        old["is_reported"] &= ~is_kept | (is_established & (unseen_time < TRACKING.report_timeout))
        kept = np.flatnonzero(is_kept)[: TRACKING.max_tracks - detection_count]

        count = detection_count + len(kept)
        tracks, votes = np.zeros(count, TRACK_DTYPE), np.zeros((count, self._votes.shape[1]))
        tracks["key"] = np.arange(self._key_count, self._key_count + count)
        self._key_count += count
        sources = np.concatenate([columns, kept])
        targets = np.concatenate([rows, np.arange(detection_count, count)])
        tracks.view(_RAW_DTYPE)[targets] = old.view(_RAW_DTYPE)[sources]
        votes[targets] = self._votes[sources]
        self._tracks, self._votes = tracks, votes
