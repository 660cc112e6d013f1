"""Ray-cast scenes, and the stages after the network, run on their true labels."""

from types import SimpleNamespace

import numpy as np

from lidarseg_ros.emission.emitter import Emitter
from lidarseg_ros.fusion.bayes_filter import BayesFilter
from lidarseg_ros.ground.stage import compute_level_frame, estimate_ground
from lidarseg_ros.inputs import validate_scan
from lidarseg_ros.model.class_table import ClassTable
from lidarseg_ros.model.classes import SEMANTIC_KITTI_OBJECTS
from lidarseg_ros.objects.tracker import ObjectTracker
from lidarseg_ros.preprocessing.preprocessor import ScanPreprocessor
from lidarseg_ros.runtime.concurrency import InlineExecutor
from lidarseg_ros.scan_data import NO_INDICES
from lidarseg_ros.settings import SegmenterSettings
from lidarseg_ros.simulation.raycast import BOX, CYLINDER, Solid, cast_rays
from lidarseg_ros.simulation.sensors import Sensor

CAR, TRUCK, PERSON, ROAD, BUILDING, VEGETATION, POLE = 10, 18, 30, 40, 50, 70, 80
OTHER_VEHICLE = 20
SENSOR = Sensor(np.linspace(8, -22, 40), 1024)


def create_box(x, y, size, label, **fields):
    return Solid(BOX, x, y, size[2] / 2, *size, label, 0.3, **fields)


def create_car(x, y, label=CAR, **fields):
    return create_box(x, y, (4.4, 1.8, 1.5), label | 1 << 16, **fields)


def create_person(x, y, **fields):
    return Solid(CYLINDER, x, y, 0.87, 0.35, 0.5, 1.74, PERSON | 1 << 16, 0.3, **fields)


BACKGROUND = [
    Solid(BOX, 0, 0, -0.5, 300, 300, 1, ROAD, 0.2),
    *(create_box(0, y, (90, 1, 9), BUILDING) for y in (-16, 16)),
    *(create_box(x, 0, (1, 32, 9), BUILDING) for x in (-40, 45)),
]


class LabelledPipeline:
    """The pipeline, with given labels in place of the network and the map."""

    def __init__(self, metadata, classes):
        self.table, executor = ClassTable(classes), InlineExecutor()
        self.preprocessor = ScanPreprocessor(metadata, SegmenterSettings())
        self.tracker = ObjectTracker(self.table, executor)
        self.fusion, self.emitter = (s(self.table, 1.0, executor) for s in (BayesFilter, Emitter))

    def process_scan(self, inputs, label, probability):
        scan, ids = self.preprocessor.process_scan(inputs), self.table.ids[:-1, None]
        source, pixels = scan.image.source, np.arange(len(scan.image.source), dtype=np.int32)
        label, probability = np.append(label, 0)[source], np.append(probability, 0.5)[source]
        shares = np.where(ids == label, probability, (1 - probability) / (len(ids) - 1))
        scan.logits, scan.site_points = np.log(shares, dtype=np.float32), scan.image.points
        scan.site_pixels, scan.pixel_sites = pixels, np.where(source < 0, np.int32(-1), pixels)
        scan.point_sites, scan.level_from_rays = NO_INDICES, compute_level_frame(scan)
        self.fusion.fuse_logits(scan)
        self.tracker.start_scan(scan)
        estimate_ground(scan, self.table, None)
        self.emitter.decide_pixels(scan)
        objects = self.tracker.update_tracks(scan)
        return SimpleNamespace(objects=objects, **self.emitter.decide_points(scan)._asdict())


def create_runner(metadata):
    """Return a function that lists each scan's output and mask of solids with an instance id."""

    def run(
        solids,
        scan_count=10,
        period=0.1,
        ego_speed=0.0,
        edit_labels=lambda index, points, label: label,
        cloud_from_level=np.eye(4),  # noqa: B008
        classes=SEMANTIC_KITTI_OBJECTS,
        has_stamps=True,
        sensor=SENSOR,
    ):
        pipeline, outputs = LabelledPipeline(metadata, classes), []
        for index in range(scan_count):
            time, pose = index * period, np.eye(4)
            pose[:3, 3] = origin = np.array([ego_speed * time, 0, sensor.height])
            points, truth = cast_rays(np.array(BACKGROUND + solids), sensor, origin, 0, time, index)
            label = edit_labels(index, points, truth & 0xFFFF)
            probability = np.where(label == truth & 0xFFFF, 0.9, 0.7).astype(np.float32)
            cloud = points[:, :3] @ cloud_from_level[:3, :3].T + cloud_from_level[:3, 3]
            pose = pose @ np.linalg.inv(cloud_from_level)
            inputs = validate_scan(cloud, pose, time if has_stamps else None)
            outputs.append((pipeline.process_scan(inputs, label, probability), truth >> 16 > 0))
        return outputs

    return run


def collect_ids(outputs):
    return {tracked.id for tracks, _ in outputs for tracked in tracks.objects}
