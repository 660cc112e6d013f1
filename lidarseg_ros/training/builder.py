"""Builds the Lightning module of a recipe: its network, initial weights and dataset."""

import logging
from pathlib import Path

import numpy as np
from torch import nn

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.model.metadata import REFINER_NETWORK
from lidarseg_ros.networks import build_network, check_width, get_base_network
from lidarseg_ros.training.config import TrainingConfig
from lidarseg_ros.training.distillation import Teacher
from lidarseg_ros.training.hard_negatives import FalsePositiveMiner
from lidarseg_ros.training.methods import cluster_classes
from lidarseg_ros.training.module import SegmentationModule, TrainingModule
from lidarseg_ros.training.point_dataset import PointCropDataset
from lidarseg_ros.training.range_dataset import RangeCropDataset
from lidarseg_ros.training.refiner import RefinerModule, SegmentGraphDataset
from lidarseg_ros.training.retention import FineTuningModule, build_replay_config
from lidarseg_ros.training.sequence_dataset import SequenceDataset
from lidarseg_ros.training.sources import ScanPool
from lidarseg_ros.training.targets import get_target_rows
from lidarseg_ros.training.transfer import (
    load_initial_weights,
    load_pretrained_weights,
    resolve_weights,
)

logger = logging.getLogger(__name__)
_CONFUSION_BATCHES = 30


def build_module(
    config: TrainingConfig,
    data: Path,
    start: str | None,
    resumes: bool = False,
    teacher: Teacher | None = None,
) -> TrainingModule:
    network = build_network(config.model)
    if config.model.network == REFINER_NETWORK:
        return RefinerModule(config, network, SegmentGraphDataset(config, data))
    check_width(get_base_network(network), config.crop_width, "crop_width")
    if config.pretrained and not resumes:
        load_pretrained_weights(config.pretrained, network)
    if start and not (config.from_scratch or resumes):
        load_initial_weights(start, network, config.model)
    if config.hard_negatives and not (start and config.paste):
        raise LidarsegError("hard_negatives: needs `paste`, and a trained model by start_from")
    miner = None
    if start and config.hard_negatives:
        miner = FalsePositiveMiner(resolve_weights(start), config.hard_negatives)
    dataset = build_dataset(config, network, data, teacher, miner)
    module: SegmentationModule
    if start and config.is_fine_tuning and not config.freeze:
        replay = build_dataset(build_replay_config(config), network, data)
        module = FineTuningModule(config, network, dataset, replay, resolve_weights(start))
    else:
        module = SegmentationModule(config, network, dataset)
    if config.methods.clusters:
        if not start:
            raise LidarsegError("clusters: needs a trained model, by start_from or under `then`")
        dataset.macro = _find_macro_clusters(config, dataset, start, config.methods.clusters)
        names = np.array([entry.name for entry in config.model.classes])
        clusters = [
            tuple(names[dataset.macro == group].tolist()) for group in np.unique(dataset.macro)
        ]
        groups = {" + ".join(group): group for group in clusters}
        logger.info("Macro classes: %s", "; ".join(groups))
        module.metadata = config.model.model_copy(update={"macro_classes": groups})
    return module


def build_dataset(
    config: TrainingConfig,
    network: nn.Module,
    data: Path,
    teacher: Teacher | None = None,
    miner: FalsePositiveMiner | None = None,
) -> RangeCropDataset:
    spec = get_base_network(network).reads
    if spec and (config.replay or miner):
        raise LidarsegError("replay and hard_negatives need a network that labels pixels")
    pool = ScanPool(config, data, spec.scans if spec else 1, with_poses=teacher is not None)
    if config.sources:
        logger.info("Checked %d recorded scans", pool.recorded_count)
    if config.simulation.scans:
        logger.info("Simulated %d scans", config.simulation.scans)
    if teacher:
        pool.recorded_scans = teacher.label_scans(
            pool.recorded_scans, config.model.classes, pool.targets.members
        )
    if spec:
        return PointCropDataset(pool, config, spec)
    return (SequenceDataset if config.window > 1 else RangeCropDataset)(pool, config, miner)


def _find_macro_clusters(
    config: TrainingConfig, dataset: RangeCropDataset, weights: str, count: int
) -> np.ndarray:
    trained = SegmentationModule(config, build_network(config.model), dataset)
    load_initial_weights(weights, trained.network, config.model)
    classes = len(config.model.classes)
    confusion = np.zeros((classes, classes))
    for batch in map(dataset.__getitem__, range(_CONFUSION_BATCHES)):
        rows = get_target_rows(batch[1])
        exact = (rows >= 0) & (rows < classes)
        np.add.at(confusion, (rows[exact], trained.predict_classes(batch)[exact]), 1)
    return np.unique(cluster_classes(confusion, count), return_inverse=True)[1]
