"""Training batches for recurrent units: the same crop of several consecutive scans."""

import numpy as np

from lidarseg_ros.model.metadata import MOTION_CHANNELS
from lidarseg_ros.odometry.matching import build_motion_image
from lidarseg_ros.training.range_dataset import RangeCropDataset, Sample


class SequenceDataset(RangeCropDataset):
    """A batch holds the first scan of each window, then the second of each, and so on."""

    def __getitem__(self, step: int) -> Sample:
        config = self._config
        random = np.random.default_rng([config.seed, step])
        windows = [self._build_window(random) for _ in range(config.batch_size // config.window)]
        crops = [crop for time_step in zip(*windows, strict=True) for crop in time_step]
        batch = tuple(np.stack(part) for part in zip(*crops, strict=True))
        self._apply_random_yaw(batch[0], step)
        return batch

    def _build_window(self, random: np.random.Generator) -> list[Sample]:
        window, sensor_seed = self._draw_window(random), random.integers(1 << 62)
        width = self._config.model.projection.width
        crops: list[Sample] = []
        for ((_, targets), _), scan in zip(window, self.preprocess_scans(window), strict=True):
            columns = scan.matches % width  # a match outside the crop has no state
            in_crop = (columns >= self._columns.start) & (columns < self._columns.stop)
            motion = build_motion_image(scan, np.where(in_crop, scan.matches, -1))
            if motion is None:
                motion = np.zeros((len(MOTION_CHANNELS), *scan.image.grid[:2]), np.float32)
            crop = self._crop_scan(scan, targets, np.random.default_rng(sensor_seed))
            crops.append((*crop, motion[..., self._columns]))
        return crops
