"""The scans on which `bench`, `demo` and `models` measure."""

from itertools import islice
from pathlib import Path

from lidarseg_ros.cli.common import track_progress
from lidarseg_ros.io.recordings import open_recording
from lidarseg_ros.io.scans import Scan
from lidarseg_ros.simulation.drive import drive
from lidarseg_ros.simulation.sensors import get_sensor

_MAX_SCAN_COUNT = 100


def load_sample_scans(data: Path | None, sensor: str, scan_count: int) -> list[Scan]:
    """Return the first scans of the recording `data`, or of a simulated drive of `sensor`."""
    scan_count = min(scan_count, _MAX_SCAN_COUNT)
    if data:
        return list(islice(open_recording(data), scan_count))
    simulated = track_progress(drive(get_sensor(sensor), scan_count), "Simulating", scan_count)
    return [Scan(scan.points, None, None, scan.pose, scan.stamp) for scan in simulated]
