"""Labels `Scan`s, for the node and the commands alike, with separate state for each frame id."""

import logging
from dataclasses import replace

from lidarseg_ros.inputs import validate_scan
from lidarseg_ros.io.scans import Scan
from lidarseg_ros.result import Result
from lidarseg_ros.scan_data import ScanData
from lidarseg_ros.segmenter import Segmenter
from lidarseg_ros.settings import SegmenterSettings

logger = logging.getLogger(__name__)

MAX_FRAME_IDS = 8
_EVICTION_WARNING = (
    f"The clouds have more than {MAX_FRAME_IDS} frame ids, so the temporal state of the least "
    "recent one is discarded: give each sensor its own topic"
)


class Labeller:
    """Keeps a `Segmenter` for each of the latest `MAX_FRAME_IDS` frame ids.

    They share nothing, since an engine holds the recurrent state. `segmenter` is that of the
    latest scan.
    """

    def __init__(self, segmenter: Segmenter) -> None:
        self.segmenter = segmenter
        self._segmenters: dict[str, Segmenter] = {}  # by frame id, least recently used first
        self._has_evicted = False

    def __call__(self, scan: Scan) -> Result:
        return self.process_scan(scan)[0]

    def process_scan(self, scan: Scan) -> tuple[Result, ScanData]:
        is_evicting = False
        # An empty message often has an empty header too: it is no new sensor, and no time jump.
        stamp = scan.stamp if len(scan.points) else None
        if len(scan.points) or scan.frame in self._segmenters:
            is_new = scan.frame not in self._segmenters
            is_evicting = is_new and len(self._segmenters) == MAX_FRAME_IDS
            if is_new:
                self._segmenters[scan.frame] = self._acquire_segmenter(scan.frame)
            self.segmenter = self._segmenters[scan.frame] = self._segmenters.pop(scan.frame)
        hints = scan.viewpoint, scan.up, scan.base
        inputs = validate_scan(scan.points, scan.pose, stamp, scan.ring, scan.times, *hints)
        result, data = self.segmenter.process_scan(inputs)
        if is_evicting:
            result = replace(result, warnings=(*result.warnings, _EVICTION_WARNING))
        return result, data

    def apply_settings(self, settings: SegmenterSettings) -> bool:
        """Apply `settings`; reset and return True if they differ. On an error nothing changes."""
        if is_changed := settings != self.segmenter.settings:
            self.segmenter.change(**dict(settings))
            self._segmenters.clear()
        return is_changed

    def reset(self) -> None:
        """Discard the state of every frame id."""
        self.segmenter.reset()
        self._segmenters.clear()

    def _acquire_segmenter(self, frame: str) -> Segmenter:
        if not self._segmenters:
            return self.segmenter
        if len(self._segmenters) < MAX_FRAME_IDS:
            logger.info("The new frame id %r gets its own sensor estimate and state", frame)
            return Segmenter(**dict(self.segmenter.settings))
        if not self._has_evicted:
            logger.warning(_EVICTION_WARNING)
        self._has_evicted = True
        segmenter = self._segmenters.pop(next(iter(self._segmenters)))
        segmenter.reset()
        return segmenter
