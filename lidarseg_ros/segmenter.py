"""The Python API: runs the pipeline's stages on each scan."""

import logging
import os
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lidarseg_ros.errors import LidarsegError, wrap_errors
from lidarseg_ros.fusion.bayes_filter import SemanticMap
from lidarseg_ros.inference.engine import Engine
from lidarseg_ros.inference.loading import get_thread_count, load_engine
from lidarseg_ros.inference.refinement import NoRefiner, SegmentRefiner
from lidarseg_ros.inputs import validate_scan
from lidarseg_ros.model.classes import SemanticClass
from lidarseg_ros.model.metadata import ModelMetadata
from lidarseg_ros.precompilation import (
    create_sample_points,
    run_last_stages,
    start_compiler_process,
)
from lidarseg_ros.preprocessing.preprocessor import PreprocessedScan
from lidarseg_ros.result import Result, build_result
from lidarseg_ros.runtime.concurrency import create_executor
from lidarseg_ros.runtime.jit import compilation_monitor
from lidarseg_ros.runtime.timer import StageTimer
from lidarseg_ros.sensor.profile import SensorProfile
from lidarseg_ros.settings import ENGINE_SETTINGS, SegmenterSettings
from lidarseg_ros.stages import create_stages


class Segmenter:
    """Labels the scans of one sensor, in time order.

    `settings` are the further fields of `lidarseg_ros.settings.SegmenterSettings`.
    """

    last_scan: PreprocessedScan  # of the latest call; internal, for `mapping` and the viewer

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        temporal: str = "auto",
        device: str = "auto",
        **settings: Any,
    ) -> None:
        settings.update(model=model and os.fspath(model), temporal=temporal, device=device)
        with wrap_errors("settings"):
            validated = SegmenterSettings(**settings)
        self._engine = self._load_engine(validated)
        self._refiner = (
            SegmentRefiner(validated, self.metadata.classes) if validated.refine else NoRefiner()
        )
        self._executor = create_executor(get_thread_count(validated))
        self._apply_settings(validated)
        if get_thread_count(validated) > 1:
            compilation_monitor.on_first_cache_miss = start_compiler_process

    def __call__(
        self,
        points: ArrayLike,
        pose: ArrayLike | None = None,
        stamp: float | None = None,
        ring: ArrayLike | None = None,
        times: ArrayLike | None = None,
        viewpoint: ArrayLike | None = None,
        up: ArrayLike | None = None,
        base: ArrayLike | None = None,
    ) -> Result:
        """Label one scan. `InputScan` gives the shape, unit and frame of each argument."""
        stages, timer = self._stages, StageTimer()
        inputs = validate_scan(points, pose, stamp, ring, times, viewpoint, up, base)
        scan = stages.preprocessor.process_scan(inputs, timer)
        if scan.discontinuity:
            stages.reset_temporal_state()
        scores = stages.predictor.predict_logits(scan)
        timer.end_stage("network")
        prediction = stages.fusion.fuse_logits(scan, scores)
        timer.end_stage("fusion")
        prediction = stages.hysteresis.stabilise_classes(scan, prediction)
        prediction = self._refiner.refine_prediction(scan, prediction)
        stages.tracker.start_scan(scan)
        labels = stages.ground.separate_obstacles(scan, prediction)
        stages.hysteresis.store_labels(scan, labels.label)
        timer.end_stage("labels")
        tracks = stages.tracker.update_tracks(scan, labels)
        stages.fusion.integrate_scan(scan, tracks.moving)
        timer.end_stage("tracks")
        self.last_scan = scan
        return build_result(scan, tracks, timer.seconds)

    def get_map(self) -> SemanticMap:
        """Return the voxel map around the sensor; empty without the Bayes filter."""
        return self._stages.fusion.get_map()

    def change(self, **settings: Any) -> None:
        """Apply other settings, and reset. On an error nothing changes."""
        with wrap_errors("settings"):
            validated = SegmenterSettings(**dict(self.settings) | settings)
        for name in ENGINE_SETTINGS:
            if getattr(validated, name) != getattr(self.settings, name):
                raise LidarsegError(f"{name} cannot change while a model is loaded")
        self._apply_settings(validated)

    def reset(self) -> None:
        """Discard the temporal state and the sensor estimate."""
        self._apply_settings(self.settings)

    def warm_up(self) -> None:
        """Load the compiled kernels and allocate buffers, so that the first scan is not late."""
        points, poses = create_sample_points(), (np.eye(4), np.eye(4) + 0.1 * np.eye(4, k=3))
        calls: list[dict[str, Any]] = [
            {"pose": poses[0], "ring": np.zeros(len(points))},
            {"pose": poses[1], "times": np.arange(len(points))},
        ]
        self._apply_settings(self.settings, logging.DEBUG)
        for arguments in calls:  # first, since a second process may be compiling the last stages
            self._stages.preprocessor.process_scan(validate_scan(points, **arguments))
        self._apply_settings(self.settings, logging.DEBUG)
        for arguments in calls:
            self(points, **arguments)
        run_last_stages()
        self.get_map()
        self.reset()

    @property
    def metadata(self) -> ModelMetadata:
        return self._engine.metadata

    @property
    def classes(self) -> tuple[SemanticClass, ...]:
        return self._stages.ground.classes

    @property
    def device(self) -> str:
        """Where the network really runs: cpu or cuda."""
        return self._engine.device

    @property
    def sensor(self) -> SensorProfile | None:
        """The estimated sensor; None until a scan has had enough points."""
        return self._stages.preprocessor.sensor.profile

    def _load_engine(self, settings: SegmenterSettings) -> Engine:
        return load_engine(settings)

    def _apply_settings(self, settings: SegmenterSettings, log_level: int = logging.INFO) -> None:
        self._stages = create_stages(self._engine, settings, self._executor, log_level)
        self.settings = settings
