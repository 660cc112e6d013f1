"""The fusion stage: combines each scan's class probabilities with those of earlier scans."""

from collections import deque
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

import numpy as np

from lidarseg_ros.fusion.pending_update import PendingUpdate
from lidarseg_ros.fusion.posterior import (
    FUSION,
    MapView,
    SiteVotes,
    add_site_votes,
    expire_voxels,
    fuse_sites,
)
from lidarseg_ros.fusion.voxel_map import VoxelHashMap, find_best_labels
from lidarseg_ros.geometry.free_space import FreeSpace
from lidarseg_ros.geometry.poses import invert_pose
from lidarseg_ros.geometry.transforms import build_translation, flatten_matrix
from lidarseg_ros.geometry.voxel_keys import pack_voxel_keys
from lidarseg_ros.inference.softmax import allocate_block, compute_logit_scale
from lidarseg_ros.model.class_table import ClassTable
from lidarseg_ros.odometry.stamps import DEFAULT_SCAN_PERIOD
from lidarseg_ros.runtime.concurrency import run_partitioned
from lidarseg_ros.scan_data import ScanData

_TICKS_PER_METRE = 1e6  # the map's time is the assumed drift of the poses
_LIFETIME = int(FUSION.voxel_size * _TICKS_PER_METRE)


class SemanticMap(NamedTuple):
    """M labelled voxels."""

    points: np.ndarray  # (M, 3) float64 metres, in the world frame of the last `Result.pose`
    label: np.ndarray  # (M,) uint32 class ids
    probability: np.ndarray  # (M,) float32


class BayesFilter:
    """Keeps class votes in a voxel map, in the frame of `Motion.local_from_rays`.

    A site's posterior is the weighted mean of its own probabilities and its voxel's earlier ones.
    A product would make every label certain, since errors in consecutive scans are correlated.
    Until `integrate_scan` is called, the posterior is the scan's own softmax.
    """

    # Of the last `fuse_logits`:
    _votes: SiteVotes
    _view: MapView

    def __init__(self, table: ClassTable, temperature: float, executor: Executor) -> None:
        self._table, self._scale = table, compute_logit_scale(temperature)
        self._executor, self._update = executor, PendingUpdate(executor)
        self._map, self._time = VoxelHashMap(2), 0  # the first update allocates the full map
        self._keyframes: deque[tuple[int, FreeSpace]] = deque(maxlen=FUSION.keyframe_count)
        self._world_from_local, self._origin_cell = np.eye(4), np.zeros(3)
        self.reset()

    def fuse_logits(self, scan: ScanData) -> None:
        """Assign `site_classes` and `site_probabilities`."""
        cells_from_rays = scan.motion.local_from_rays / FUSION.voxel_size
        self._origin_cell = np.floor(cells_from_rays[:3, 3])  # keeps float32 precise
        cells_from_rays[:3, 3] -= self._origin_cell
        origin_key = int(pack_voxel_keys(self._origin_cell[None])[0])
        class_count, site_count = scan.logits.shape
        self._votes = votes = SiteVotes.allocate(site_count)
        classes, probabilities = np.empty(site_count, np.int32), np.empty(site_count, np.float32)
        self._update.finish()
        self._view = view = MapView(
            flatten_matrix(cells_from_rays), origin_key, self._map.index, self._map.voxels,
            self._time - _LIFETIME,
        )  # fmt: skip
        matches = scan.matches if len(self._pixel_classes) > 1 else np.full_like(scan.matches, -1)

        def fuse_part(_: int, part: slice) -> None:
            fuse_sites(
                scan.logits, self._scale, part.start, part.stop, scan.site_points.ravel(), view,
                scan.site_pixels, matches, self._pixel_classes, self._table.rows,
                *allocate_block(class_count), votes, classes, probabilities,
            )  # fmt: skip

        run_partitioned(self._executor, fuse_part, site_count)
        scan.site_classes, scan.site_probabilities = classes, probabilities
        self._site_classes = classes  # a refiner may replace those of `scan`

    def integrate_scan(self, scan: ScanData) -> None:
        """Begin to add the unfused probabilities of `scan` to the map, on the executor."""
        motion = scan.motion
        self._world_from_local = motion.world_from_rays @ invert_pose(motion.local_from_rays)
        if motion.previous_from_current is not None:
            drift = FUSION.drift_per_metre * np.linalg.norm(motion.previous_from_current[:3, 3])
            drift += FUSION.drift_per_second * (motion.period or DEFAULT_SCAN_PERIOD)
            self._time += int(drift * _TICKS_PER_METRE) + 1
        keyframes = self._keyframes
        interval = _LIFETIME / FUSION.keyframe_count
        if len(keyframes) > 1 and keyframes[-1][0] - keyframes[-2][0] < interval:
            keyframes.pop()
        keyframes.append((self._time, scan.free_space))
        if not scan.is_provisional:
            task = partial(self._add_votes, scan, self._votes, self._view, self._time)
            self._update.schedule(task, is_deferred=bool(motion.discontinuity))

    def remove_moving_sites(self, scan: ScanData) -> None:
        """Take the voxels of the moving tracks out of the map. It follows `integrate_scan`."""
        if scan.tracks["moving"].any():
            self._update.finish()
            is_moving = scan.tracks["moving"].take(scan.pixel_tracks).take(scan.site_pixels)
            expire_voxels(self._votes.keys[is_moving], self._view)

    def get_map(self) -> SemanticMap:
        """Return the voxels, except those that a transient object has vacated."""
        self._update.finish()
        voxels, cells = self._map.list_voxels(self._time - _LIFETIME, self._origin_cell)
        points, (classes, probability) = cells * FUSION.voxel_size, find_best_labels(voxels)
        indices = np.flatnonzero(
            self._table.rows["is_transient"][classes] & (voxels["time"] < self._time)
        )
        origin, queries = self._origin_cell * FUSION.voxel_size, np.zeros((len(indices), 4), "f4")
        queries[:, :3], is_kept = points[indices] - origin, np.ones(len(points), bool)
        for _, free_space in self._keyframes:
            is_kept[indices] &= ~free_space.contains_points(queries, build_translation(origin))
        rotation, translation = self._world_from_local[:3, :3], self._world_from_local[:3, 3]
        points = np.einsum("ij,kj->ik", points[is_kept], rotation) + translation
        return SemanticMap(points, self._table.ids[classes[is_kept]], probability[is_kept])

    def reset(self) -> None:
        """Discard the temporal state."""
        self._update.discard()
        self._time += _LIFETIME + 1
        self._pixel_classes = np.full(1, -1, np.int32)  # of the previous scan; the last is for -1
        self._keyframes.clear()
        self._is_reversed = False

    def _add_votes(self, scan: ScanData, votes: SiteVotes, view: MapView, time: int) -> None:
        if len(self._map.voxels) < FUSION.voxel_count:
            self._map = VoxelHashMap(FUSION.voxel_count)
            self._view = view = view._replace(voxel_index=self._map.index, voxels=self._map.voxels)
        self._pixel_classes = np.append(self._site_classes.take(scan.pixel_sites), np.int32(-1))
        self._is_reversed = not self._is_reversed  # so that both ends of a voxel get votes
        self._map.last_row = add_site_votes(
            votes, scan.site_points.ravel(), view, time, self._is_reversed, self._map.last_row,
            np.empty(len(votes.keys) + 1, np.uint64),
        )  # fmt: skip
