"""The network stage: runs an engine on a scan, and relates its sites to the pixels and points."""

from typing import Protocol

import numpy as np

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.inference.engine import Engine, has_temporal_network
from lidarseg_ros.inference.knn import vote_pixels
from lidarseg_ros.model.point_input import PointInputSpec
from lidarseg_ros.odometry.matching import build_motion_image
from lidarseg_ros.preprocessing.point_sampler import PointSampler
from lidarseg_ros.scan_data import NO_INDICES, ScanData


class Predictor(Protocol):
    """Assigns the network's fields of each scan. A discontinuity discards its temporal state."""

    def predict_logits(self, scan: ScanData) -> None: ...


def create_predictor(engine: Engine, temporal: str) -> Predictor:
    if temporal == "convlstm" and not has_temporal_network(engine):
        raise LidarsegError("temporal=convlstm: this model has no recurrent units; use bayes")
    if engine.reads:
        return PointPredictor(engine, engine.reads)
    memory = engine.metadata.memory
    is_requested = temporal == "auto" and memory is not None and memory.used_by_auto
    return PixelPredictor(engine, is_requested or temporal == "convlstm")


class PixelPredictor:
    """Runs a range-image network, whose sites are the pixels."""

    def __init__(self, engine: Engine, is_recurrent: bool) -> None:
        self._engine, self._is_recurrent = engine, is_recurrent
        projection = engine.metadata.projection
        self._pixels = np.arange(projection.height * projection.width, dtype=np.int32)

    def predict_logits(self, scan: ScanData) -> None:
        engine, metadata = self._engine, self._engine.metadata
        if self._is_recurrent:  # without a motion input, the units' state is zeroed
            logits = engine.predict_recurrent_logits(scan.network_input, build_motion_image(scan))
        else:
            logits = engine.predict_pixel_logits(scan.network_input)
        scan.logits = np.ascontiguousarray(logits).reshape(len(metadata.classes), -1)
        scan.site_points, scan.site_pixels = scan.image.points, self._pixels
        scan.pixel_sites = self._pixels | scan.image.source >> 31
        if metadata.knn:
            classes = scan.logits.argmax(axis=0).astype(np.int32)
            scan.point_sites = vote_pixels(scan, classes, metadata.knn)
        else:
            scan.point_sites = scan.pixels if metadata.is_imported else NO_INDICES


class PointPredictor:
    """Runs a point network, whose sites are a sample of the points."""

    def __init__(self, engine: Engine, spec: PointInputSpec) -> None:
        self._engine, self._sampler = engine, PointSampler(spec, engine.metadata)

    def predict_logits(self, scan: ScanData) -> None:
        rows, scan.point_sites, indices = self._sampler.sample_points(scan)
        scan.pixel_sites = np.append(scan.point_sites, np.int32(-1))[scan.image.source]
        scan.is_provisional = not (len(indices) and self._sampler.has_full_history)
        if len(indices):
            logits = self._engine.predict_point_logits(scan.network_input, rows)
            scan.site_points, scan.site_pixels = scan.points[indices], scan.pixels[indices]
        else:
            logits = np.zeros((1, len(self._engine.metadata.classes)), np.float32)
            scan.site_points, scan.site_pixels = np.zeros((1, 4), "f4"), np.zeros(1, np.int32)
        scan.logits = np.ascontiguousarray(logits.T)
