"""The Bayes filter: fuses each scan's class probabilities with those of a voxel map."""

from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

import numpy as np

from lidarseg_ros.fusion.class_rules import build_class_rules
from lidarseg_ros.fusion.free_space import FreeSpaceHistory
from lidarseg_ros.fusion.pending_update import PendingUpdate
from lidarseg_ros.fusion.posterior import Prior, fuse_columns
from lidarseg_ros.fusion.voxel_map import VoxelHashMap, VoxelQuery
from lidarseg_ros.geometry.spherical import f32
from lidarseg_ros.inference.decoding import PointPrediction, build_prediction, compute_predictions
from lidarseg_ros.inference.scores import ClassScores, Distributions
from lidarseg_ros.model.classes import SemanticClass
from lidarseg_ros.preprocessing.preprocessor import PreprocessedScan
from lidarseg_ros.runtime.concurrency import run_partitioned
from lidarseg_ros.runtime.jit import kernel

VOXEL_SIZE, MAX_VOXEL_COUNT = 0.25, 1 << 19  # metres, and a count
COARSE_VOXEL_SIZE, MAX_COARSE_VOXEL_COUNT = 1.0, 1 << 17
RANGE_OFFSET = 3.0  # metres; a vote's weight is 1 / (range + RANGE_OFFSET)
# The assumed drift of the poses. A voxel expires once that since its last update is VOXEL_SIZE.
DRIFT_PER_METRE, DRIFT_PER_SECOND = 0.005, 0.01
_DEFAULT_PERIOD = 0.1  # seconds, for scans without distinct stamps


class SemanticMap(NamedTuple):
    """M labelled voxels."""

    points: np.ndarray  # (M, 3) float64 metres, in the world frame of the last `Result.pose`
    label: np.ndarray  # (M,) uint32 class ids
    probability: np.ndarray  # (M,) float32


class _Observation(NamedTuple):
    """What the M columns of a scan add to the map."""

    column_points: np.ndarray  # (M,) as in `ClassScores`
    points: np.ndarray  # (M, 3) float64 metres, in the map's frame
    weights: np.ndarray  # (M,) float32; 0 for an empty column
    probabilities: np.ndarray  # (M, W) unfused, as in `Distributions`
    queries: tuple[Sequence[VoxelQuery], ...]  # for each half of the columns, by level


class NoFusion:
    """The fusion stage of the modes without a Bayes filter."""

    def fuse_logits(self, scan: PreprocessedScan, scores: ClassScores) -> PointPrediction:
        """Return the best class of each point."""
        return compute_predictions(scores)

    def integrate_scan(self, scan: PreprocessedScan, moving: np.ndarray) -> None:
        """Add the scores of the last `fuse_logits` to the map, except where `moving` (N,)."""

    def get_map(self) -> SemanticMap:
        return SemanticMap(np.zeros((0, 3)), np.zeros(0, np.uint32), np.zeros(0, np.float32))

    def reset(self) -> None:
        """Discard the temporal state."""


