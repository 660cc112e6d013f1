"""The Lightning modules."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import lightning
import numpy as np
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lidarseg_ros.model.classes import UNLABELLED
from lidarseg_ros.networks import get_base_network
from lidarseg_ros.networks.recurrent import Recurrent
from lidarseg_ros.training import methods
from lidarseg_ros.training.config import TrainingConfig
from lidarseg_ros.training.losses import (
    compute_cross_entropy,
    compute_segmentation_loss,
    get_rows,
    sample_indices,
)
from lidarseg_ros.training.muon import Muon
from lidarseg_ros.training.range_dataset import RangeCropDataset, Sample
from lidarseg_ros.training.replay import ReplayBuffer

_LOSS_SAMPLE_SIZE = 300_000  # of a batch; neighbouring pixels carry nearly the same signal
_METHOD_SAMPLE_SIZE = 6000  # of a batch, for the fairness and contrastive losses
_AUXILIARY_WEIGHT = 0.4
_WARM_UP_SHARE = 0.03  # of the steps


def compute_rate_factor(config: TrainingConfig, step: int) -> float:
    """Return the share of `learning_rate`: a warm-up, a constant, and a linear decay to zero."""
    decay = (1 - step / config.steps) / config.decay_share if config.decay_share else 1.0
    return min((step + 1) / (_WARM_UP_SHARE * config.steps), 1.0, decay)


@dataclass
class _SizedBatches:
    """Gives Lightning the length of an epoch."""

    batches: Iterator[Sequence[Tensor]]
    length: int

    def __iter__(self) -> Iterator[Sequence[Tensor]]:
        return self.batches

    def __len__(self) -> int:
        return self.length


class TrainingModule(lightning.LightningModule):
    """The optimiser, the schedule and the data loading that all networks share."""

    def __init__(
        self, config: TrainingConfig, network: nn.Module, batches: Dataset[Sample]
    ) -> None:
        super().__init__()
        self.config, self.metadata, self.batches = config, config.model, batches
        self.network = network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._replay = config.replay and ReplayBuffer(
            config.replay, config.batch_size, config.crop_width
        )

    def compute_loss(self, batch: Sequence[Tensor]) -> Tensor:
        raise NotImplementedError

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        loss = self.compute_loss(batch)
        self.log("loss", loss, prog_bar=True, batch_size=1)
        return loss

    def train_dataloader(self) -> Iterable[Sequence[Tensor]]:
        """An 'epoch' is the steps up to the next checkpoint, so that resuming is exact."""
        config, start = self.config, self.trainer.global_step
        steps = range(start, min(start + config.save_every, config.steps))
        if not self._replay:
            return self._load_batches(steps)
        batches = self._replay.generate_batches(steps, self._load_batches, config.seed, self.device)
        return _SizedBatches(batches, len(steps))

    def _load_batches(self, indices: range) -> DataLoader:
        config, rank_count = self.config, self.trainer.world_size
        return DataLoader(
            self.batches,
            batch_size=None,
            sampler=[index * rank_count + self.global_rank for index in indices],
            num_workers=config.workers,
            pin_memory=self.device.type == "cuda",
            # Forked workers share the simulated scans and sprites, and keep the allocator settings.
            multiprocessing_context="fork" if config.workers else None,
        )

    def group_parameters(self, parameters: list[nn.Parameter]) -> list[dict]:
        matrices: dict = {"params": [p for p in parameters if p.ndim > 1]}
        return [
            matrices | {"orthogonal": self.config.optimiser == "muon"},
            {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
        ]

    def build_optimiser(self) -> Muon:
        return Muon(
            self.group_parameters([p for p in self.network.parameters() if p.requires_grad]),
            self.config.learning_rate,
            betas=(0.9, 0.99),
            weight_decay=self.config.weight_decay,
        )

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimiser = self.build_optimiser()
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimiser, lambda step: compute_rate_factor(self.config, step)
        )
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class SegmentationModule(TrainingModule):
    """Trains a network that labels pixels or points."""

    members: Tensor  # (target rows, classes)
    weights: Tensor  # (target rows,)
    _features: Tensor  # the last input of the network's head

    def __init__(
        self, config: TrainingConfig, network: nn.Module, dataset: RangeCropDataset
    ) -> None:
        super().__init__(config, network, dataset)
        self.dataset, base = dataset, get_base_network(network)
        if config.freeze:
            base.requires_grad_(False)
        members, frequencies = dataset.members, dataset.estimate_target_frequencies()
        self.register_buffer("members", torch.tensor(members).float())
        # Rare classes weigh more. A coarse label is as frequent as itself and its classes.
        class_count = members.shape[1]
        overlap = members @ frequencies[:class_count]
        overlap[class_count:] += frequencies[class_count:]
        self.register_buffer("weights", torch.tensor((overlap + 0.005) ** -0.5).float())
        if config.methods.contrastive:
            uses_features = config.methods.contrastive_space == "feature"
            width = base.head.weight.shape[1] if uses_features else class_count
            self.prototypes = methods.Prototypes(class_count, width)
            base.head.register_forward_pre_hook(
                lambda _, inputs: setattr(self, "_features", *inputs)
            )

    def forward(self, batch: Sequence[Tensor]) -> Tensor:
        images, _, *other_inputs = batch
        if not isinstance(self.network, Recurrent) or self.config.window < 2:
            return get_base_network(self.network)(images, *other_inputs)
        window_count = len(images) // self.config.window
        states = self.network.build_zero_states(window_count, *images.shape[2:])
        return self.network(images, *other_inputs, *states)[0]

    def compute_loss(self, batch: Sequence[Tensor]) -> Tensor:
        if self.config.freeze:
            get_base_network(self.network).eval()  # its batch statistics are frozen too
        return self.compute_label_loss(self(batch), batch[1])

    def compute_label_loss(self, all_logits: Tensor, all_targets: Tensor) -> Tensor:
        """Return the loss over the labelled pixels or points of the latest forward pass."""
        base, options = get_base_network(self.network), self.config.methods
        logits, targets = _select_labelled(all_logits, all_targets)
        macro = torch.from_numpy(self.dataset.macro).to(self.device)
        macro_members = methods.widen_members(self.members, macro)
        is_coarse = self.global_step < options.curriculum * self.config.steps
        members = macro_members if is_coarse else self.members
        loss_function = compute_cross_entropy if is_coarse else compute_segmentation_loss
        loss = loss_function(logits, targets, members, self.weights)
        for auxiliary in base.auxiliary_logits if base.training else ():
            strided = all_targets[..., :: all_targets.shape[-1] // auxiliary.shape[-1]]
            selected = _select_labelled(auxiliary, strided)
            loss = loss + _AUXILIARY_WEIGHT * compute_cross_entropy(
                *selected, members, self.weights
            )
        if options.hierarchy:
            macro_loss = compute_cross_entropy(logits, targets, macro_members, self.weights)
            loss = loss + options.hierarchy * macro_loss
        if is_coarse or not (options.fairness or options.contrastive):
            return loss
        exact = sample_indices(get_rows(targets) < len(macro), _METHOD_SAMPLE_SIZE)
        logits, classes = logits[exact], get_rows(targets[exact])
        if options.fairness and len(exact):
            loss = loss + options.fairness * methods.compute_fairness_loss(logits, classes, macro)
        if options.contrastive and len(exact):
            embeddings = logits.softmax(1)
            if options.contrastive_space == "feature":
                embeddings = _select_labelled(self._features, all_targets, exact)[0]
            loss = loss + options.contrastive * self.prototypes(embeddings, classes)
        return loss

    def predict_classes(self, batch: Sample) -> np.ndarray:
        """Return the class index of each pixel or point."""
        with torch.no_grad():
            logits = self.eval()([torch.from_numpy(part).to(self.device) for part in batch])
        self.train()
        return logits.argmax(1).cpu().numpy()


def _select_labelled(
    values: Tensor, targets: Tensor, subset: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the values (M, channels) and targets (M,) of the labelled pixels or points."""
    targets = targets.flatten()
    indices = sample_indices(get_rows(targets) != UNLABELLED, _LOSS_SAMPLE_SIZE)
    indices = indices if subset is None else indices[subset]
    return values.movedim(1, -1).flatten(0, -2).index_select(0, indices).float(), targets[indices]
