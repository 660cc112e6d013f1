"""The ingest stage: one pass over the points that transforms, de-skews and z-buffers them."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from lidarseg_ros.geometry.deskew import NO_SWEEP, Sweep, apply_twist
from lidarseg_ros.geometry.ground_plane import MIN_SENSOR_HEIGHT, GroundPlane, estimate_ground_plane
from lidarseg_ros.geometry.projection import (
    BIN_BITS,
    ImageGrid,
    RangeImage,
    create_z_buffers,
    insert_points,
    merge_key,
    pack_directions,
    pack_key,
    read_z_buffers,
    unpack_pixel,
)
from lidarseg_ros.geometry.spherical import ELEVATION_BIN_COUNT, f32
from lidarseg_ros.geometry.transforms import apply_matrix, flatten_matrix
from lidarseg_ros.runtime.concurrency import run_partitioned
from lidarseg_ros.runtime.jit import kernel
from lidarseg_ros.runtime.prefetch import prefetch_element
from lidarseg_ros.scan_data import ScanData

_BLOCK_SIZE = 512  # points whose temporaries stay in the L1 cache
_BASE_TOLERANCE = 0.1  # metres by which the floor may be above the vehicle's frame
_FOOT_QUANTILE = 0.003  # of z; lower returns may be reflections


class EgoMask(NamedTuple):
    """The returns from the robot itself."""

    radius: float  # metres from the z axis, beyond which there are none
    mask_points: Callable[[np.ndarray], np.ndarray]  # of ray-frame points (K, 4)
    is_stated: bool  # by the user; such returns are no sign of a covered sensor


class Calibration(NamedTuple):
    """What ingesting a scan needs to know of the sensor."""

    rays_from_points: np.ndarray  # (4, 4)
    grid: ImageGrid
    ego_mask: EgoMask
    last_ground: GroundPlane | None  # for a scan in which none is detected
    sensor_height: float | None  # stated by the user
    base_height: float  # of the sensor above the vehicle's frame; 0 if that is unknown


def ingest_points(
    raw_points: np.ndarray, calibration: Calibration, sweep: Sweep | None, executor: Executor
) -> ScanData:
    """Project `raw_points` (N, 4), and fit the ground plane to the range image."""
    grid, ego_mask, sweep = calibration.grid, calibration.ego_mask, sweep or NO_SWEEP
    points, pixels = np.empty_like(raw_points), np.empty(len(raw_points), np.int32)
    keys, counts = create_z_buffers(grid), np.zeros((2, 1 << BIN_BITS), np.int32)
    entries, timing = flatten_matrix(calibration.rays_from_points), sweep.get_kernel_arguments()

    def ingest_part(index: int, part: slice) -> np.ndarray:
        near = np.empty(part.stop - part.start, np.uint32)
        near_count = _ingest_points(
            raw_points.ravel(), part.start, part.stop, entries, *timing, grid.width, grid.rows,
            ego_mask.radius, points.ravel(), pixels, keys[index], counts[index], near,
            np.empty(_BLOCK_SIZE, f32),
        )  # fmt: skip
        return near[:near_count]

    near = np.concatenate(run_partitioned(executor, ingest_part, len(points)))
    near_points, near_pixels = points.take(near, axis=0), pixels.take(near)
    ranges = np.sqrt(np.einsum("ij,ij->i", near_points[:, :3], near_points[:, :3]))
    is_ego = ego_mask.mask_points(near_points) if len(near) else np.zeros(0, bool)
    pixels[near[is_ego]] = -1
    insert_points(points.ravel(), near, ranges, pixels.take(near), keys[0])
    image = read_z_buffers(points, keys, grid)

    return_ranges = image.range
    if is_ego.any() and not ego_mask.is_stated:
        return_ranges = np.zeros_like(image.range)
        return_ranges[near_pixels[is_ego]] = ranges[is_ego]
        return_ranges = np.where(image.range > 0, image.range, return_ranges)
    ground = fit_ground_plane(image.points, calibration.last_ground, calibration.sensor_height)
    base_height = calibration.base_height
    # A plane well above the vehicle's frame is a table top, or the lowest beam on the walls.
    is_missed = ground is None or ground.height < base_height - _BASE_TOLERANCE
    if is_missed and calibration.sensor_height is None and base_height > MIN_SENSOR_HEIGHT:
        ground = GroundPlane(depth=base_height)
    elevation_counts = (counts[0] + counts[1])[:ELEVATION_BIN_COUNT]
    return ScanData(
        *(points, pixels, image, ground or _guess_floor(image), ground is not None),
        *(elevation_counts, return_ranges),
    )


def _guess_floor(image: RangeImage) -> GroundPlane:
    """Return a level plane at the lowest returns, which are the feet of walls and furniture."""
    z = image.points[image.range > 0, 2]
    depth = -float(np.quantile(z, _FOOT_QUANTILE)) if len(z) else 0.0
    return GroundPlane(depth=max(depth, MIN_SENSOR_HEIGHT))


def fit_ground_plane(
    points: np.ndarray, last_ground: GroundPlane | None, sensor_height: float | None
) -> GroundPlane | None:
    """Return the plane of `points` (N, 4), else `last_ground`; at any `sensor_height`."""
    ground = estimate_ground_plane(points, MIN_SENSOR_HEIGHT) or last_ground
    if sensor_height is None:
        return ground
    ground = ground or GroundPlane()
    return ground._replace(depth=sensor_height / ground.up[2])


@kernel
def _ingest_points(
    raw_values: np.ndarray,
    first: int,
    end: int,
    entries: np.ndarray,
    times: np.ndarray,
    timing: np.ndarray,
    width: int,
    rows: np.ndarray,
    near_radius: float,
    values: np.ndarray,
    pixels: np.ndarray,
    keys: np.ndarray,
    counts: np.ndarray,
    near: np.ndarray,
    ranges: np.ndarray,
) -> int:
    """Process the points from `first` to `end`, and return how many are listed in `near`.

    Those are within `near_radius` of the z axis, and are not z-buffered.
    """
    near_count, squared_radius = 0, f32(near_radius * near_radius)
    for start in range(first, end, _BLOCK_SIZE):
        stop = min(start + _BLOCK_SIZE, end)
        block, directions = values[4 * start : 4 * stop], pixels[start:stop]
        apply_matrix(raw_values[4 * start : 4 * stop], entries, True, block)
        if len(times):
            apply_twist(times[start:stop], timing, block)
        pack_directions(block, width, ranges[: stop - start], directions)
        for i in range(len(directions)):
            prefetch_element(raw_values, 4 * (stop + i))  # the next block
            prefetch_element(values, 4 * (stop + i))
            direction, x, y = directions[i], block[4 * i], block[4 * i + 1]
            directions[i] = pixel = unpack_pixel(direction, width, rows)
            if pixel < 0:
                continue
            if x * x + y * y < squared_radius:
                near[np.uint64(near_count)] = start + i
                near_count += 1
            else:
                counts[np.uint32(direction & (1 << BIN_BITS) - 1)] += 1
                merge_key(values, keys, np.uint32(pixel + 1), pack_key(ranges[i], start + i))
    return near_count
