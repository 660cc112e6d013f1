"""Training batches for range-image networks: crops of the preprocessing stage's output."""

from collections.abc import Iterator

import numpy as np
from torch.utils.data import Dataset

from lidarseg_ros.inputs import InputScan
from lidarseg_ros.model.classes import UNLABELLED, get_macro_indices
from lidarseg_ros.preprocessing.preprocessor import ScanPreprocessor
from lidarseg_ros.scan_data import ScanData
from lidarseg_ros.settings import SegmenterSettings
from lidarseg_ros.training.config import TrainingConfig
from lidarseg_ros.training.sources import ScanPool
from lidarseg_ros.training.targets import Scan, Window, get_target_rows
from lidarseg_ros.training.transforms.channels import perturb_channels, rotate_channels
from lidarseg_ros.training.transforms.factory import build_augmentation
from lidarseg_ros.training.transforms.sprite_bank import HardNegativeMiner

# Network input (6, H, W) and int32 targets (H, W); in a sequence also the motion input.
Sample = tuple[np.ndarray, ...]
_FREQUENCY_SAMPLE_SIZE = 240  # crops
_DEFAULT_SETTINGS = SegmenterSettings.model_validate({})


class RangeCropDataset(Dataset[Sample]):
    """One item is one batch, and depends only on the seed and its step."""

    def __init__(
        self, pool: ScanPool, config: TrainingConfig, miner: HardNegativeMiner | None = None
    ) -> None:
        self._pool, self._config = pool, config
        self.members = pool.targets.members
        self.macro = get_macro_indices(config.model.classes, config.model.macro_classes)[1]
        width = config.model.projection.width
        crop = width if config.replay else min(config.crop_width, width)
        self._columns = slice((width - crop) // 2, (width + crop) // 2)
        self._bearings = -np.pi * crop / width, np.pi * crop / width
        self.augmentation = build_augmentation(config, pool, self._bearings, miner)

    def __len__(self) -> int:
        return self._config.steps

    def __getitem__(self, step: int) -> Sample:
        random = np.random.default_rng([self._config.seed, step])
        crops = [self._build_sample(random, row) for row in self._select_visible_rows(step, random)]
        images, targets = (np.stack(part) for part in zip(*crops, strict=True))
        # Swap columns between pairs, so that the network cannot memorise whole scenes.
        for first in range(0, len(crops) - 1, 2):
            split_column = random.integers(targets.shape[-1])
            for array in (images, targets):
                array[[first, first + 1], ..., :split_column] = array[
                    [first + 1, first], ..., :split_column
                ]
        self._apply_random_yaw(images, step)
        return images, targets

    def preprocess_scans(self, window: Window) -> Iterator[ScanData]:
        """Preprocess consecutive ray-frame scans as inference does."""
        preprocessor = ScanPreprocessor(self._config.model, _DEFAULT_SETTINGS, in_ray_frame=True)
        return (preprocessor.process_scan(InputScan(scan.points, pose)) for scan, pose in window)

    def crop_input(self, scan: ScanData) -> np.ndarray:
        """Return the columns of the network input around the +x axis."""
        return scan.network_input[..., self._columns]

    def crop_targets(self, scan: ScanData, targets: np.ndarray) -> np.ndarray:
        """Return the same columns of the pixels' targets, given the points' `targets` (N,)."""
        image = scan.image
        source = image.source.reshape(image.grid[:2])[:, self._columns]
        return np.append(targets, np.int32(UNLABELLED))[source]

    def _apply_random_yaw(self, images: np.ndarray, step: int) -> np.ndarray:
        """Rotate x and y in place, since crops are cut around +x. Returns the complex rotations."""
        config = self._config
        random = np.random.default_rng([config.seed, step, 1])
        angles = random.uniform(0, 2 * np.pi, config.batch_size // config.window)
        rotations = np.tile(np.exp(1j * angles), config.window)
        rotate_channels(images, rotations[:, None, None])
        return rotations

    def _select_visible_rows(self, step: int, random: np.random.Generator) -> list[int | None]:
        """Return the class that each crop must show. An organised batch is of one macro class."""
        config = self._config
        if not config.methods.organised_batches:
            return [None] * config.batch_size
        related = np.flatnonzero(self.macro == step % (self.macro.max() + 1))
        return np.resize(random.permutation(related), config.batch_size).tolist()

    def _draw_scan(self, random: np.random.Generator, visible_row: int | None) -> Scan:
        return self.augmentation(self._pool.draw_scan(random, visible_row), random, visible_row)

    def _draw_window(self, random: np.random.Generator) -> Window:
        return self.augmentation.augment_window(self._pool.draw_window(random), random)

    def _build_sample(self, random: np.random.Generator, visible_row: int | None) -> Sample:
        scan = self._draw_scan(random, visible_row)
        (preprocessed,) = self.preprocess_scans([(scan, np.eye(4))])
        return self._crop_scan(preprocessed, scan.targets, random)

    def _crop_scan(
        self, scan: ScanData, targets: np.ndarray, random: np.random.Generator
    ) -> Sample:
        channels = self.crop_input(scan)
        perturb_channels([channels], self._config.augmentation.no_intensity, random)
        return channels, self.crop_targets(scan, targets)

    def estimate_target_frequencies(self) -> np.ndarray:
        """Return each target row's share of the labelled pixels in the first batches."""
        steps = range(min(len(self), _FREQUENCY_SAMPLE_SIZE // self._config.batch_size + 1))
        targets = np.concatenate([self[step][1].ravel() for step in steps])
        rows = get_target_rows(targets)
        counts = np.bincount(rows[rows >= 0], minlength=len(self.members))
        return counts / max(int(counts.sum()), 1)
