"""The start-up check that a GPU engine computes the same probabilities as the CPU."""

import logging
from collections.abc import Callable

import numpy as np
from scipy.special import softmax

from lidarseg_ros.errors import LidarsegError, wrap_errors
from lidarseg_ros.inference.engine import Engine
from lidarseg_ros.model.metadata import MOTION_CHANNELS
from lidarseg_ros.model.point_input import AGE, COLUMN, FEATURES, POINT_COLUMN_COUNT, ROW

logger = logging.getLogger(__name__)
_TOLERANCE = 0.02  # of the mean total variation distance


def select_validated_engine(
    reference: Engine, build_engine: Callable[[bool], Engine], half: bool
) -> Engine:
    """Return `build_engine(half)` if it matches `reference`, falling back to float32."""
    expected = _compute_probabilities(reference)

    def build_validated_engine(half: bool) -> Engine:
        with wrap_errors("CUDA cannot be used", Exception):
            engine = build_engine(half)
            errors = np.abs(_compute_probabilities(engine) - expected)
            distance = errors.sum(axis=1).mean(axis=1).max() / 2
            if not distance < _TOLERANCE:
                raise ValueError(f"its probabilities differ from the CPU's by {distance:.2f}")
            return engine

    if half:
        try:
            return build_validated_engine(True)
        except LidarsegError as error:
            logger.info("Not in half precision. %s", error)
    return build_validated_engine(False)


def _compute_probabilities(engine: Engine) -> np.ndarray:
    """Return probabilities (runs, classes, N) for a deterministic synthetic range image.

    A second run uses any recurrent units, with the state from the image with its rows reversed.
    """
    size = engine.metadata.projection
    row, column = np.indices((size.height, size.width)) + 0.5
    elevation, azimuth = (
        np.radians(3 - 28 * row / size.height),
        np.pi * (1 - 2 * column / size.width),
    )
    wall_distance = 16 + 6 * np.sin(3 * azimuth) + 3 * np.sign(np.sin(11 * azimuth))
    distance = np.minimum(wall_distance, 1.73 / np.maximum(-np.tan(elevation), 1e-3))
    xyz = distance * np.array([np.cos(azimuth), np.sin(azimuth), np.tan(elevation)])
    intensity = 0.3 + 0.1 * np.sin(5 * distance)
    image = np.array([distance / np.cos(elevation), *xyz, intensity, np.ones_like(row)], np.float32)
    if engine.reads:
        current = np.zeros((row[:, ::8].size, POINT_COLUMN_COUNT), np.float32)
        current[:, FEATURES] = image[:5, :, ::8].reshape(5, -1).T
        current[:, ROW], current[:, COLUMN] = row[:, ::8].ravel(), column[:, ::8].ravel()
        rows = np.tile(current, (engine.reads.scans, 1))
        rows[:, AGE] = np.arange(len(rows)) // len(current)
        return softmax(engine.predict_point_logits(image, rows).T[None], axis=1)
    logits = [engine.predict_pixel_logits(image)]
    if engine.metadata.memory:
        engine.predict_recurrent_logits(image[:, ::-1].copy(), None)
        motion = np.zeros((len(MOTION_CHANNELS), *row.shape), np.float32)
        motion[-1] = 1
        logits.append(engine.predict_recurrent_logits(image, motion))
    return softmax(np.reshape(logits, (len(logits), -1, row.size)), axis=1)
