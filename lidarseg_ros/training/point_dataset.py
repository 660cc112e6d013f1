"""Training batches for point networks."""

import numpy as np

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.model.classes import UNLABELLED
from lidarseg_ros.model.point_input import (
    AGE,
    COLUMN,
    FEATURES,
    POINT_COLUMN_COUNT,
    SAMPLE,
    PointInputSpec,
    SampledPoints,
)
from lidarseg_ros.preprocessing.point_sampler import PointSampler
from lidarseg_ros.scan_data import ScanData
from lidarseg_ros.training.config import TrainingConfig
from lidarseg_ros.training.range_dataset import RangeCropDataset, Sample
from lidarseg_ros.training.sources import ScanPool
from lidarseg_ros.training.transforms.channels import perturb_channels, rotate_channels

_AZIMUTH_MARGIN = 0.15  # radians added to the crop per scan of age, since the sensor has moved
_MAX_BATCH_SIZE = 128


class PointCropDataset(RangeCropDataset):
    """A batch is images (B, 6, H, W), the target of each row of age 0, and all rows by age."""

    def __init__(self, pool: ScanPool, config: TrainingConfig, spec: PointInputSpec) -> None:
        if config.batch_size > _MAX_BATCH_SIZE:
            raise LidarsegError(f"batch_size: a point network takes {_MAX_BATCH_SIZE} at most")
        if spec.scans > 1 and (config.paste or config.methods.organised_batches):
            raise LidarsegError("paste and organised_batches need a network that reads one scan")
        super().__init__(pool, config)
        self._spec = spec

    def __getitem__(self, step: int) -> Sample:
        random = np.random.default_rng([self._config.seed, step])
        visible_rows = self._select_visible_rows(step, random)
        images, targets, rows = collate_points(
            [self._build_sample(random, r) for r in visible_rows]
        )
        rotate_channels(rows, self._apply_random_yaw(images, step)[rows[:, SAMPLE].astype(int)])
        return images, targets, rows

    def mask_crop(self, scan: ScanData, margin: float = 0.0) -> np.ndarray:
        """Mask the points within the crop's azimuths, widened by `margin` radians."""
        return np.abs(scan.spherical.azimuth) < self._bearings[1] + margin

    def crop_points(self, scan: ScanData, targets: np.ndarray, sampled: SampledPoints) -> Sample:
        image, (rows, _, indices) = self.crop_input(scan), sampled
        if not len(indices):  # a narrow field of view may miss the crop
            rows = np.zeros((2 * self._spec.scans, POINT_COLUMN_COUNT), np.float32)
            rows[:, AGE] = np.arange(len(rows)) // 2
            targets, indices = np.full(2, UNLABELLED), np.arange(2)
        rows[:, COLUMN] = (rows[:, COLUMN] - self._columns.start).clip(0, image.shape[2] - 0.01)
        return image, targets[indices].astype(np.int32), rows

    def _build_sample(self, random: np.random.Generator, visible_row: int | None) -> Sample:
        if self._spec.scans > 1:
            window = self._draw_window(random)
        else:
            window = [(self._draw_scan(random, visible_row), np.eye(4))]
        sampler = PointSampler(self._spec, self._config.model)
        for age, scan in zip(range(len(window))[::-1], self.preprocess_scans(window), strict=True):
            sampled = sampler.sample_points(scan, self.mask_crop(scan, _AZIMUTH_MARGIN * age))
        image, targets, rows = self.crop_points(scan, window[-1][0].targets, sampled)
        perturb_channels(
            [image, rows[:, FEATURES].T], self._config.augmentation.no_intensity, random
        )
        return image, targets, rows


def collate_points(samples: list[Sample]) -> Sample:
    images, targets, parts = zip(*samples, strict=True)
    rows = np.concatenate(parts)
    rows[:, SAMPLE] = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    if rows[:, AGE].any():
        rows = rows[np.argsort(rows[:, AGE], kind="stable")]
    return np.stack(images), np.concatenate(targets), rows
