"""The network stage: runs an engine on a preprocessed scan."""

from concurrent.futures import Executor

import numpy as np

from lidarseg_ros.inference.decoding import gather_by_column
from lidarseg_ros.inference.engine import Engine
from lidarseg_ros.inference.knn import vote_pixels
from lidarseg_ros.inference.scores import ClassScores, compute_distributions
from lidarseg_ros.model.metadata import INPUT_CHANNELS
from lidarseg_ros.model.point_input import PointInputSpec
from lidarseg_ros.preprocessing.point_sampler import PointSampler
from lidarseg_ros.preprocessing.preprocessor import PreprocessedScan


class Predictor:
    """Computes the unfused class scores of each scan."""

    def predict_logits(self, scan: PreprocessedScan) -> ClassScores:
        raise NotImplementedError

    def reset(self) -> None:
        """Discard the temporal state."""


class PixelPredictor(Predictor):
    """Runs a range-image network on each scan alone. The columns of its scores are pixels."""

    def __init__(self, engine: Engine, executor: Executor) -> None:
        self._engine, self._executor = engine, executor

    def predict_logits(self, scan: PreprocessedScan) -> ClassScores:
        return self._compute_scores(scan, is_mirrored=False)

    def _compute_scores(self, scan: PreprocessedScan, is_mirrored: bool) -> ClassScores:
        metadata = scan.metadata
        mapping = self._executor.submit(_map_columns, scan, is_mirrored)
        image = mirror_image(scan.network_input) if is_mirrored else scan.network_input
        logits = self._run_network(scan, image).reshape(len(metadata.classes), -1)
        logits = np.ascontiguousarray(logits)
        scores = ClassScores(logits, *mapping.result(), temperature=metadata.temperature)
        if metadata.knn:
            classes = compute_distributions(scores).classes
            pixel_columns = _get_pixel_columns(scan, is_mirrored)
            pixels = vote_pixels(scan.projected, classes.take(pixel_columns), metadata.knn)
            scores = scores._replace(point_columns=gather_by_column(pixel_columns, pixels))
        return scores

    def _run_network(self, scan: PreprocessedScan, image: np.ndarray) -> np.ndarray:
        return self._engine.predict_pixel_logits(image)


class MirroringPredictor(PixelPredictor):
    """Mirrors every second scan, so that fusion averages less correlated errors.

    The columns of such a scan's scores are the pixels of the mirrored image.
    """

    _mirrors_next = False

    def predict_logits(self, scan: PreprocessedScan) -> ClassScores:
        is_mirrored, self._mirrors_next = self._mirrors_next, not self._mirrors_next
        return self._compute_scores(scan, is_mirrored)

    def reset(self) -> None:
        self._mirrors_next = False


class RecurrentPredictor(PixelPredictor):
    """Runs the recurrent units too. A discontinuity has no motion input, which zeroes them."""

    def _run_network(self, scan: PreprocessedScan, image: np.ndarray) -> np.ndarray:
        return self._engine.predict_recurrent_logits(image, scan.motion_input)


class PointPredictor(Predictor):
    """Runs a point network. The columns of its scores are the sampled points."""

    def __init__(self, engine: Engine, spec: PointInputSpec) -> None:
        self._engine, self._sampler = engine, PointSampler(spec)

    def predict_logits(self, scan: PreprocessedScan) -> ClassScores:
        rows, point_rows, indices = self._sampler.sample_points(scan)
        if not len(indices):
            logits = np.zeros((len(scan.metadata.classes), 1), np.float32)
            return ClassScores(logits, point_rows, np.array([-1]), is_provisional=True)
        logits = np.ascontiguousarray(self._engine.predict_point_logits(scan.network_input, rows).T)
        is_provisional = not self._sampler.has_full_history
        return ClassScores(logits, point_rows, indices, is_provisional, scan.metadata.temperature)

    def reset(self) -> None:
        self._sampler.reset()


def mirror_image(image: np.ndarray) -> np.ndarray:
    """Return the network input `image` (6, H, W) mirrored in y."""
    mirrored = image[..., ::-1].copy()
    mirrored[INPUT_CHANNELS.index("y")] *= -1
    return mirrored


def _get_pixel_columns(scan: PreprocessedScan, is_mirrored: bool) -> np.ndarray:
    """Return each pixel's column of the scores. This permutation is its own inverse."""
    image = scan.projected.image
    pixels = np.arange(len(image.source), dtype=np.int32).reshape(-1, image.grid.width)
    return (pixels[:, ::-1] if is_mirrored else pixels).ravel()


def _map_columns(scan: PreprocessedScan, is_mirrored: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return `point_columns` and `column_points` of `ClassScores`."""
    source = scan.projected.image.source
    pixels = scan.projected.pixels if scan.metadata.is_imported else scan.nearest_pixels
    if not is_mirrored:
        return pixels, source
    pixel_columns = _get_pixel_columns(scan, is_mirrored)
    return gather_by_column(pixel_columns, pixels), gather_by_column(source, pixel_columns)
