"""A bounded hash map from voxels to class evidence."""

from typing import NamedTuple

import numpy as np

from lidarseg_ros.geometry.spherical import f32
from lidarseg_ros.runtime import simd
from lidarseg_ros.runtime.jit import inline_kernel, kernel
from lidarseg_ros.runtime.simd import LANE_COUNT

MAX_VOTE_COUNT = 20  # a voxel's weight is limited to this many times that of the newest vote
_AXIS_MASK = (1 << 21) - 1  # keys repeat every 2^21 voxels, far beyond the map's extent
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_PREFETCH_DISTANCE = 16  # points


class _Table(NamedTuple):
    """Voxels in rows, chained by bucket. Row 0 has no evidence, and stands for a missing voxel."""

    buckets: np.ndarray  # (2^k,) uint32, the first row of each chain
    next_rows: np.ndarray  # (rows,) uint32, the next row of the chain or of the free list
    keys: np.ndarray  # (rows,) int64
    times: np.ndarray  # (rows,) float64, of the last update; infinite for a free row
    vote_counts: np.ndarray  # (rows,) float32; 0 except during an update
    weights: np.ndarray  # (rows,) float32, the sum of the row's evidence
    evidence: np.ndarray  # (rows, W) float32, weighted sums of class probabilities
    points: np.ndarray  # (rows, 3) float64, the last point that fell into the voxel


class VoxelQuery(NamedTuple):
    """The voxels of M points. It is valid until the map changes."""

    keys: np.ndarray  # (M,) int64
    rows: np.ndarray  # (M,) uint32, of `weights` and `evidence`; 0 if the voxel is not stored


