"""Training batches for recurrent units: the same crop of several consecutive scans."""

import numpy as np

from lidarseg_ros.odometry.alignment import build_motion_image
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
            matches = np.full(len(scan.projected.image.range), -1, np.int32)
            if scan.alignment:  # matches outside the crop have no state
                columns = scan.alignment.matches % width
                in_crop = (columns >= self._columns.start) & (columns < self._columns.stop)
                matches[in_crop] = scan.alignment.matches[in_crop]
            crop = self._crop_scan(scan, targets, np.random.default_rng(sensor_seed))
            crops.append((*crop, build_motion_image(matches, width)[..., self._columns]))
        return crops
