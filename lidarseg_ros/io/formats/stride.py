"""The plausibility check of `.bin` files, which do not state how many values a point has.

With the true column count, the columns have different distributions: x and y are wide, z is narrow,
intensity is positive. With a wrong one, each column is the same mixture. The measure is the
fraction of the variance that the column index explains, so the order of the points is irrelevant.
"""

import numpy as np

SAMPLE_BLOCK = 840  # values: a multiple of every candidate
_CANDIDATE_COLUMN_COUNTS = (3, 4, 5, 6, 7, 8)
_SAMPLE_BLOCK_COUNT = 8
_MIN_GAIN = 0.01
_MIN_RATIO = 1.1
_MIN_GAIN_OF_MULTIPLE = 0.25  # interleaved beams also repeat after twice the true count
_NOISE_SAMPLES = 40  # divided by the sample count, it bounds the gain that arises by chance
_MAX_IMPLAUSIBLE_FRACTION = 0.1


def find_other_layout(words: np.ndarray, column_count: int) -> str | None:
    """Describe a layout that fits a file's float32 `words` clearly better than `column_count`."""
    block_count = len(words) // SAMPLE_BLOCK
    if block_count > _SAMPLE_BLOCK_COUNT:
        blocks = words[: block_count * SAMPLE_BLOCK].reshape(-1, SAMPLE_BLOCK)
        words = blocks[np.linspace(0, block_count - 1, _SAMPLE_BLOCK_COUNT).astype(int)].ravel()
    with np.errstate(invalid="ignore"):
        # Zero, NaN and the largest float are fillers for missing returns.
        indices = np.flatnonzero((np.abs(words) > 0) & (np.abs(words) < 3e38))
    if not len(indices):
        return None
    values = words[indices].astype(np.float64)
    magnitudes = np.log10(np.abs(values))
    # The low half of a float64, at an even index, has an arbitrary exponent as a float32.
    is_implausible = (np.abs(magnitudes) > 15) & (indices % 2 == 0)
    if is_implausible.mean() > _MAX_IMPLAUSIBLE_FRACTION:
        return "float64 values"
    if _is_padded_pcl_point(words):
        return "8 float32 values for each point"
    features = np.arcsinh(values), magnitudes.clip(-2, 4)
    scores = {
        count: np.mean([_compute_explained_variance(f, indices % count) for f in features])
        for count in _CANDIDATE_COLUMN_COUNTS
    }
    noise = _NOISE_SAMPLES / len(indices)
    best_count = column_count
    for count, score in scores.items():
        min_gain = _MIN_GAIN if count % column_count else _MIN_GAIN_OF_MULTIPLE
        if score > _MIN_RATIO * scores[best_count] + min_gain + noise:
            best_count = count
    return None if best_count == column_count else f"{best_count} float32 values for each point"


def _is_padded_pcl_point(words: np.ndarray) -> bool:
    """A memory dump of PCL's PointXYZI has a constant 1 after z, and padding after intensity."""
    return len(words) >= 16 and bool((words[3::8] == 1).all() and not words[7::8].any())


def _compute_explained_variance(values: np.ndarray, groups: np.ndarray) -> float:
    centred = values - values.mean()
    between = np.bincount(groups, centred) ** 2 / np.maximum(np.bincount(groups), 1)
    return float(between.sum() / max((centred**2).sum(), 1e-9))
