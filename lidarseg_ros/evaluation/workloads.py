"""Variants of a drive's scans for timing: more points, or the fields of a stock driver."""

import logging
from collections.abc import Sequence

import numpy as np

from lidarseg_ros.inputs import validate_scan
from lidarseg_ros.io.scans import Scan
from lidarseg_ros.model.metadata import ModelMetadata, ProjectionConfig
from lidarseg_ros.preprocessing.preprocessor import ScanPreprocessor
from lidarseg_ros.settings import SegmenterSettings

SWEEP_SECONDS = 0.1
_RING_IMAGE = ProjectionConfig(height=128, width=512)  # a row for each beam of any common sensor


def repeat_points(scan: Scan, repeat_count: int) -> Scan:
    """Return `scan` with each point `repeat_count` times, with 1 cm of noise on the copies."""
    points, ring, times = (
        None if values is None else np.repeat(values, repeat_count, axis=0)
        for values in (scan.points, scan.ring, scan.times)
    )
    assert points is not None
    if repeat_count > 1:
        points[:, :3] += np.random.default_rng(0).normal(0, 0.01, (len(points), 3))
    return scan._replace(points=points, ring=ring, times=times)


def emulate_stock_driver(scans: Sequence[Scan]) -> list[Scan]:
    """Return `scans` with rings and per-point times, and without poses.

    Missing rings are the estimated beams, from the lowest. Missing times, in seconds, are those
    of a clockwise sweep that starts at -x.
    """
    rings = (
        _estimate_rings(scans) if any(s.ring is None for s in scans) else [s.ring for s in scans]
    )
    return [
        scan._replace(
            ring=ring,
            times=_compute_sweep_times(scan.points) if scan.times is None else scan.times,
            pose=None,
        )
        for scan, ring in zip(scans, rings, strict=True)
    ]


def _estimate_rings(scans: Sequence[Scan]) -> Sequence[np.ndarray | None]:
    settings = SegmenterSettings.model_validate({"temporal": "none"})
    metadata = ModelMetadata(projection=_RING_IMAGE)
    preprocessor = ScanPreprocessor(metadata, settings, log_level=logging.DEBUG)
    rings = []
    for scan in scans:
        pixels = preprocessor.process_scan(validate_scan(scan.points)).pixels
        profile, row_count = preprocessor.sensor.profile, _RING_IMAGE.height
        beam_count = (profile and profile.beams) or row_count
        rows_from_bottom = np.where(pixels >= 0, row_count - 0.5 - pixels // _RING_IMAGE.width, 0)
        rings.append((rows_from_bottom * beam_count / row_count).astype(np.uint16))
    return rings


def _compute_sweep_times(points: np.ndarray) -> np.ndarray:
    azimuth = np.nan_to_num(np.arctan2(points[:, 1], points[:, 0]))
    return (np.pi - azimuth) * (SWEEP_SECONDS / (2 * np.pi))
