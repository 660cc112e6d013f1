"""The recorded scans of a recipe's sources, with their ray frames and poses."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lidarseg_ros.geometry.transforms import transform_points
from lidarseg_ros.inputs import InputScan
from lidarseg_ros.io.datasets import LabelledScan, group_by_sequence, read_sequence_frames
from lidarseg_ros.model.metadata import ModelMetadata
from lidarseg_ros.preprocessing.preprocessor import ScanPreprocessor
from lidarseg_ros.sensor.ray_frame import estimate_ray_frame
from lidarseg_ros.settings import SegmenterSettings
from lidarseg_ros.training.config import Source
from lidarseg_ros.training.targets import NOISY_FLAG, Scan, Targets, look_up_targets

logger = logging.getLogger(__name__)


class RecordedScan(NamedTuple):
    """A labelled scan on disk."""

    files: LabelledScan
    source: Source
    table: np.ndarray  # the target row of each label id
    rays_from_cloud: np.ndarray  # (4, 4)
    stamp: float
    pose: np.ndarray | None  # (4, 4), from the ray frame to the world
    first_scan: Path  # of the trajectory that `pose` belongs to
    teacher_targets: Path | None = None  # an .npy file that replaces the labels

    def read_scan(self) -> Scan:
        """Return the finite points in the ray frame, and their targets."""
        return self.read_instances()[0]

    def read_instances(self) -> tuple[Scan, np.ndarray, np.ndarray]:
        """Also return the instance ids (N,), and a mask (N,) of the labels that are true."""
        points, labels = self.files.read()
        if not np.isfinite(points.sum()):
            finite = np.isfinite(points).all(axis=1)
            points, labels = points[finite], labels[finite]
        instance_ids = labels >> 16
        is_true = instance_ids > 0 if self.source.predicted else np.ones(len(labels), bool)
        if self.teacher_targets:
            targets = np.load(self.teacher_targets)
        else:
            targets = look_up_targets(self.table, labels) | np.int32(NOISY_FLAG) * ~is_true
        return Scan(transform_points(points, self.rays_from_cloud), targets), instance_ids, is_true


def find_recorded_scans(
    source: Source, files: list[LabelledScan], targets: Targets, with_poses: bool
) -> list[RecordedScan]:
    """Prepare `files` of `source`. `with_poses` reads the poses, or else registers the scans."""
    table = targets.build_table(source.labels)
    scans: list[RecordedScan] = []
    for sequence in group_by_sequence(files):
        rays_from_cloud = estimate_ray_frame(sequence[0].read()[0])
        entries = [
            RecordedScan(
                *(scan, source, table, rays_from_cloud, frame.stamp),
                pose=None if frame.pose is None else frame.pose @ np.linalg.inv(rays_from_cloud),
                first_scan=sequence[0].points,
            )
            for scan, frame in zip(
                sequence, read_sequence_frames(sequence, with_poses), strict=True
            )
        ]
        needs_registration = with_poses and entries[0].pose is None
        scans += _register_scans(entries) if needs_registration else entries
    return scans


def _register_scans(scans: list[RecordedScan]) -> Iterator[RecordedScan]:
    """Yield `scans` with estimated poses. Each discontinuity starts a new trajectory."""
    logger.info("%s: no poses, so the scans are registered", scans[0].files.points.parent)
    settings = SegmenterSettings.model_validate({})
    preprocessor = ScanPreprocessor(ModelMetadata(), settings, in_ray_frame=True)
    for scan in scans:
        motion = preprocessor.process_scan(
            InputScan(scan.read_scan().points, None, scan.stamp)
        ).motion
        if motion.discontinuity:
            first_scan = scan.files.points
        yield scan._replace(pose=motion.local_from_rays, first_scan=first_scan)
