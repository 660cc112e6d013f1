"""The softmax of a block of sites, for kernels."""

import math

import numpy as np

from lidarseg_ros.geometry.spherical import f32
from lidarseg_ros.runtime.jit import inner_kernel
from lidarseg_ros.runtime.prefetch import prefetch_range

BLOCK_SIZE = 256  # sites whose odds stay in the L1 cache together
_ROW_STRIDE = BLOCK_SIZE + 16  # with a power of 2, the rows of a block would share cache sets
_MIN_EXPONENT = -43.0  # of 2; keeps the odds from becoming denormal, which is slow


def compute_logit_scale(temperature: float) -> np.float32:
    """Return the factor that turns a logit into an exponent of 2."""
    return f32(math.log2(math.e) / temperature)


def allocate_block(class_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the last three arguments of `compute_softmax_block`."""
    odds = np.empty((class_count, _ROW_STRIDE), f32)
    return odds, np.empty(2 * BLOCK_SIZE, f32), np.empty((2, BLOCK_SIZE), np.int32)


@inner_kernel
def get_class_mask(class_count: int) -> np.int32:
    """Return the low bits of a ranking's entry, which hold a class index."""
    return np.int32(0x1F if class_count <= 0x20 else 0xFFF)


@inner_kernel
def compute_softmax_block(
    logits: np.ndarray,
    start: int,
    count: int,
    scale: np.float32,
    odds: np.ndarray,
    totals: np.ndarray,
    ranking: np.ndarray,
) -> None:
    """Process `count` sites of `logits` (classes, M) from `start`.

    `odds` (classes, sites) are relative to the best class, and `totals` are their sums. `ranking`
    (2, sites) holds the best and the second class, under `get_class_mask`.
    """
    first, second, mask = ranking[0], ranking[1], get_class_mask(len(logits))
    maxima = totals[BLOCK_SIZE:]
    for i in range(count):
        maxima[i], totals[i], first[i], second[i] = -np.inf, 0, 0, 0
    for c in range(len(logits)):
        source, row = logits[c][start:], odds[c]
        for i in range(count):
            row[i] = source[i]
            maxima[i] = np.fmax(maxima[i], source[i])  # `max` compiles to a slow masked store
    for c in range(len(logits)):
        prefetch_range(logits[c], start + BLOCK_SIZE, BLOCK_SIZE)
        row, bits = odds[c], np.int32(mask - c)  # of equal odds, the first class wins
        for i in range(count):  # positive floats sort as their bits do
            row[i] = value = compute_power_of_two((row[i] - maxima[i]) * scale)
            key = np.int32(f32(value).view(np.int32) & ~mask | bits)
            totals[i] += value
            second[i] = max(second[i], min(first[i], key))
            first[i] = max(first[i], key)
    for i in range(count):
        first[i], second[i] = ~first[i] & mask, ~second[i] & mask


@inner_kernel
def compute_power_of_two(x: np.float32) -> np.float32:
    """2^x for x <= 0, to a relative error of 1e-5. Unlike `math.exp`, it uses SIMD."""
    x = x if x > f32(_MIN_EXPONENT) else f32(_MIN_EXPONENT)
    exponent = np.floor(x)
    r = x - exponent
    series = f32(0.24128268) + r * (f32(0.05224242) + r * f32(0.01342661))
    bits = f32(f32(1) + r * (f32(0.69304401) + r * series)).view(np.int32)
    return np.int32(bits + (np.int32(exponent) << 23)).view(np.float32)
