"""Compiles the kernels of the last stages in a second process, while the first compiles the rest.

numba's compiler holds a global lock, so threads do not help. The processes share only numba's disk
cache: a kernel that the second has not stored in time is compiled by the first as usual.
"""

import atexit
import subprocess
import sys

import numpy as np

from lidarseg_ros.geometry.projection import ImageGrid, build_range_image
from lidarseg_ros.geometry.spherical import ELEVATION_BIN_COUNT, to_spherical
from lidarseg_ros.ground.levelling import LevelledScan
from lidarseg_ros.ground.noise import find_solid_points
from lidarseg_ros.ground.obstacles import ObstacleSeparator
from lidarseg_ros.ground.surface import fit_surface
from lidarseg_ros.inference.decoding import PointLabels, PointPrediction
from lidarseg_ros.model.classes import SEMANTIC_KITTI_OBJECTS
from lidarseg_ros.model.metadata import ModelMetadata
from lidarseg_ros.objects.tracker import ObjectTracker
from lidarseg_ros.odometry.ego_motion import Motion
from lidarseg_ros.preprocessing.preprocessor import PreprocessedScan
from lidarseg_ros.runtime.concurrency import InlineExecutor
from lidarseg_ros.runtime.simd import allocate_rows
from lidarseg_ros.sensor.beams import Beams
from lidarseg_ros.sensor.ground_plane import GroundPlane
from lidarseg_ros.sensor.projected_scan import ProjectedScan

_GRID = ImageGrid(1, 64, np.zeros(ELEVATION_BIN_COUNT, np.int32))
# The child takes the parent's `sys.path`, so that it imports nothing from the working directory.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as m; m.run_last_stages()"


def start_compiler_process() -> subprocess.Popen[bytes]:
    """Start `run_last_stages` in a process that ends with this one at the latest."""
    process = subprocess.Popen(
        [sys.executable, "-c", _PROGRAM, *map(str, sys.path)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    atexit.register(process.terminate)
    return process


def create_sample_points() -> np.ndarray:
    """Return (N, 4) random points, with a level ground and the roof of a vehicle."""
    points = np.random.default_rng(0).uniform([-20, -20, -2, 0], [20, 20, -1, 1], (4000, 4))
    points[::2, 2] = -2
    points[1::20] = points[1::20] * [0.04, 0.04, 0, 1] - [0, 0, 0.4, 0]
    return points.astype(np.float32)


def run_last_stages() -> None:
    """Run every kernel of the tracking and the ground stage, without those of earlier stages."""
    scan, classes = _build_scan(create_sample_points()), SEMANTIC_KITTI_OBJECTS
    point_count = len(scan.projected.points)
    indices = np.arange(point_count, dtype=np.int32) % len(classes)
    label = np.array([entry.id for entry in classes], np.uint32)[indices]
    ones = np.ones(point_count, np.float32)

    # The first process reaches the ground stage before this one, so it gets a share of it here.
    levelled, categories = LevelledScan(scan.projected), np.zeros(_GRID.width, np.uint8)
    fit_surface(levelled.pixel_xyz, categories, 1.0)
    selection = levelled.select_points(indices)
    find_solid_points(*selection, levelled.pixel_xyz, categories, levelled.layout)

    tracker = ObjectTracker(classes, InlineExecutor())
    tracker.start_scan(scan)
    tracker.update_tracks(scan, PointLabels(label, ones, ones, None))

    probabilities = allocate_rows(len(classes), len(classes))
    probabilities[:] = np.eye(*probabilities.shape)
    prediction = PointPrediction(indices, indices, probabilities)
    ObstacleSeparator(classes).separate_obstacles(scan, prediction)


def _build_scan(points: np.ndarray) -> PreprocessedScan:
    spherical = to_spherical(points)
    pixels = _GRID.find_pixels(spherical)
    projected = ProjectedScan(
        points=points,
        spherical=spherical,
        ground=GroundPlane(),
        ground_detected=True,
        ego_point_count=0,
        roof_candidates=np.zeros(0, np.intp),
        beams=Beams(-90.0, 90.0, None, np.zeros(ELEVATION_BIN_COUNT)),
        image=build_range_image(points, spherical.range, pixels, _GRID),
        pixels=pixels,
    )
    return PreprocessedScan(Motion(projected), np.eye(4), ModelMetadata())
