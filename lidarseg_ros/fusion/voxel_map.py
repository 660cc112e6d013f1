"""A bounded hash map from voxels to class votes."""

from typing import Any

import numpy as np

from lidarseg_ros.geometry.spherical import f32
from lidarseg_ros.geometry.voxel_keys import AXIS_BITS, unpack_voxel_keys
from lidarseg_ros.runtime.jit import inner_kernel
from lidarseg_ros.runtime.prefetch import prefetch_element

CANDIDATE_COUNT = 4  # classes that a voxel counts votes for
VOXEL_DTYPE = np.dtype(  # one cache line
    [
        ("key", np.int64),
        ("time", np.int64),  # of the last vote
        ("votes", np.float32, (CANDIDATE_COUNT,)),  # the first is the largest
        ("labels", np.uint16, (CANDIDATE_COUNT,)),
        ("weight", np.float32),  # what `votes` would sum to if no class had been dropped
        ("offset", np.float32, (3,)),  # a position within the voxel, from 0 to 1
        ("hit_count", np.int64),
    ],
    align=True,
)
_WAY_COUNT = 4  # entries of a bucket; each is a tag from the key's hash, then a row
_ROW_BITS = 20
_ROW_MASK = (1 << _ROW_BITS) - 1
_MAX_SKIPPED_ROWS = 16
_BLOCK_MASK = 3 << 2 * AXIS_BITS | 3 << AXIS_BITS | 3
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class VoxelHashMap:
    """At most `capacity` voxels, a power of 2 up to 2^19, behind a set-associative index.

    Times are positive integers. A voxel whose last vote precedes a `min_time` counts as absent, so
    nothing is ever pruned. Rows are taken in turn, which keeps neighbours close in memory. Row 0
    has no votes, and stands for an absent voxel.
    """

    def __init__(self, capacity: int) -> None:
        size = VOXEL_DTYPE.itemsize
        buffer = np.zeros((capacity + 1) * size, np.uint8)
        self.voxels = buffer[-buffer.ctypes.data % size :][: capacity * size].view(VOXEL_DTYPE)
        self.index = np.zeros(max(2 * capacity, _WAY_COUNT), np.uint32)
        self.last_row = 0  # that was taken

    def list_voxels(self, min_time: int, near_cell: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the records of the present voxels, and their positions (M, 3) in voxels."""
        voxels = self.voxels.take(np.flatnonzero(self.voxels["time"] >= min_time))
        cells = unpack_voxel_keys(voxels["key"], near_cell)
        return voxels, cells + voxels["offset"].astype(np.float64)


def find_best_labels(voxels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the label with the most votes in each of `voxels`, and its share of the weight."""
    return voxels["labels"][:, 0], np.minimum(voxels["votes"][:, 0] / voxels["weight"], 1)


@inner_kernel
def _hash_key(index: np.ndarray, key: np.int64) -> tuple[np.uint32, np.uint32]:
    """Return the bucket's first entry, and the tag. A block of 4x4x4 voxels has adjacent ones."""
    block = key & ~_BLOCK_MASK
    hashed = np.uint64(block ^ block >> 29) * _HASH_MULTIPLIER >> np.uint64(32)
    offset = key >> 2 * AXIS_BITS & 3 | (key >> AXIS_BITS & 3) << 2 | (key & 3) << 4
    start = (np.int64(hashed) ^ offset * _WAY_COUNT) & len(index) - _WAY_COUNT
    return np.uint32(start), np.uint32(hashed & ~_ROW_MASK)


@inner_kernel
def prefetch_bucket(index: np.ndarray, key: np.int64) -> None:
    prefetch_element(index, _hash_key(index, key)[0])


@inner_kernel
def look_up_row(index: np.ndarray, key: np.int64) -> np.uint32:
    """Return the row that may hold `key`; see `is_present`. It has no branch."""
    start, tag = _hash_key(index, key)
    row = np.uint32(0)
    for way in range(_WAY_COUNT):
        untagged = np.uint32(index[np.uint32(start + way)] ^ tag)
        row = np.uint32(max(row, untagged * (untagged <= _ROW_MASK)))
    return row


@inner_kernel
def is_present(voxel: Any, key: np.int64, min_time: int) -> Any:
    return (voxel.key == key) & (voxel.time >= min_time)


@inner_kernel
def insert_voxel(
    index: np.ndarray, voxels: np.ndarray, key: np.int64, min_time: int, last_row: int
) -> np.uint32:
    """Return the row of a new voxel without votes: the next absent one, or a nearby old one."""
    row = oldest = np.uint32(last_row % (len(voxels) - 1) + 1)
    for _ in range(_MAX_SKIPPED_ROWS):
        if voxels[oldest].time < min_time:
            break
        row = np.uint32(row % (len(voxels) - 1) + 1)
        oldest = row if voxels[row].time < voxels[oldest].time else oldest
    voxel, (start, tag) = voxels[oldest], _hash_key(index, key)
    replaced, replaced_time = start, np.int64(1 << 62)
    for way in range(_WAY_COUNT):
        entry = index[np.uint32(start + way)]
        time = np.int64(-1 if entry & ~_ROW_MASK == tag else voxels[entry & _ROW_MASK].time)
        replaced = np.uint32(start + way) if time < replaced_time else replaced
        replaced_time = min(time, replaced_time)
    index[replaced], voxel.key, voxel.weight = tag | oldest, key, 0
    for slot in range(CANDIDATE_COUNT):
        voxel.votes[slot] = voxel.labels[slot] = 0
    return oldest


@inner_kernel
def add_vote(voxel: Any, label: np.uint16, vote: np.float32) -> None:
    """A further label replaces the weakest one if it is stronger, and else weakens it."""
    votes, labels = voxel.votes, voxel.labels
    if labels[0] == label:
        votes[0] += vote
        return
    slot = weakest = np.uint32(0)
    for other in range(CANDIDATE_COUNT - 1, 0, -1):
        slot = np.uint32(other) if labels[other] == label else slot
        weakest = np.uint32(other) if not weakest or votes[other] <= votes[weakest] else weakest
    if slot:
        votes[slot] += vote
    else:
        slot = weakest
        labels[slot] = label if vote >= votes[slot] else labels[slot]
        votes[slot] = f32(abs(vote - votes[slot]))
    if votes[slot] > votes[0]:
        votes[0], votes[slot], labels[0], labels[slot] = (
            votes[slot],
            votes[0],
            labels[slot],
            labels[0],
        )
