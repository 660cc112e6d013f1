"""Distillation: a teacher model's soft labels replace predicted and missing labels."""

import hashlib
import logging
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from scipy.sparse import csr_matrix
from scipy.special import softmax

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.geometry.transforms import transform_points
from lidarseg_ros.geometry.voxel_keys import compute_voxel_keys
from lidarseg_ros.inference.engine import Engine
from lidarseg_ros.inference.loading import load_engine
from lidarseg_ros.inference.predictors import create_predictor
from lidarseg_ros.inputs import InputScan
from lidarseg_ros.io.atomic import write_atomically
from lidarseg_ros.model.classes import SemanticClass, get_group_ids
from lidarseg_ros.preprocessing.preprocessor import ScanPreprocessor
from lidarseg_ros.runtime.concurrency import count_cores
from lidarseg_ros.settings import SegmenterSettings
from lidarseg_ros.training.recorded_scans import RecordedScan
from lidarseg_ros.training.targets import SECOND_CLASS_MASK, encode_soft_targets, get_target_rows
from lidarseg_ros.training.transforms.pose import build_yaw_matrix

logger = logging.getLogger(__name__)

# Test-time augmentation: rotations about z, every second one mirrored.
_VIEWS = [build_yaw_matrix(2.4 * n) @ np.diag([1, (-1) ** n, 1, 1]) for n in range(3)]
_CHUNK_SIZE, _MAX_THREAD_COUNT = 40, 12  # scans that are pooled together; each chunk takes 1.5 GB
_VOXEL_SIZE, _POOLED_WEIGHT = 0.2, 0.6


class Teacher:
    """Labels scans with the model file `model`, and stores their targets in `directory`."""

    def __init__(self, model: Path, directory: Path, device: str) -> None:
        self._settings = SegmenterSettings.model_validate(
            {"model": str(model), "device": device, "temporal": "none", "threads": 1}
        )
        self._directory, self._local = directory, threading.local()

    def label_scans(
        self, scans: list[RecordedScan], classes: Sequence[SemanticClass], members: np.ndarray
    ) -> list[RecordedScan]:
        """Return `scans` with `teacher_targets`. `members` is `Targets.members` for `classes`."""
        if len(classes) > SECOND_CLASS_MASK + 1:
            raise LidarsegError(
                f"teacher: soft labels allow {SECOND_CLASS_MASK + 1} classes at most"
            )
        chunks = [
            chunk
            for chunk in _split_trajectories(scans)
            if not all(self._get_path(scan, classes).exists() for scan in chunk)
        ]
        torch_thread_count = torch.get_num_threads()  # the torch engine changes it
        with ThreadPoolExecutor(min(count_cores(), _MAX_THREAD_COUNT)) as executor:
            label_chunk = partial(self._label_chunk, classes=classes, members=members)
            for number, _ in enumerate(executor.map(label_chunk, chunks), 1):
                logger.debug("The teacher has labelled %d of %d chunks", number, len(chunks))
        torch.set_num_threads(torch_thread_count)
        logger.info("The teacher labelled %d scans", sum(map(len, chunks)))
        return [scan._replace(teacher_targets=self._get_path(scan, classes)) for scan in scans]

    def _get_path(self, scan: RecordedScan, classes: Sequence[SemanticClass]) -> Path:
        """Return a path that changes with everything but the teacher that the targets depend on."""
        files = [(path, path.stat().st_mtime_ns) for path in (scan.files.points, scan.files.labels)]
        key = repr((files, scan.source.labels, scan.source.predicted, classes))
        return self._directory / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.npy"

    def _label_chunk(
        self, chunk: list[RecordedScan], classes: Sequence[SemanticClass], members: np.ndarray
    ) -> None:
        if not hasattr(self._local, "engine"):  # an engine's buffers serve one thread
            self._local.engine = load_engine(self._settings)
        loaded = [scan.read_instances() for scan in chunk]
        clouds = [scan.points for scan, _, _ in loaded]
        predicted = [self._predict_probabilities(self._local.engine, c, classes) for c in clouds]
        poses = [np.asarray(scan.pose) for scan in chunk]
        pooled = pool_static_points(clouds, poses, predicted, classes)
        for entry, (scan, _, is_true), probabilities in zip(chunk, loaded, pooled, strict=True):
            # A true or coarse label restricts the teacher to that label's classes.
            rows = get_target_rows(scan.targets)
            known = np.flatnonzero((is_true & (rows >= 0)) | (rows >= len(classes)))
            probabilities[known] = (probabilities[known] + 1e-6) * members.astype("f4")[rows[known]]
            with write_atomically(self._get_path(entry, classes)) as temporary_path:
                np.save(temporary_path, encode_soft_targets(probabilities))

    def _predict_probabilities(
        self, engine: Engine, points: np.ndarray, classes: Sequence[SemanticClass]
    ) -> np.ndarray:
        """Return (N, classes), matched by name. The row of a point that is invalid is zero."""
        names = [entry.name for entry in engine.metadata.classes]
        shared = [(i, names.index(c.name)) for i, c in enumerate(classes) if c.name in names]
        if not shared:
            raise LidarsegError(f"teacher: {self._settings.model} has none of the model's classes")
        preprocessor = ScanPreprocessor(engine.metadata, self._settings, in_ray_frame=True)
        total = np.zeros((len(names), len(points)), np.float32)
        for view in _VIEWS:
            scan = preprocessor.process_scan(InputScan(transform_points(points, view)))
            create_predictor(engine, "none").predict_logits(scan)
            sites = scan.point_sites if len(scan.point_sites) else scan.find_point_pixels()
            logits = scan.logits / np.float32(engine.metadata.temperature)
            total += softmax(logits, axis=0).take(sites, axis=1) * (sites >= 0)
        probabilities = np.zeros((len(points), len(classes)), np.float32)
        for index, teacher_index in shared:
            probabilities[:, index] = total[teacher_index] / len(_VIEWS)
        return probabilities