class VoxelHashMap:
    """Holds at most `capacity` voxels. Points are (M, 3) float64 metres, in the map's frame."""

    def __init__(self, voxel_size: float, class_count: int, capacity: int) -> None:
        self._voxel_size, self._capacity = voxel_size, capacity
        self._allocate_table(0, class_count)  # the first update allocates the rest
        self._row_count, self._free_row, self._voxel_count = 1, 0, 0

    def __len__(self) -> int:
        return self._voxel_count

    def query_points(self, points: np.ndarray) -> VoxelQuery:
        query = VoxelQuery(np.empty(len(points), np.int64), np.empty(len(points), np.uint32))
        _compute_keys(points.reshape(-1), 1 / self._voxel_size, query.keys)
        _find_rows(*self._table[:3], *query)
        return query

    def get_rows(self) -> np.ndarray:
        """Return the rows of all stored voxels."""
        return np.flatnonzero(self.times[: self._row_count] < np.inf)

    def find_best_classes(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the class index and the probability of the stored voxels at `rows`."""
        classes = self.evidence[: self._row_count].argmax(axis=1)[rows]
        return classes, np.minimum(self.evidence[rows, classes] / self.weights[rows], f32(1))

    def update_voxels(
        self,
        points: np.ndarray,
        query: VoxelQuery,
        probabilities: np.ndarray,
        weights: np.ndarray,
        time: float,
    ) -> None:
        """Add one vote to each voxel: the mean of its points' weighted `probabilities`.

        `probabilities` is (M, W), as in `Distributions`, and `weights` (M,); a point of weight 0 is
        ignored. `time` is any non-decreasing value. The oldest voxels are evicted to fit new ones.
        `query` is that of `points`, and is overwritten.
        """
        if len(self.weights) == 1:
            self._allocate_table(self._capacity, self.evidence.shape[1])
        keys, rows = query
        if len(self) + len(keys) > self._capacity:
            self._evict_voxels(len(np.unique(keys[(rows == 0) & (weights > 0)])))
            _find_rows(*self._table[:3], keys, rows)
        self._row_count, self._free_row, added_count = _insert_keys(
            self._table, keys, weights, rows, self._row_count, self._free_row
        )
        self._voxel_count += added_count
        _add_votes(
            self._table,
            rows,
            points,
            probabilities,
            weights,
            time,
            simd.get_vector_offsets(probabilities),
        )

    def prune_voxels(self, min_time: float) -> None:
        """Remove the voxels whose last update was before `min_time`."""
        self._remove_rows(np.flatnonzero(self.times[: self._row_count] < min_time))

    def clear(self) -> None:
        if self._voxel_count:
            self._table.buckets.fill(0)
        self._row_count, self._free_row, self._voxel_count = 1, 0, 0

    def _allocate_table(self, capacity: int, class_count: int) -> None:
        self._table = table = _Table(
            np.zeros(1 << (capacity - 1).bit_length(), np.uint32),
            next_rows=np.empty(capacity + 1, np.uint32),
            keys=np.empty(capacity + 1, np.int64),
            times=np.empty(capacity + 1),
            vote_counts=np.empty(capacity + 1, np.float32),
            weights=np.empty(capacity + 1, np.float32),
            evidence=simd.allocate_rows(capacity + 1, class_count),
            points=np.empty((capacity + 1, 3)),
        )
        table.times[0], table.weights[0], table.evidence[0] = np.inf, 0, 0
        table.vote_counts[0] = 0
        self.times, self.points = table.times, table.points
        self.weights, self.evidence = table.weights, table.evidence

    def _remove_rows(self, rows: np.ndarray) -> None:
        self._free_row = _unlink_rows(self._table, rows, self._free_row)
        self._voxel_count -= len(rows)

    def _evict_voxels(self, new_count: int) -> None:
        if len(self) + new_count > self._capacity:
            # An eighth more than needed, so that a full map is not partitioned on every scan.
            count = min(len(self) + new_count - self._capacity * 7 // 8, len(self))
            times = self.times[: self._row_count]
            self._remove_rows(np.sort(np.argpartition(times, max(count - 1, 0))[:count]))


@inline_kernel
def _get_bucket(key: int, bucket_count: int) -> np.uint64:
    hashed = np.uint64(key ^ key >> 29) * _HASH_MULTIPLIER
    return hashed >> np.uint64(36) & np.uint64(bucket_count - 1)


@kernel
def _compute_keys(flat_points: np.ndarray, scale: float, keys: np.ndarray) -> None:
    for i in range(len(keys)):
        x = np.int64(np.floor(flat_points[3 * i] * scale)) & _AXIS_MASK
        y = np.int64(np.floor(flat_points[3 * i + 1] * scale)) & _AXIS_MASK
        z = np.int64(np.floor(flat_points[3 * i + 2] * scale)) & _AXIS_MASK
        keys[i] = x << 42 | y << 21 | z


@kernel
def _find_rows(
    buckets: np.ndarray,
    next_rows: np.ndarray,
    stored_keys: np.ndarray,
    keys: np.ndarray,
    rows: np.ndarray,
) -> None:
    for i in range(len(keys)):  # a separate pass without branches, so that cache misses overlap
        rows[i] = buckets[_get_bucket(keys[i], len(buckets))]
    for i in range(len(keys)):
        row, ahead = rows[i], rows[np.uint64(min(i + _PREFETCH_DISTANCE, len(rows) - 1))]
        simd.prefetch(stored_keys, ahead)
        simd.prefetch(next_rows, ahead)
        while row and stored_keys[row] != keys[i]:
            row = next_rows[row]
        rows[i] = row


@kernel
def _insert_keys(
    table: _Table,
    keys: np.ndarray,
    point_weights: np.ndarray,
    rows: np.ndarray,
    row_count: int,
    free_row: int,
) -> tuple[int, int, int]:
    """Give the `rows` that are 0 a new voxel, and set those of points without weight to 0.

    Return the new `row_count` and `free_row`, and the number of new voxels.
    """
    buckets, next_rows, stored_keys, _, vote_counts, weights, evidence, _ = table
    width, added_count = evidence.shape[1], 0
    for i in range(len(keys)):
        if not point_weights[i] > 0:
            rows[i] = 0
        elif not rows[i]:
            key = keys[i]
            bucket = _get_bucket(key, len(buckets))
            row = buckets[bucket]
            while row and stored_keys[row] != key:
                row = next_rows[row]
            if not row:
                if free_row:
                    row, free_row = np.uint32(free_row), np.int64(next_rows[free_row])  # type: ignore
                elif row_count < len(stored_keys):
                    row, row_count = np.uint32(row_count), row_count + 1
                else:
                    continue  # this scan alone exceeds the capacity
                next_rows[row], buckets[bucket], stored_keys[row] = buckets[bucket], row, key
                vote_counts[row] = weights[row] = 0
                for c in range(0, width, LANE_COUNT):
                    simd.store(evidence, row * width + c, simd.broadcast(f32(0)))
                added_count += 1
            rows[i] = row
    return row_count, free_row, added_count


@kernel
def _add_votes(
    table: _Table,
    rows: np.ndarray,
    points: np.ndarray,
    probabilities: np.ndarray,
    point_weights: np.ndarray,
    time: float,
    vectors: tuple[int, ...],
) -> None:
    _, _, _, times, vote_counts, weights, evidence, stored_points = table
    width = LANE_COUNT * len(vectors)
    for row in rows:
        vote_counts[row] += f32(1)
    for i in range(len(rows)):
        row, ahead = rows[i], rows[np.uint64(min(i + _PREFETCH_DISTANCE, len(rows) - 1))]
        simd.prefetch(stored_points, 3 * ahead)
        simd.prefetch(evidence, ahead * width)
        simd.prefetch(evidence, ahead * width + width - 1)
        if row:
            vote = point_weights[i] / vote_counts[row]
            limit = f32(MAX_VOTE_COUNT) * point_weights[i]
            # Replace part of a saturated voxel's evidence, so that it can still change.
            retained = f32(1) - vote / weights[row] if weights[row] > limit else f32(1)
            weights[row], times[row] = retained * weights[row] + vote, time
            for c in range(0, width, LANE_COUNT):
                added = simd.load(probabilities, i * width + c) * vote
                total = simd.load(evidence, row * width + c) * retained + added
                simd.store(evidence, row * width + c, total)
            x, y, z = points[i, 0], points[i, 1], points[i, 2]
            stored_points[row, 0], stored_points[row, 1], stored_points[row, 2] = x, y, z
    for row in rows:
        vote_counts[row] = 0


@kernel
def _unlink_rows(table: _Table, rows: np.ndarray, free_row: int) -> int:
    """Move `rows` from their chains to the free list, and return its new first row."""
    buckets, next_rows = table.buckets, table.next_rows
    for row in rows[::-1]:
        bucket = _get_bucket(table.keys[row], len(buckets))
        previous = buckets[bucket]
        if previous == row:
            buckets[bucket] = next_rows[row]
        else:
            while next_rows[previous] != row:
                previous = next_rows[previous]
            next_rows[previous] = next_rows[row]
        next_rows[row], table.times[row], free_row = free_row, np.inf, row
    return free_row
