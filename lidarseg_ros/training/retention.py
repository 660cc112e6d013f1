"""Fine-tuning that keeps what the starting model knew (Li and Hoiem, Learning without Forgetting).

The starting model's output is the target on unlabelled points, and on simulated scans of other
sensors, scenes and weather. Batch-norm statistics stay as they were.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from lidarseg_ros.model.classes import SEMANTIC_KITTI_OBJECTS, UNLABELLED, SemanticClass
from lidarseg_ros.model.metadata import INPUT_CHANNELS
from lidarseg_ros.networks import get_base_network
from lidarseg_ros.networks.serialisation import load_weights
from lidarseg_ros.training.config import AugmentationConfig, SimulationConfig, TrainingConfig
from lidarseg_ros.training.losses import get_rows, sample_indices
from lidarseg_ros.training.module import SegmentationModule
from lidarseg_ros.training.range_dataset import RangeCropDataset, Sample

_TEMPERATURE = 2.0  # of the distillation; it also constrains the less probable classes
# Partial labels have no negative examples, so their classes spread unless the former is high.
_UNLABELLED_WEIGHT, _REPLAY_WEIGHT = 6.0, 1.0
_NEW_HEAD_LEARNING_RATE = 0.02
_DISTILLATION_SAMPLE_SIZE = 20_000  # pixels or points of a batch
_MAX_REPLAY_SCANS, _REPLAY_DIVISOR = 72, 3  # the latter divides `batch_size`
_REPLAY_AUGMENTATION = AugmentationConfig(obstacles=3, people=1.5, snow=0.15, range_noise=0.3)


def build_replay_config(config: TrainingConfig) -> TrainingConfig:
    """Return the recipe of the simulated crops. Their labels serve only to place objects."""
    model = {"classes": SEMANTIC_KITTI_OBJECTS, "macro_classes": None, "memory": None}
    return TrainingConfig(
        model=config.model.model_copy(update=model),
        simulation=SimulationConfig(scans=min(config.steps, _MAX_REPLAY_SCANS)),
        augmentation=_REPLAY_AUGMENTATION,
        steps=config.steps,
        batch_size=max(config.batch_size // _REPLAY_DIVISOR, 1),
        crop_width=config.crop_width,
        seed=config.seed + 1,
    )


class _ConcatenatedBatches(Dataset[Sample]):
    """Each item is the arrays of `first`'s batch, and then those of `second`'s."""

    def __init__(self, first: RangeCropDataset, second: RangeCropDataset) -> None:
        self._first, self._second = first, second

    def __getitem__(self, step: int) -> Sample:
        return (*self._first[step], *self._second[step])


class FineTuningModule(SegmentationModule):
    """Adds distillation from the weights file `start`, on unlabelled points and on `replay`."""

    class_map: Tensor

    def __init__(
        self,
        config: TrainingConfig,
        network: nn.Module,
        dataset: RangeCropDataset,
        replay: RangeCropDataset,
        start: Path,
    ) -> None:
        super().__init__(config, network, dataset)
        self.batches = _ConcatenatedBatches(dataset, replay)
        reference, metadata = load_weights(start)
        self.reference = get_base_network(reference).requires_grad_(False)
        self.reference.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        old_names = {entry.name for entry in metadata.classes}
        self._adds_classes = any(entry.name not in old_names for entry in config.model.classes)
        self.register_buffer("class_map", build_class_map(metadata.classes, config.model.classes))

    def group_parameters(self, parameters: list[nn.Parameter]) -> list[dict]:
        """The head's rows for added classes start at random, so it then needs a higher rate."""
        if not self._adds_classes:
            return super().group_parameters(parameters)
        head = [*get_base_network(self.network).head.parameters()]
        others = [p for p in parameters if all(p is not each for each in head)]
        return [*super().group_parameters(others), {"params": head, "lr": _NEW_HEAD_LEARNING_RATE}]

    def compute_loss(self, batch: Sequence[Tensor]) -> Tensor:
        base = get_base_network(self.network).eval()
        replay_length = 3 if base.reads else 2
        own, replay = batch[:-replay_length], batch[-replay_length:]
        replay_logits, logits = base(replay[0], *replay[2:]), self(own)
        is_unlabelled = get_rows(own[1]) == UNLABELLED
        if not base.reads:  # empty pixels label no point
            is_unlabelled &= own[0][:, INPUT_CHANNELS.index("hit")] > 0
        return (
            self.compute_label_loss(logits, own[1])
            + _UNLABELLED_WEIGHT * self._distil_reference(logits, own, is_unlabelled)
            + _REPLAY_WEIGHT
            * self._distil_reference(replay_logits, replay, get_rows(replay[1]) >= 0)
        )

    def _distil_reference(self, logits: Tensor, batch: Sequence[Tensor], mask: Tensor) -> Tensor:
        """Return the loss of `logits` against the reference's output, where `mask` is True."""
        indices = sample_indices(mask.flatten(), _DISTILLATION_SAMPLE_SIZE)
        if not len(indices):
            return logits.new_zeros(())
        with torch.no_grad():
            reference = self.reference.eval()(batch[0], *batch[2:] if self.reference.reads else ())
        new, old = (
            each.movedim(1, -1).flatten(0, -2).index_select(0, indices).float()
            for each in (logits, reference)
        )
        return compute_distillation_loss(new, old, self.class_map)


def build_class_map(old: Sequence[SemanticClass], new: Sequence[SemanticClass]) -> Tensor:
    """Return (old, new): 1 for the class of the same name, or else for every added class."""
    is_same = torch.tensor([[a.name == b.name for b in new] for a in old])
    return (is_same | (~is_same.any(1, keepdim=True) & ~is_same.any(0))).float()


def compute_distillation_loss(logits: Tensor, reference: Tensor, class_map: Tensor) -> Tensor:
    """Return the mean KL divergence of `logits` (N, new) from `reference` (N, old).

    The probability of the removed classes is a target for the sum of the added ones. If none was
    added, it is ignored.
    """
    with torch.autocast(logits.device.type, enabled=False):
        expected = (reference / _TEMPERATURE).softmax(1) * class_map.any(1)
        actual = (logits / _TEMPERATURE).softmax(1) @ class_map.T
        divergence = torch.xlogy(expected, expected) - expected * (actual + 1e-8).log()
    return _TEMPERATURE**2 * divergence.sum(1).mean()
