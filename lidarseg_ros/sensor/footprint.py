"""The points within an outline that the user states for the robot."""

from collections.abc import Sequence

import numpy as np

from lidarseg_ros.geometry.transforms import transform_points
from lidarseg_ros.sensor.ego_vehicle import find_points_within


def find_footprint_points(
    points: np.ndarray, corners: Sequence[tuple[float, float]], base_from_rays: np.ndarray
) -> np.ndarray:
    """Return the indices of the ray-frame `points` (N, 4) whose base-frame x and y are inside."""
    points = transform_points(points, base_from_rays)
    near = find_points_within(points, float(np.hypot(*np.transpose(corners)).max()))
    x, y, is_inside = points[near, 0], points[near, 1], np.zeros(len(near), bool)
    for (x0, y0), (x1, y1) in zip(corners, (*corners[1:], corners[0]), strict=True):
        if y0 != y1:  # the even-odd rule, with a ray along +x
            is_inside ^= ((y0 > y) != (y1 > y)) & (x < x0 + (y - y0) * ((x1 - x0) / (y1 - y0)))
    return near[is_inside]
