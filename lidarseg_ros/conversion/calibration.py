"""The inputs on which an int8 model's activation ranges are measured."""

import logging
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.inference.onnx_engine import OnnxEngine
from lidarseg_ros.inputs import validate_scan
from lidarseg_ros.io.recordings import open_recording
from lidarseg_ros.io.scans import Scan
from lidarseg_ros.odometry.matching import build_motion_image
from lidarseg_ros.preprocessing.preprocessor import ScanPreprocessor
from lidarseg_ros.settings import SegmenterSettings

_SCAN_COUNT = 4  # from the start of each recording


def generate_calibration_inputs(
    model: Path, recordings: Iterable[Path]
) -> Iterator[dict[str, np.ndarray]]:
    """As `generate_scan_inputs`, for the first scans at each path of `recordings`."""
    return generate_scan_inputs(model, (islice(open_recording(p), _SCAN_COUNT) for p in recordings))


def generate_scan_inputs(
    model: Path, sequences: Iterable[Iterable[Scan]]
) -> Iterator[dict[str, np.ndarray]]:
    """Yield the ONNX inputs, recurrent state included, that `Segmenter` would pass to `model`."""
    engine = OnnxEngine(model, 1)
    if engine.reads:
        raise LidarsegError("--int8: only networks that label pixels can be quantised")
    settings = SegmenterSettings.model_validate({})
    for sequence in sequences:
        preprocessor = ScanPreprocessor(engine.metadata, settings, log_level=logging.DEBUG)
        for raw in sequence:
            scan = preprocessor.process_scan(
                validate_scan(
                    raw.points, raw.pose, raw.stamp, raw.ring, raw.times, raw.viewpoint, raw.up
                )
            )
            motion = build_motion_image(scan) if engine.metadata.memory else None
            yield engine.copy_inputs(scan.network_input, motion)
            if engine.metadata.memory:
                engine.predict_recurrent_logits(scan.network_input, motion)
