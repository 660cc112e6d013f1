"""The replay buffer, which shares the preparation of an image among several steps."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from lidarseg_ros.model.metadata import INPUT_CHANNELS
from lidarseg_ros.training.config import ReplayConfig

BatchLoader = Callable[[range], Iterable[Sequence[Tensor]]]


class ReplayBuffer:
    """Holds the latest prepared batches of whole images (B, 6, H, W) and targets (B, H, W).

    A step's crops depend only on the seed and the step, so a resumed run gets the same ones.
    """

    _images: Tensor
    _targets: Tensor

    def __init__(self, config: ReplayConfig, batch_size: int, crop_width: int) -> None:
        self._reuse, self._batch_size, self._crop_width = config.reuse, batch_size, crop_width
        self._capacity = max(config.size // batch_size, 1)  # batches
        self._next_index = 0  # of the batch that is stored next

    def generate_batches(
        self, steps: range, load: BatchLoader, seed: int, device: torch.device
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the crops of each of `steps`. `load` prepares the batches with given indices."""
        first_index = max(self._next_index, steps[0] // self._reuse + 1 - self._capacity)
        indices = range(first_index, steps[-1] // self._reuse + 1)
        batches = zip(indices, load(indices), strict=True)
        for step in steps:
            while self._next_index <= step // self._reuse:
                self._store_batch(*next(batches), device)
            yield self._sample_crops(torch.Generator().manual_seed(seed * 1_000_003 + step))

    def _store_batch(self, index: int, batch: Sequence[Tensor], device: torch.device) -> None:
        images, targets = (part.to(device, non_blocking=True) for part in batch)
        if not self._next_index:
            self._images, self._targets = (
                part.new_empty(self._capacity * self._batch_size, *part.shape[1:])
                for part in (images, targets)
            )
        start = index % self._capacity * self._batch_size
        self._images[start : start + self._batch_size] = images
        self._targets[start : start + self._batch_size] = targets
        self._next_index = index + 1

    def _sample_crops(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return crops of random images, from random columns. Half of them are mirrored."""
        image_count = min(self._next_index, self._capacity) * self._batch_size
        width, device = self._images.shape[-1], self._images.device
        image_indices, first_columns, is_mirrored = (
            torch.randint(limit, (self._batch_size, 1), generator=generator).to(device)
            for limit in (image_count, width, 2)
        )
        signs = 1 - 2 * is_mirrored
        offsets = torch.arange(min(self._crop_width, width), device=device)
        columns = (first_columns + signs * offsets) % width
        images = self._images[image_indices, :, :, columns].permute(0, 2, 3, 1).contiguous()
        images[:, INPUT_CHANNELS.index("y")] *= signs[..., None]
        return images, self._targets[image_indices, :, columns].mT.contiguous()
