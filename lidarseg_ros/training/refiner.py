"""Training Segment-Fusion on instance ids: its samples and its loss."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.geometry.transforms import transform_points
from lidarseg_ros.inference.loading import load_engine
from lidarseg_ros.inference.refinement import get_macro_groups
from lidarseg_ros.inputs import InputScan
from lidarseg_ros.io.datasets import find_labelled_scans
from lidarseg_ros.model.classes import UNLABELLED, get_class_indices
from lidarseg_ros.preprocessing.oversegmentation import oversegment_scan
from lidarseg_ros.preprocessing.preprocessor import ScanPreprocessor
from lidarseg_ros.sensor.ray_frame import estimate_ray_frame
from lidarseg_ros.settings import SegmenterSettings
from lidarseg_ros.training.config import TrainingConfig
from lidarseg_ros.training.module import TrainingModule
from lidarseg_ros.training.range_dataset import Sample
from lidarseg_ros.training.targets import Scan
from lidarseg_ros.training.transforms.factory import build_geometric_augmentation

_PULL_MARGIN, _PUSH_MARGIN = 0.1, 1.5  # margins
_PUSH_WEIGHT = 3.0  # a wrong join spoils far more points than a missed one
_DROPOUT = 0.1  # share of nodes, and of edges


class SegmentGraphDataset(Dataset[Sample]):
    """One scan's segments under the shipped model's labels: features, adjacency, edges, objects."""

    def __init__(self, config: TrainingConfig, data: Path) -> None:
        self._config = config
        directories = [data / name for source in config.sources for name in source.folders]
        self._scans = [scan for directory in directories for scan in find_labelled_scans(directory)]
        if not self._scans:
            raise LidarsegError("nothing to train on: the config has no sources")
        self._settings = SegmenterSettings.model_validate({"device": "cpu", "threads": 1})
        self._engine = load_engine(self._settings)
        self._augment = build_geometric_augmentation(config.augmentation)
        self._frames: dict[Path, np.ndarray] = {}

    def __getitem__(self, step: int) -> Sample:
        random = np.random.default_rng([self._config.seed, step])
        scan = self._scans[random.integers(len(self._scans))]
        points, labels = scan.read()
        if scan.points.parent not in self._frames:
            self._frames[scan.points.parent] = estimate_ray_frame(points)
        points = transform_points(points, self._frames[scan.points.parent])
        # Other mounting heights cause errors like those in unseen scenes.
        points, labels = self._augment(Scan(points, labels), random)
        model = self._engine.metadata
        preprocessor = ScanPreprocessor(model, self._settings, in_ray_frame=True)
        preprocessed = preprocessor.process_scan(InputScan(points))
        predicted = self._engine.predict_pixel_logits(preprocessed.network_input).argmax(axis=0)
        groups = get_macro_groups(model.classes)
        groups[random.random(len(groups)) < _DROPOUT] = -1  # other models have other classes
        pixel_segments, features, edges, adjacent = oversegment_scan(
            preprocessed, predicted.ravel(), groups
        )

        labels = labels[preprocessed.image.source[pixel_segments >= 0]]
        classes = get_class_indices(labels, self._config.model.classes).astype(np.int64)
        objects = np.where(classes == UNLABELLED, -1, classes << 16 | labels >> 16)
        pairs, sizes = np.unique(
            (pixel_segments[pixel_segments >= 0] << 32) + objects + 1, return_counts=True
        )
        pairs, object_ids = pairs[np.argsort(sizes)], np.zeros(len(features), np.int64)
        object_ids[pairs >> 32] = (pairs & 0xFFFFFFFF) - 1  # the largest share is written last

        is_dropped = random.random(len(features)) < _DROPOUT
        adjacent[:, 1:][
            (is_dropped[adjacent] | (random.random(adjacent.shape) < _DROPOUT))[:, 1:]
        ] = -1
        object_ids[is_dropped] = -1
        return features, adjacent, edges[:, (object_ids[edges] >= 0).all(axis=0)], object_ids


def compute_fusion_loss(embeddings: Tensor, edges: Tensor, object_ids: Tensor) -> Tensor:
    """Hinges that pull an object's segments together, and push touching objects apart."""
    known = object_ids >= 0
    objects, index = object_ids[known].unique(return_inverse=True)
    centres = embeddings.new_zeros(len(objects), embeddings.shape[1])
    centres = centres.index_add(0, index, embeddings[known]) / index.bincount()[:, None]
    spread = (embeddings[known] - centres[index]).norm(dim=1)
    gaps = (embeddings[edges[0]] - embeddings[edges[1]]).norm(dim=1)
    same = object_ids[edges[0]] == object_ids[edges[1]]
    hinges = [spread - _PUSH_MARGIN / 2, gaps[same] - _PULL_MARGIN, _PUSH_MARGIN - gaps[~same]]
    means = [hinge.relu().square().sum() / max(len(hinge), 1) for hinge in hinges]
    return 0.1 * means[0] + means[1] + _PUSH_WEIGHT * means[2]


class RefinerModule(TrainingModule):
    """Trains Segment-Fusion's embeddings."""

    def compute_loss(self, batch: Sequence[Tensor]) -> Tensor:
        features, adjacent, edges, object_ids = batch
        return compute_fusion_loss(
            self.network(features, adjacent).to(torch.float32), edges, object_ids
        )
