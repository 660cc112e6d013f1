"""Simulated scenes, and the pipeline with a given prediction in place of the network's."""

from functools import cache
from types import SimpleNamespace

import numpy as np

from lidarseg_ros.inputs import validate_scan
from lidarseg_ros.model.classes import SEMANTIC_KITTI_OBJECTS, get_class_indices
from lidarseg_ros.model.metadata import ModelMetadata
from lidarseg_ros.pipeline import Pipeline
from lidarseg_ros.preprocessing.preprocessor import ScanPreprocessor
from lidarseg_ros.runtime.concurrency import InlineExecutor
from lidarseg_ros.runtime.timer import StageTimer
from lidarseg_ros.scan_data import NO_INDICES
from lidarseg_ros.settings import SegmenterSettings
from lidarseg_ros.simulation.raycast import BOX, Solid, cast_rays
from lidarseg_ros.simulation.sensors import SENSORS

OUTLIER, CAR, PERSON, ROAD, SIDEWALK, BUILDING, FENCE = 1, 10, 30, 40, 48, 50, 51
TERRAIN, POLE, OTHER_OBJECT = 72, 80, 99
SENSOR_NAMES = ["hdl64", "hdl32", "vlp16", "os1-64", "ringless"]


def build_box(x, y, size, label=OTHER_OBJECT, base=0.0, **fields):
    return Solid(BOX, x, y, base + size[2] / 2, *size, label, 0.3, **fields)


def build_ramp(start, gradient):
    """Road that rises along x from `start`."""
    pitch = np.arctan(gradient)
    x, z = start + 20 * np.cos(pitch) + np.sin(pitch), 20 * np.sin(pitch) - np.cos(pitch)
    return Solid(BOX, x, 0, z, 40, 200, 2, ROAD, 0.3, pitch=-pitch)


@cache
def simulate_scan(sensor_name, *solids, height=None, road_end=150):
    """Return the points and the true labels of `solids` on a level road, up to x = `road_end`."""
    sensor, road = SENSORS[sensor_name], build_box(road_end - 150, 0, (300, 300, 9), ROAD, base=-9)
    origin = np.array([0, 0, height or sensor.height])
    return cast_rays(np.array([road, *solids], np.float64), sensor, origin, 0.0, 0.0, seed=0)


def separate_obstacles(
    points, predicted, second=None, classes=SEMANTIC_KITTI_OBJECTS, is_plausible=True, **settings
):
    """Run the pipeline on the ids `predicted`. The ids `second` have odds of 0.2 against them."""
    odds, rows = np.full((len(points) + 1, len(classes)), 1e-4, "f4"), np.arange(len(points))
    for ids, value in ((second, 0.2), (predicted, 1)):
        if ids is not None:
            odds[rows, get_class_indices(np.broadcast_to(ids, len(points)), classes)] = value

    def predict_logits(scan):
        pixels = np.arange(len(scan.image.source), dtype=np.int32)
        scan.logits = np.ascontiguousarray(np.log(odds[scan.image.source]).T)
        scan.site_points, scan.site_pixels, scan.point_sites = scan.image.points, pixels, NO_INDICES
        scan.pixel_sites = np.where(scan.image.source >= 0, pixels, -1).astype(np.int32)
        scan.is_plausible = is_plausible

    # The metadata is not validated, so that it may have a single class.
    engine = SimpleNamespace(metadata=ModelMetadata.model_construct(classes=classes), reads=None)
    settings = SegmenterSettings(temporal="none", body_radius=0, **settings)
    pipeline = Pipeline(engine, None, settings, InlineExecutor())
    pipeline.preprocessor = ScanPreprocessor(engine.metadata, settings, in_ray_frame=True)
    pipeline._predictor = SimpleNamespace(predict_logits=predict_logits)
    return pipeline.process_scan(validate_scan(points), StageTimer())[0]


def compute_true_heights(sensor_name, points):
    return points[:, 2] + SENSORS[sensor_name].height
