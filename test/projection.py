"""The ingest stage alone, for tests of what reads a range image."""

from lidarseg_ros.inputs import validate_scan
from lidarseg_ros.sensor.calibrator import SensorCalibrator
from lidarseg_ros.settings import SegmenterSettings


def project_scan(points, height, width, **settings):
    """Return the `ScanData` of `points`, which are in the ray frame."""
    calibrator = SensorCalibrator(height, width, SegmenterSettings(**settings))
    return calibrator.ingest_ray_frame_scan(validate_scan(points), None)
