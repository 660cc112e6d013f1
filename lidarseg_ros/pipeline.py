"""The pipeline: the stages that a scan passes through, in their order."""

import logging
from concurrent.futures import Executor

from lidarseg_ros.emission.emitter import Emitter
from lidarseg_ros.fusion.bayes_filter import BayesFilter
from lidarseg_ros.ground.stage import compute_level_frame, estimate_ground
from lidarseg_ros.inference.engine import Engine
from lidarseg_ros.inference.predictors import create_predictor
from lidarseg_ros.inference.refinement import SegmentRefiner
from lidarseg_ros.inference.room_prior import apply_room_prior
from lidarseg_ros.inputs import InputScan
from lidarseg_ros.model.class_table import ClassTable
from lidarseg_ros.objects.tracker import ObjectTracker
from lidarseg_ros.preprocessing.preprocessor import ScanPreprocessor
from lidarseg_ros.result import Result, build_result
from lidarseg_ros.runtime.timer import StageTimer
from lidarseg_ros.scan_data import ScanData
from lidarseg_ros.settings import SegmenterSettings


class Pipeline:
    """Holds the stages, and so all state from scan to scan."""

    def __init__(
        self,
        engine: Engine,
        refiner: SegmentRefiner | None,
        settings: SegmenterSettings,
        executor: Executor,
        log_level: int = logging.INFO,
    ) -> None:
        metadata = engine.metadata
        self.table = ClassTable(metadata.classes)
        self.preprocessor = ScanPreprocessor(metadata, settings, False, log_level, executor)
        self._predictor, self._refiner = create_predictor(engine, settings.temporal), refiner
        self.fusion = BayesFilter(self.table, metadata.temperature, executor)
        self._uses_map = settings.temporal in ("auto", "bayes")
        self._max_step = settings.max_step
        self._tracker = ObjectTracker(self.table, executor)
        self._emitter = Emitter(self.table, metadata.temperature, executor)

    def process_scan(self, inputs: InputScan, timer: StageTimer) -> tuple[Result, ScanData]:
        # Ingest the points into a range image, and register it.
        scan = self.preprocessor.process_scan(inputs, timer)
        if scan.motion.discontinuity:
            self.fusion.reset()
            self._tracker.reset()

        self._predictor.predict_logits(scan)
        apply_room_prior(scan, self.table)
        timer.end_stage("network")

        self.fusion.fuse_logits(scan)
        if self._refiner:
            self._refiner.refine_classes(scan)
        timer.end_stage("fusion")

        # Fit the ground, while the tracker makes the free-space tests that need no classes.
        scan.level_from_rays = compute_level_frame(scan)
        self._tracker.start_scan(scan)
        estimate_ground(scan, self.table, self._max_step)
        self._emitter.decide_pixels(scan)
        timer.end_stage("ground")

        # Track, while the map takes the scan's votes.
        if self._uses_map:
            self.fusion.integrate_scan(scan)
        objects = self._tracker.update_tracks(scan)
        if self._uses_map:
            self.fusion.remove_moving_sites(scan)
        timer.end_stage("tracks")

        decisions = self._emitter.decide_points(scan)
        result = build_result(scan, decisions, objects, timer.seconds)
        timer.end_stage("labels")
        return result, scan
