"""The Bayes filter's kernel: combines a scan's class probabilities with the map's evidence."""

from typing import NamedTuple

import numpy as np

from lidarseg_ros.geometry.spherical import f32
from lidarseg_ros.inference.scores import Distributions
from lidarseg_ros.runtime import simd
from lidarseg_ros.runtime.jit import kernel
from lidarseg_ros.runtime.simd import LANE_COUNT

COARSE_WEIGHT = 2.0  # of the mean of a coarse voxel, in votes at the point's range
CONFIDENT_PROBABILITY = 0.8  # of a group of classes; see `ClassRules.masks`
_EPSILON = 1e-12
_BLOCK_SIZE = 64  # columns; short loops over a block let the CPU overlap the columns' latencies
_PREFETCH_DISTANCE = 16  # columns
_MAX_INT32 = 0x7FFFFFFF


class Prior(NamedTuple):
    """One level of the map, queried for M columns."""

    rows: np.ndarray  # (M,)
    weights: np.ndarray
    evidence: np.ndarray


def fuse_columns(
    own: Distributions,
    weights: np.ndarray,
    fine: Prior,
    coarse: Prior,
    masks: np.ndarray,
    fused: Distributions,
    runner_up_odds: np.ndarray,
) -> None:
    """Fill `fused` and `runner_up_odds` (M,). `masks` is `ClassRules.masks`."""
    width = masks.shape[2]
    # The argmax is found with the class in the lowest bits of each probability.
    class_mask = (1 << (width - 1).bit_length()) - 1
    class_bits = class_mask - np.arange(width, dtype=np.int32)
    _fuse_columns(
        *own, weights, *fine, *coarse, masks, simd.get_vector_offsets(masks), class_bits, *fused,
        runner_up_odds, np.empty((2, _BLOCK_SIZE), f32),
    )  # fmt: skip


@kernel
def _fuse_columns(
    own: np.ndarray,
    own_classes: np.ndarray,
    weights: np.ndarray,
    fine_rows: np.ndarray,
    fine_weights: np.ndarray,
    fine_evidence: np.ndarray,
    coarse_rows: np.ndarray,
    coarse_weights: np.ndarray,
    coarse_evidence: np.ndarray,
    masks: np.ndarray,
    vectors: tuple[int, ...],
    class_bits: np.ndarray,
    fused: np.ndarray,
    fused_classes: np.ndarray,
    runner_up_odds: np.ndarray,
    scratch: np.ndarray,
) -> None:
    class_count, width, class_mask = masks.shape[1], LANE_COUNT * len(vectors), class_bits[0]
    zeros = simd.broadcast(f32(0))
    for start in range(0, len(weights), _BLOCK_SIZE):
        stop = min(start + _BLOCK_SIZE, len(weights))

        # Gather the evidence that is compatible with the scan's own class.
        for i in range(start, stop):
            column = np.uint64(i)
            ahead = fine_rows[np.uint64(min(i + _PREFETCH_DISTANCE, len(weights) - 1))]
            simd.prefetch(fine_weights, ahead)
            simd.prefetch(fine_evidence, ahead * width)
            simd.prefetch(fine_evidence, ahead * width + width - 1)
            own_class, group = own_classes[column], zeros
            for c in range(0, width, LANE_COUNT):
                members = simd.load(masks, (2 * class_count + own_class) * width + c)
                group = group + simd.load(own, i * width + c) * members
            is_confident = simd.reduce_sum(group) > f32(CONFIDENT_PROBABILITY)
            mask_offset = (is_confident * class_count + own_class) * width

            row, coarse_row = fine_rows[column], coarse_rows[column]
            weight, coarse_weight = weights[column] + f32(_EPSILON), coarse_weights[coarse_row]
            scale, total = f32(COARSE_WEIGHT) * weight / (coarse_weight + f32(_EPSILON)), zeros
            for c in range(0, width, LANE_COUNT):
                evidence = simd.load(coarse_evidence, coarse_row * width + c) * scale
                evidence = evidence + simd.load(fine_evidence, row * width + c)
                evidence = evidence * simd.load(masks, mask_offset + c)
                simd.store(fused, i * width + c, evidence)
                total = total + evidence
            prior_weight = fine_weights[row] + scale * coarse_weight + f32(_EPSILON)
            scratch[0, np.uint64(i - start)] = simd.reduce_sum(total)
            scratch[1, np.uint64(i - start)] = weight * prior_weight

        # Scale it by its share of all the evidence: the remainder of a refuted prior is noise.
        for i in range(stop - start):
            compatible, own_weight = scratch[0, i], scratch[1, i]
            normaliser = f32(1) / (compatible * compatible + own_weight)
            scratch[0, i], scratch[1, i] = compatible * normaliser, own_weight * normaliser

        for i in range(start, stop):
            prior_scale = scratch[0, np.uint64(i - start)]
            own_scale = scratch[1, np.uint64(i - start)]
            highest = second = simd.get_bits(zeros)  # in each lane
            for c in range(0, width, LANE_COUNT):
                mean = simd.load(fused, i * width + c) * prior_scale
                mean = mean + simd.load(own, i * width + c) * own_scale
                simd.store(fused, i * width + c, mean)
                simd.prefetch(own, (i + _BLOCK_SIZE) * width + c)
                simd.prefetch(fused, (i + _BLOCK_SIZE) * width + c)
                keys = simd.get_bits(mean) & ~class_mask | simd.load(class_bits, c)
                second = simd.select_maximum(second, simd.select_minimum(highest, keys))
                highest = simd.select_maximum(highest, keys)
            best = simd.reduce_maximum(highest)
            # Modulo 2^31, subtracting the best key makes it the lowest and keeps the others' order.
            others = simd.select_maximum(highest - best & _MAX_INT32, second - best & _MAX_INT32)
            runner_up = np.int32(simd.reduce_maximum(others) + best & _MAX_INT32)
            fused_classes[np.uint64(i)] = ~best & class_mask
            runner_up_odds[np.uint64(i)] = runner_up.view(f32) / np.int32(best).view(f32)
