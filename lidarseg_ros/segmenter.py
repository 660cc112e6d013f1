"""The Python API: validates each scan, and runs the pipeline on it."""

import logging
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from numpy.typing import ArrayLike

from lidarseg_ros.errors import LidarsegError, wrap_errors
from lidarseg_ros.fusion.bayes_filter import SemanticMap
from lidarseg_ros.inference.loading import get_thread_count, load_engine
from lidarseg_ros.inference.refinement import SegmentRefiner
from lidarseg_ros.inputs import InputScan, validate_scan
from lidarseg_ros.model.metadata import ModelMetadata
from lidarseg_ros.pipeline import Pipeline
from lidarseg_ros.precompilation import (
    compile_in_parallel,
    create_sample_scans,
    is_cache_cold,
    run_last_stages,
)
from lidarseg_ros.result import Result
from lidarseg_ros.runtime.concurrency import create_executor
from lidarseg_ros.runtime.timer import StageTimer
from lidarseg_ros.scan_data import ScanData
from lidarseg_ros.sensor.profile import SensorProfile
from lidarseg_ros.settings import ENGINE_SETTINGS, SegmenterSettings


class Segmenter:
    """Labels the scans of one sensor, in time order.

    `settings` are the further fields of `lidarseg_ros.settings.SegmenterSettings`.
    """

    _pipeline: Pipeline | None  # None once it is closed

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
        engine = load_engine(validated)
        self.metadata: ModelMetadata = engine.metadata
        self.device = engine.device  # where the network really runs: cpu or cuda
        refiner = SegmentRefiner(validated, engine.metadata) if validated.refine else None
        self._executor = create_executor(get_thread_count(validated))
        self._create_pipeline: Callable[..., Pipeline] = partial(
            Pipeline, engine, refiner, executor=self._executor
        )
        self._apply_settings(validated)

    def __enter__(self) -> "Segmenter":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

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
        inputs = validate_scan(points, pose, stamp, ring, times, viewpoint, up, base)
        return self.process_scan(inputs)[0]

    def process_scan(self, inputs: InputScan) -> tuple[Result, ScanData]:
        """Label a validated scan. The second value is internal, for `mapping` and `adaptation`."""
        if is_cache_cold():
            self._load_kernels()
        return self._get_pipeline().process_scan(inputs, StageTimer())

    def get_map(self) -> SemanticMap:
        """Return the voxel map around the sensor; empty without the Bayes filter."""
        return self._get_pipeline().fusion.get_map()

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
        self._load_kernels()
        self.reset()

    def close(self) -> None:
        """Release the model, the temporal state and the second thread. Later calls raise."""
        self._executor.shutdown()
        self._pipeline, self._create_pipeline = None, _raise_closed

    @property
    def sensor(self) -> SensorProfile | None:
        """The estimated sensor; None until a scan has had enough points."""
        return self._get_pipeline().preprocessor.sensor.profile

    def _get_pipeline(self) -> Pipeline:
        return self._pipeline or _raise_closed()

    def _load_kernels(self) -> None:
        with compile_in_parallel(get_thread_count(self.settings) > 1):
            first, second = (
                self._create_pipeline(self.settings, log_level=logging.DEBUG) for _ in range(2)
            )
            for inputs in create_sample_scans():  # while the second process has the last stages
                first.preprocessor.process_scan(inputs)
            for inputs in create_sample_scans():
                second.process_scan(inputs, StageTimer())
            second.fusion.get_map()
            run_last_stages()

    def _apply_settings(self, settings: SegmenterSettings) -> None:
        pipeline = self._create_pipeline(settings)
        self._pipeline = pipeline
        self.settings, self.classes = settings, pipeline.table.classes


def _raise_closed(*arguments: object, **keywords: object) -> NoReturn:
    raise LidarsegError("this Segmenter is closed")
