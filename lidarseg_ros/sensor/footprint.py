"""The points within an outline that the user states for the robot."""

from collections.abc import Sequence

import numpy as np

from lidarseg_ros.geometry.transforms import transform_points
from lidarseg_ros.sensor.ingest import EgoMask

_TILT_MARGIN = 1.0  # metres; the ray frame's z axis may lean against the base frame's


def build_outline_mask(
    body_radius: float | None,
    footprint: Sequence[tuple[float, float]] | None,
    base_from_rays: np.ndarray,
) -> EgoMask:
    """Mask the points within `body_radius` of the sensor's z axis, or above `footprint`."""
    corners = [*(footprint or ())]

    def mask_points(points: np.ndarray) -> np.ndarray:
        x, y = transform_points(points, base_from_rays).T[:2]
        is_inside = np.zeros(len(points), bool)
        for (x0, y0), (x1, y1) in zip(corners, corners[1:] + corners[:1], strict=True):
            if y0 != y1:  # the even-odd rule, with a ray along +x
                is_inside ^= ((y0 > y) != (y1 > y)) & (x < x0 + (y - y0) * ((x1 - x0) / (y1 - y0)))
        return is_inside | (np.hypot(points[:, 0], points[:, 1]) < (body_radius or 0))

    distances = [np.hypot(*(corner - base_from_rays[:2, 3])) + _TILT_MARGIN for corner in corners]
    return EgoMask(float(max([body_radius or 0, *distances])), mask_points, is_stated=True)
