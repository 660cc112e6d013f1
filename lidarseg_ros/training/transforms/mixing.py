"""Scan mixing by half-plane or by elevation bands."""

from dataclasses import dataclass

import numpy as np

from lidarseg_ros.geometry.ground_plane import MIN_SENSOR_HEIGHT, estimate_ground_plane
from lidarseg_ros.geometry.spherical import to_spherical
from lidarseg_ros.training.sources import ScanPool
from lidarseg_ros.training.targets import Scan
from lidarseg_ros.training.transforms.base import Random, concatenate_scans, select_points
from lidarseg_ros.training.transforms.channels import NormaliseIntensity, has_intensity
from lidarseg_ros.training.transforms.pose import (
    build_tilt_matrix,
    build_yaw_matrix,
    transform_scan,
)

_MAX_ELEVATION_DIFFERENCE = np.radians(4)


@dataclass
class MixScans:
    """Replaces half of a scan with that of a similar sensor, with the ground planes aligned."""

    pool: ScanPool
    normalise: NormaliseIntensity

    def __call__(self, scan: Scan, random: Random) -> Scan:
        other = self.pool.draw_similar_scan(random, len(scan.points))
        if other is None or has_intensity(other) != has_intensity(scan):
            return scan
        samples = [each.points[::13].copy() for each in (scan, other)]
        ground, other_ground = (
            estimate_ground_plane(sample, MIN_SENSOR_HEIGHT) for sample in samples
        )
        if ground is None or other_ground is None:
            return scan
        scale = ground.height / other_ground.height
        medians = [np.median(to_spherical(sample).elevation) for sample in samples]
        if not 0.8 < scale < 1.25 or abs(medians[0] - medians[1]) > _MAX_ELEVATION_DIFFERENCE:
            return scan
        matrix = build_tilt_matrix(ground.up) @ build_yaw_matrix(random.uniform(0, 2 * np.pi))
        other = transform_scan(other, scale * matrix @ build_tilt_matrix(other_ground.up).T)
        if random.random() < 0.5:
            x, y = random.normal(size=2).tolist()
            masks = [each.points[:, 0] * x + each.points[:, 1] * y > 0 for each in (scan, other)]
        else:
            band_height, phase = random.uniform(0.07, 0.2), random.uniform(100, 102)
            bands = (to_spherical(e.points).elevation / band_height + phase for e in (scan, other))
            masks = [band.astype(np.int32) & 1 == 0 for band in bands]
        other = select_points(self.normalise(other), ~masks[1])
        return concatenate_scans(select_points(scan, masks[0]), other)
