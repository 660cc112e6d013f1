"""Finds the LiDAR in a TF tree by its frame's name, for clouds in a vehicle or map frame."""

import re
from collections.abc import Iterable, Mapping

import numpy as np

LIDAR_FRAME = re.compile(
    r"lidar|velo|vlp|hesai|pandar|livox|ouster|(^|/)os\d?_sensor|robosense", re.IGNORECASE
)
ODOMETRY_FRAME = re.compile(r"(^|[/_])odom$")
NOT_Z_UP_FRAME = re.compile(r"camera|optical|imu|(^|[/_])(ned|frd)$", re.IGNORECASE)
_MAX_SENSOR_SIZE = 0.2  # metres between two frames of one sensor


def list_lidar_frames(parents: Mapping[str, str], frame: str) -> list[str]:
    """Return the LiDAR frames below `frame`, deepest first. `parents` is by child frame."""
    if LIDAR_FRAME.search(frame) and not ODOMETRY_FRAME.search(frame):
        return []
    depths = {}
    for name in filter(LIDAR_FRAME.search, parents):
        chain = [name]
        while (parent := parents.get(chain[-1])) and parent not in chain:
            chain.append(parent)
        if frame in chain[1:] and not NOT_Z_UP_FRAME.search(name):
            depths[name] = len(chain)
    return sorted(depths, key=depths.__getitem__, reverse=True)


def select_viewpoint(candidates: Iterable[np.ndarray | None]) -> np.ndarray | None:
    """Return the first of the known 4x4 `candidates`, if all belong to one sensor."""
    poses = [pose for pose in candidates if pose is not None]
    distances = [np.linalg.norm(pose[:3, 3] - poses[0][:3, 3]) for pose in poses]
    return poses[0] if poses and max(distances) <= _MAX_SENSOR_SIZE else None
