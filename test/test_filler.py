"""Rays without a hit that are reported at the maximum range."""

import numpy as np
import pytest

from lidarseg_ros.sensor.filler import fit_filler_sphere


def create_filler(radius):
    elevation, azimuth = np.radians(np.mgrid[3:16:2, 0:360:0.5]).reshape(2, -1)
    x, y = np.cos(elevation) * [np.cos(azimuth), np.sin(azimuth)]
    return np.float32(radius * np.c_[x, y, np.sin(elevation), 0 * x])


@pytest.mark.parametrize(("radius", "offset"), [(100, (0, 0, 0, 0)), (85, (0.9, 0, 1.8, 0))])
def test_filler_gets_label_zero_and_leaves_the_pose_intact(segmenter, simulated, radius, offset):
    for scan in simulated[:3]:
        result = segmenter(np.r_[scan.points, create_filler(radius)] + offset, stamp=scan.stamp)
    count = len(scan.points)
    assert not result.label[count:].any() and np.mean(result.label[:count] > 0) > 0.99
    assert result.pose[0, 3] == pytest.approx(1.6, abs=0.05)


def test_street_and_outermost_ring_on_level_ground_are_no_filler(simulated):
    ring = create_filler(50)[:720] * np.float32([1, 1, -1, 0])
    assert fit_filler_sphere(simulated[0].points) is None
    assert fit_filler_sphere(np.r_[ring, ring * np.float32([0.5, 0.5, 1, 0])]) is None
