"""The stages before the network, shared by inference, calibration, rendering and training."""

import logging
from concurrent.futures import Executor, Future
from functools import partial

import numpy as np

from lidarseg_ros.geometry.deskew import Sweep
from lidarseg_ros.inputs import InputScan
from lidarseg_ros.model.metadata import ModelMetadata
from lidarseg_ros.odometry.ego_motion import EgoMotionEstimator, NoOdometry, Odometry
from lidarseg_ros.preprocessing.fixed_projection import apply_fixed_projection
from lidarseg_ros.preprocessing.normalisation import build_network_input
from lidarseg_ros.runtime.concurrency import InlineExecutor
from lidarseg_ros.runtime.timer import StageTimer
from lidarseg_ros.scan_data import ScanData
from lidarseg_ros.sensor.calibrator import SensorCalibrator
from lidarseg_ros.sensor.filler import FillerFilter
from lidarseg_ros.settings import SegmenterSettings

# Metres. KITTI's rays start 0.2 above the origin that imported models were trained with.
_IMPORTED_ORIGIN_TOLERANCE = 0.35


class ScanPreprocessor:
    """Ingests and registers the scans of one sensor, in time order, for the model of `metadata`.

    With `in_ray_frame`, the clouds are already in the ray frame, and each is calibrated alone.
    `log_level` is that of the line that describes the sensor.
    """

    def __init__(
        self,
        metadata: ModelMetadata,
        settings: SegmenterSettings,
        in_ray_frame: bool = False,
        log_level: int = logging.INFO,
        executor: Executor | None = None,
    ) -> None:
        self._metadata, self._settings = metadata, settings
        self._executor, self._in_ray_frame = executor or InlineExecutor(), in_ray_frame
        size = metadata.projection.height, metadata.projection.width
        tolerance = _IMPORTED_ORIGIN_TOLERANCE if metadata.is_imported else 0.0
        self.sensor = SensorCalibrator(*size, settings, self._executor, tolerance, log_level)
        self._filler = FillerFilter()
        self._odometry: Odometry = (
            NoOdometry() if settings.temporal == "none" else EgoMotionEstimator()
        )

    def process_scan(self, inputs: InputScan, timer: StageTimer | None = None) -> ScanData:
        timer, inputs = timer or StageTimer(), self._drop_disabled_fields(inputs)
        sweep = self._odometry.predict_sweep(inputs.stamp, inputs.times)
        if self._in_ray_frame:
            scan = self.sensor.ingest_ray_frame_scan(inputs, sweep)
        else:
            inputs = self._filler.mask_filler(inputs)
            scan = self.sensor.ingest_scan(inputs, sweep)
        pending = [self._start_network_input(scan)]
        timer.end_stage("projection")

        if self.sensor.changed:
            self._odometry.reset()
        reingest = partial(self._reingest_scan, inputs, scan, pending)
        scan = self._odometry.register_scan(scan, inputs.pose, reingest)
        if not self._in_ray_frame:
            self.sensor.update_ego_vehicle(scan)
        scan.network_input = pending[-1].result()
        timer.end_stage("motion")
        return scan

    def _start_network_input(self, scan: ScanData) -> Future[np.ndarray]:
        """Give `scan` the model's projection, and normalise it while it is registered."""
        apply_fixed_projection(scan, self._metadata.projection)
        return self._executor.submit(build_network_input, scan, self._metadata.normalisation)

    def _reingest_scan(
        self, inputs: InputScan, scan: ScanData, pending: list[Future], sweep: Sweep | None
    ) -> ScanData:
        scan = self.sensor.reingest_scan(inputs, sweep, scan)
        pending.append(self._start_network_input(scan))
        return scan

    def _drop_disabled_fields(self, inputs: InputScan) -> InputScan:
        if self._settings.intensity == "ignore":
            inputs = inputs._replace(points=np.pad(inputs.points[:, :3], [(0, 0), (0, 1)]))
        return inputs if self._settings.deskew else inputs._replace(times=None)
