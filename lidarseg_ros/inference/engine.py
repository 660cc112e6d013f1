"""The interface of inference engines."""

from typing import Protocol

import numpy as np

from lidarseg_ros.model.metadata import ModelMetadata
from lidarseg_ros.model.point_input import PointInputSpec


class Engine(Protocol):
    """Runs one model file on one device."""

    metadata: ModelMetadata
    device: str  # where it really runs: cpu or cuda
    reads: PointInputSpec | None  # set if the network labels points, not pixels

    def predict_pixel_logits(self, image: np.ndarray) -> np.ndarray:
        """Return new logits (classes, H, W) for `image` (6, H, W), without any recurrent units."""
        ...

    def predict_recurrent_logits(self, image: np.ndarray, motion: np.ndarray | None) -> np.ndarray:
        """The same with the units, whose state is zeroed if `motion` (3, H, W) is None."""
        ...

    def predict_point_logits(self, image: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return logits (rows of age 0, classes) for the `rows` of `SampledPoints`."""
        ...


def has_temporal_network(engine: Engine) -> bool:
    """Return whether the network uses earlier scans, by recurrent units or in its point input."""
    return bool(engine.metadata.memory or (engine.reads and engine.reads.scans > 1))