def pool_static_points(
    clouds: list[np.ndarray],
    poses: list[np.ndarray],
    probabilities: list[np.ndarray],
    classes: Sequence[SemanticClass],
) -> list[np.ndarray]:
    """Blend each point's `probabilities` (N, classes) with the mean of its world-frame voxel.

    Near views weigh most. Points of road users and noise neither change nor contribute.
    """
    movable = [
        i for group in ("vehicles", "people", "noise") for i in get_group_ids(group, classes)
    ]
    own = np.concatenate(probabilities)
    is_static = ~np.isin([entry.id for entry in classes], movable)[own.argmax(axis=1)] & own.any(
        axis=1
    )
    world = [
        transform_points(c, np.linalg.inv(poses[0]) @ p) for c, p in zip(clouds, poses, strict=True)
    ]
    keys = compute_voxel_keys(np.concatenate(world)[:, :3], _VOXEL_SIZE)
    voxels = np.unique(keys, return_inverse=True)[1]
    ranges = np.concatenate([np.linalg.norm(cloud[:, :3], axis=1) for cloud in clouds])
    sums = csr_matrix((is_static / (ranges + 5), (voxels, np.arange(len(own))))) @ own
    means = sums / sums.sum(axis=1, keepdims=True).clip(min=1e-12)
    own += np.float32(_POOLED_WEIGHT) * is_static[:, None] * (means[voxels] - own)
    return np.split(own, np.cumsum([len(cloud) for cloud in clouds[:-1]], dtype=int))


def _split_trajectories(scans: list[RecordedScan]) -> Iterator[list[RecordedScan]]:
    for _, group in groupby(scans, lambda scan: scan.first_scan):
        trajectory = list(group)
        for start in range(0, len(trajectory), _CHUNK_SIZE):
            yield trajectory[start : start + _CHUNK_SIZE]
