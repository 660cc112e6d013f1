"""Finds the points of a training scan that a trained model takes for certain classes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.inputs import InputScan
from lidarseg_ros.networks import get_base_network
from lidarseg_ros.networks.serialisation import load_weights
from lidarseg_ros.preprocessing.preprocessor import ScanPreprocessor
from lidarseg_ros.settings import SegmenterSettings
from lidarseg_ros.training.targets import Scan
from lidarseg_ros.training.transforms.sensors import SelectRings

_MIN_PROBABILITY = 0.2  # a model is rarely certain of an error on its own training scans


class FalsePositiveMiner:
    """A `HardNegativeMiner` that runs the weights file `path` for the classes `class_names`."""

    def __init__(self, path: Path, class_names: Sequence[str]) -> None:
        network, self._metadata = load_weights(path)
        self._network, self.class_names = get_base_network(network), class_names
        names = [entry.name for entry in self._metadata.classes]
        for name in sorted(set(class_names) - set(names)):
            raise LidarsegError(f"hard_negatives: {path} has no class {name!r}")
        self._indices = [names.index(name) for name in class_names]

    def find_positives(self, scan: Scan, random: np.random.Generator) -> Scan:
        """Dense scans are thinned to 16 to 32 beams first, where most of the errors occur."""
        scan, settings = SelectRings()(scan, random), SegmenterSettings.model_validate({})
        preprocessor = ScanPreprocessor(self._metadata, settings, in_ray_frame=True)
        preprocessed = preprocessor.process_scan(InputScan(scan.points))
        with torch.no_grad():
            logits = self._network(torch.from_numpy(preprocessed.network_input)[None])[0]
        probabilities = logits.softmax(0)[self._indices].sum(0).flatten().numpy()
        indices = preprocessed.image.source[probabilities > _MIN_PROBABILITY]
        indices = indices[indices >= 0]
        return Scan(scan.points[indices], scan.targets[indices])
