"""The objects of `Result`, and their conversion from the tracks' state."""

from dataclasses import dataclass

import numpy as np

from lidarseg_ros.model.class_table import PEDESTRIAN, ClassTable

_VERTICAL_VARIANCE = 0.1**2  # m² and (m/s)²; assumed, since the filter is planar


@dataclass(frozen=True)
class TrackedObject:
    """An oriented box in the cloud's frame at its stamp, in metres, radians and seconds."""

    id: int
    label: int
    probability: float
    position: np.ndarray  # (3,) the box's centre
    size: np.ndarray  # (3,) length, width, height
    yaw: float  # of the length, about the cloud's z axis
    velocity: np.ndarray  # (3,) over the ground; zero unless `moving`
    moving: bool
    orientation: np.ndarray  # (3, 3) rotation; its columns point along length, width and height
    covariance: np.ndarray  # (6, 6) of `position`, then `velocity`


def build_objects(
    tracks: np.ndarray, table: ClassTable, cloud_from_level: np.ndarray
) -> tuple[TrackedObject, ...]:
    """Return the `tracks` that are reported."""
    indices = np.flatnonzero(tracks["is_reported"])
    classes, moving = tracks["class_index"][indices], tracks["moving"][indices]
    is_transposed, box_size = tracks["is_transposed"][indices], tracks["size"][indices]
    velocity, heading = tracks["velocity"][indices] * moving, tracks["axis"][indices]
    heading[is_transposed] *= 1j
    heading[(heading * velocity.conj()).real < 0] *= -1
    heading = np.where(moving & (table.rows["kind"][classes] == PEDESTRIAN), velocity, heading)

    heading = np.exp(1j * np.angle(heading))

    size = np.empty((len(indices), 3))
    size[:, 0] = np.where(is_transposed, box_size.imag, box_size.real)
    size[:, 1] = np.where(is_transposed, box_size.real, box_size.imag)
    size[:, 2] = np.maximum(tracks["top"][indices], table.rows["min_size"][classes, 2])

    x_axis, y_axis, z_axis, origin = cloud_from_level[:3].T
    planar = np.array([tracks["centre"][indices], velocity, heading, heading * 1j])[..., None]
    position, velocity, heading, left = planar.real * x_axis + planar.imag * y_axis
    position += (tracks["ground_z"][indices] + size[:, 2] / 2)[:, None] * z_axis + origin
    columns = (
        tracks["id"][indices].tolist(),
        table.rows["id"][classes].tolist(),
        tracks["probability"][indices].tolist(),
        position,
        size,
        np.arctan2(heading[:, 1], heading[:, 0]).tolist(),
        velocity,
        moving.tolist(),
        np.stack([heading, left, np.broadcast_to(z_axis, left.shape)], axis=2),
        _compute_covariances(tracks, indices, cloud_from_level[:3, :3]),
    )
    return tuple(map(TrackedObject, *columns))


def _compute_covariances(
    tracks: np.ndarray, indices: np.ndarray, cloud_from_level: np.ndarray
) -> np.ndarray:
    """Return (T, 6, 6) in the cloud's frame, from the filters along each track's two axes."""
    axes = tracks["axis"][indices, None, None] * np.array([[1], [1j]])
    directions = axes.real * cloud_from_level[:, 0] + axes.imag * cloud_from_level[:, 1]
    names = "position_variance", "covariance", "covariance", "velocity_variance"
    filters = np.array([tracks[name][indices] for name in names]).reshape(2, 2, -1, 2)
    planar = np.einsum("abts,tsi,tsj->taibj", filters, directions, directions).reshape(-1, 6, 6)
    vertical = _VERTICAL_VARIANCE * np.outer(cloud_from_level[:, 2], cloud_from_level[:, 2])
    planar[:, :3, :3] += vertical
    planar[:, 3:, 3:] += vertical
    return planar
