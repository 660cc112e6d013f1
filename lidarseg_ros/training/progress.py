"""The outputs of a run at each checkpoint."""

import logging
from contextlib import nullcontext
from pathlib import Path
from typing import cast

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import RichProgressBar
from lightning.pytorch.loggers import TensorBoardLogger

from lidarseg_ros.evaluation.runner import evaluate_segmenter
from lidarseg_ros.io.atomic import write_atomically
from lidarseg_ros.io.datasets import find_labelled_scans
from lidarseg_ros.networks import get_base_network
from lidarseg_ros.networks.serialisation import save_weights
from lidarseg_ros.segmenter import Segmenter
from lidarseg_ros.training.config import TrainingConfig
from lidarseg_ros.training.held_out import limit_scans, suppress_sensor_logging
from lidarseg_ros.training.module import SegmentationModule, TrainingModule
from lidarseg_ros.training.targets import get_target_rows

logger = logging.getLogger(__name__)
CHECKPOINT = "resume.ckpt"


class ProgressBar(RichProgressBar):
    """Shows the steps and the loss."""

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict:
        return dict(trainer.progress_bar_metrics)  # without the logger's "version number"


class CheckpointCallback(Callback):
    """Every `save_every` steps, writes the checkpoint, the weights, a sample image and a score."""

    def __init__(
        self, config: TrainingConfig, data: Path, output: Path, reads_history: bool
    ) -> None:
        self._config, self._output, self._reads_history = config, output, reads_history
        scans = [scan for name in config.validation for scan in find_labelled_scans(data / name)]
        self._trains_units = bool(config.model.memory) and config.window > 1
        self._validation = limit_scans(scans, 10 if self._trains_units or reads_history else 1)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module, step = cast(TrainingModule, pl_module), trainer.global_step
        weights = self._output / "model.safetensors"
        # Every rank takes part in saving, but only the first writes.
        with (
            write_atomically(self._output / CHECKPOINT)
            if trainer.is_global_zero
            else nullcontext() as temporary_path
        ):
            trainer.save_checkpoint(temporary_path or self._output / CHECKPOINT, weights_only=False)
        if not trainer.is_global_zero:
            return
        save_weights(module.network, module.metadata, weights)
        writer = cast(TensorBoardLogger, trainer.logger).experiment
        if isinstance(module, SegmentationModule) and not get_base_network(module.network).reads:
            writer.add_image(
                "truth above prediction", self._render_sample(module), step, dataformats="HWC"
            )
        report = f"Step {step} of {self._config.steps}: loss {trainer.callback_metrics['loss']:.3f}"
        if self._validation:
            score = self._compute_validation_miou(weights, module.device.type)
            writer.add_scalar("validation mIoU", score, step)
            report += f", validation mIoU {score:.1f}"
        logger.info(report)

    def _render_sample(self, module: SegmentationModule) -> np.ndarray:
        batch = module.dataset[0]
        images, rows = batch[0][-8:], get_target_rows(batch[1][-8:])
        predicted = np.where(images[:, 0] > 0, module.predict_classes(batch)[-8:], -1)
        colours = np.zeros((len(module.members) + 1, 3), np.uint8)  # coarse labels stay black
        for index, entry in enumerate(self._config.model.classes):
            colours[index] = list(bytes.fromhex(entry.colour[1:]))
        return colours[np.vstack([np.hstack(list(rows)), np.hstack(list(predicted))])]

    def _compute_validation_miou(self, weights: Path, device: str) -> float:
        temporal = "convlstm" if self._trains_units else "bayes" * self._reads_history or "none"
        segmenter = Segmenter(weights, temporal, device, threads=torch.get_num_threads())
        with suppress_sensor_logging():
            return evaluate_segmenter(segmenter, self._validation).confusion.compute_mean_iou()
