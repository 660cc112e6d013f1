"""Loads every kernel. A cold cache is filled by two processes, which share numba's disk cache.

numba's compiler holds a global lock, so threads do not help. A kernel that the second process has
not stored in time is compiled by the first as usual.
"""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from lidarseg_ros.emission.decision import decide_points
from lidarseg_ros.emission.emitter import Emitter
from lidarseg_ros.fusion.bayes_filter import BayesFilter
from lidarseg_ros.geometry.ground_plane import GroundPlane
from lidarseg_ros.geometry.projection import ImageGrid, RangeImage
from lidarseg_ros.geometry.spherical import ELEVATION_BIN_COUNT
from lidarseg_ros.ground.stage import compute_level_frame, estimate_ground
from lidarseg_ros.ground.surface import build_level_surface
from lidarseg_ros.inputs import InputScan, validate_scan
from lidarseg_ros.model.class_table import ClassTable
from lidarseg_ros.model.classes import SEMANTIC_KITTI_OBJECTS
from lidarseg_ros.objects.tracker import ObjectTracker
from lidarseg_ros.runtime.concurrency import InlineExecutor
from lidarseg_ros.runtime.jit import needs_compilation, report_compilation
from lidarseg_ros.scan_data import NO_INDICES, Motion, ScanData

# The child takes the parent's `sys.path`, so that it imports nothing from the working directory.
_PROGRAM = (
    "import gc, sys; gc.disable(); sys.path[:] = sys.argv[1:]; "
    f"import {__name__} as m; m.run_last_stages()"
)


def is_cache_cold() -> bool:
    return needs_compilation(decide_points)


@contextmanager
def compile_in_parallel(has_second_core: bool) -> Iterator[None]:
    """If the cache is cold, log the progress, and run `run_last_stages` in a second process."""
    with ExitStack() as stack:
        if is_cache_cold():
            stack.enter_context(report_compilation())
            if has_second_core:
                stack.callback(stack.enter_context(start_compiler_process()).terminate)
        yield


def start_compiler_process() -> subprocess.Popen[bytes]:
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    return subprocess.Popen([sys.executable, "-c", _PROGRAM, *map(str, sys.path)], **streams)  # type: ignore[call-overload]


def create_sample_scans() -> list[InputScan]:
    """Return two scans of random points, with a level ground and the roof of a vehicle."""
    points = np.random.default_rng(0).uniform([-20, -20, -2, 0], [20, 20, -1, 1], (4000, 4))
    points[::2, 2] = -2
    points[1::20] = points[1::20] * [0.04, 0.04, 0, 1] - [0, 0, 0.4, 0]
    return [
        validate_scan(points, np.eye(4), ring=np.zeros(len(points))),
        validate_scan(points, np.eye(4) + 0.1 * np.eye(4, k=3), times=np.arange(len(points))),
    ]


def run_last_stages() -> None:
    """Run every kernel of the stages after the network, and none of the earlier ones."""
    table, executor, scan = ClassTable(SEMANTIC_KITTI_OBJECTS), InlineExecutor(), _build_scan()
    fusion, emitter = BayesFilter(table, 1.0, executor), Emitter(table, 1.0, executor)
    tracker = ObjectTracker(table, executor)
    # The first process reaches the stages in their order, so this one starts with the last.
    tracker.start_scan(scan)
    tracker.update_tracks(scan)
    emitter.decide_pixels(scan)
    emitter.decide_points(scan)
    estimate_ground(scan, table, None)
    fusion.fuse_logits(scan)
    scan.tracks["moving"] = True
    fusion.remove_moving_sites(scan)


def _build_scan() -> ScanData:
    """Return a scan of one row, with one point in each pixel, and each class in turn."""
    points = create_sample_scans()[0].points[:64]
    pixels, ones = np.arange(len(points), dtype=np.int32), np.ones(len(points), np.float32)
    grid = ImageGrid(1, len(points), np.zeros(ELEVATION_BIN_COUNT, np.int32))
    image = RangeImage(grid, pixels, ones, points, points.ravel(), np.zeros((1, 2), np.int32))
    scan = ScanData(points, pixels, image, GroundPlane(), True, NO_INDICES, ones)
    scan.motion, scan.matches = Motion(np.eye(4), np.eye(6)), np.full_like(pixels, -1)
    class_count = len(SEMANTIC_KITTI_OBJECTS)
    scan.logits = np.zeros((class_count, len(points)), np.float32)
    scan.site_points, scan.point_sites = points, NO_INDICES
    scan.site_pixels = scan.pixel_sites = pixels
    scan.site_classes = pixels % class_count
    scan.pixel_classes = scan.site_classes.astype(np.uint32)
    scan.site_probabilities = scan.pixel_probabilities = scan.pixel_heights = ones
    scan.level_from_rays, scan.surface = compute_level_frame(scan), build_level_surface()
    scan.obstacle_levels, scan.pixel_shapes = ones, np.zeros(len(points), np.uint8)
    return scan