class BayesFilter(NoFusion):
    """Keeps a Dirichlet distribution per voxel, in the frame of `Motion.local_from_rays`.

    A column's posterior is the weighted mean of its own probabilities, its voxel's earlier ones,
    and those of a coarse voxel, which covers distant surfaces that no two scans sample alike.
    A product would make every label certain, since errors in consecutive scans are correlated.
    """

    def __init__(self, classes: Sequence[SemanticClass], executor: Executor) -> None:
        self._executor, self._rules = executor, build_class_rules(classes)
        self._class_ids = np.array([entry.id for entry in classes], np.uint32)
        self._levels = (
            VoxelHashMap(VOXEL_SIZE, len(classes), MAX_VOXEL_COUNT),
            VoxelHashMap(COARSE_VOXEL_SIZE, len(classes), MAX_COARSE_VOXEL_COUNT),
        )
        self._free_space = FreeSpaceHistory(VOXEL_SIZE)
        self._world_from_local, self._drift = np.eye(4), 0.0
        self._update = PendingUpdate(executor)
        self._observation: _Observation | None = None

    def fuse_logits(self, scan: PreprocessedScan, scores: ClassScores) -> PointPrediction:
        self._update.finish()
        indices, projected = scores.column_points.astype(np.int32, copy=False), scan.projected
        own, fused = Distributions.allocate(scores), Distributions.allocate(scores)
        weights, runner_up_odds = np.empty((2, len(indices)), f32)
        points = np.empty((len(indices), 3))
        pose = tuple(scan.motion.local_from_rays[:3].ravel().tolist())

        def fuse_part(part: slice) -> list[VoxelQuery]:
            own.store_softmax(scores, part)
            _locate_columns(
                projected.points, projected.spherical.range, indices[part], pose, points[part],
                weights[part],
            )  # fmt: skip
            queries = [level.query_points(points[part]) for level in self._levels]
            fine, coarse = (
                Prior(query.rows, level.weights, level.evidence)
                for query, level in zip(queries, self._levels, strict=True)
            )
            fuse_columns(
                own.select_rows(part), weights[part], fine, coarse, self._rules.masks,
                fused.select_rows(part), runner_up_odds[part],
            )  # fmt: skip
            return queries

        queries = run_partitioned(self._executor, fuse_part, len(indices))
        observation = _Observation(indices, points, weights, own.probabilities, queries)
        self._observation = None if scores.is_provisional else observation
        return build_prediction(scores, fused)._replace(runner_up_odds=runner_up_odds)

    def integrate_scan(self, scan: PreprocessedScan, moving: np.ndarray) -> None:
        self._update.finish()
        motion = scan.motion
        self._world_from_local = motion.world_from_rays @ np.linalg.inv(motion.local_from_rays)
        if scan.alignment:
            distance = float(np.linalg.norm(scan.alignment.previous_from_current[:3, 3]))
            self._drift += DRIFT_PER_METRE * distance
            self._drift += DRIFT_PER_SECOND * (motion.period or _DEFAULT_PERIOD)
        self._free_space.add_image(scan.projected.image, motion.local_from_rays, self._drift)
        observation, self._observation = self._observation, None
        if observation and len(moving):
            # A copy, since the caller owns `moving` once the scan's result is returned.
            task = partial(self._update_levels, observation, moving.copy(), self._drift)
            self._update.schedule(task, is_deferred=bool(scan.discontinuity))

    def get_map(self) -> SemanticMap:
        """Return the fine voxels, except those that a transient object has vacated."""
        self._update.finish()
        voxels = self._levels[0]
        rows = voxels.get_rows()
        classes, probability = voxels.find_best_classes(rows)
        is_vacated = self._rules.is_transient[classes] & (voxels.times[rows] < self._drift)
        is_vacated[is_vacated] = self._free_space.mask_free_points(voxels.points[rows[is_vacated]])
        rotation, translation = self._world_from_local[:3, :3], self._world_from_local[:3, 3]
        local_points = voxels.points.take(rows[~is_vacated], axis=0)
        points = np.einsum("ij,kj->ik", local_points, rotation) + translation
        return SemanticMap(points, self._class_ids[classes[~is_vacated]], probability[~is_vacated])

    def reset(self) -> None:
        self._update.discard()
        self._observation = None
        for store in (*self._levels, self._free_space):
            store.clear()

    def _update_levels(self, observation: _Observation, moving: np.ndarray, drift: float) -> None:
        weights = observation.weights * ~moving.take(observation.column_points)
        for level, *halves in zip(self._levels, *observation.queries, strict=True):
            query = VoxelQuery(*map(np.concatenate, zip(*halves, strict=True)))
            level.update_voxels(
                observation.points, query, observation.probabilities, weights, drift
            )
            level.prune_voxels(drift - VOXEL_SIZE)


@kernel
def _locate_columns(
    points: np.ndarray,
    ranges: np.ndarray,
    indices: np.ndarray,
    m: tuple[float, ...],
    local: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Fill `local` and `weights` for the `points` at `indices`; a weight is 0 at index -1."""
    for i in range(len(indices)):
        x = y = z = weight = f32(0)
        index = np.uint32(indices[i])
        if indices[i] >= 0 and ranges[index] > 0:
            x, y, z = points[index, 0], points[index, 1], points[index, 2]
            weight = f32(1) / (ranges[index] + f32(RANGE_OFFSET))
        weights[i] = weight
        local[i, 0] = m[0] * x + m[1] * y + m[2] * z + m[3]
        local[i, 1] = m[4] * x + m[5] * y + m[6] * z + m[7]
        local[i, 2] = m[8] * x + m[9] * y + m[10] * z + m[11]
