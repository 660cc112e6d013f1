"""A scan in the ray frame, with its per-scan sensor estimates and its range image."""

from typing import NamedTuple, Protocol

import numpy as np

from lidarseg_ros.geometry.projection import ImageGrid, RangeImage, build_range_image
from lidarseg_ros.geometry.spherical import Spherical, to_spherical
from lidarseg_ros.sensor.beams import Beams, estimate_beams
from lidarseg_ros.sensor.coverage import count_returns
from lidarseg_ros.sensor.ego_vehicle import (
    SEARCH_RADIUS,
    EgoVehicleFilter,
    find_points_within,
    find_roof_candidates,
)
from lidarseg_ros.sensor.footprint import find_footprint_points
from lidarseg_ros.sensor.ground_plane import MIN_SENSOR_HEIGHT, GroundPlane, estimate_ground_plane

_IDENTITY = np.eye(4)


class SensorOverrides(Protocol):
    """The settings that replace a sensor estimate."""

    sensor_origin: tuple[float, float, float] | None
    sensor_height: float | None
    fov_down: float | None
    fov_up: float | None
    body_radius: float | None
    footprint: tuple[tuple[float, float], ...] | None


class ProjectedScan(NamedTuple):
    """N points in the ray frame, in metres and in the input's order, and their projection."""

    points: np.ndarray  # (N, 4) float32 x, y, z, intensity
    spherical: Spherical  # range 0 for invalid points and the ego vehicle's
    ground: GroundPlane
    ground_detected: bool  # if False, `ground` is level, at a car roof's distance below
    ego_point_count: int
    roof_candidates: np.ndarray  # indices; left out of `beams`, and only fill empty pixels
    beams: Beams
    image: RangeImage
    pixels: np.ndarray  # (N,) int32 flat pixel indices; -1 where the range is 0
    return_counts: np.ndarray | None = None  # of `count_returns`
    is_plausible: bool = True  # if False, the geometry is not understood, and no point is ground


def project_scan(
    points: np.ndarray,
    ring: np.ndarray | None,
    height: int,
    width: int,
    overrides: SensorOverrides,
    previous_ground: GroundPlane | None = None,
    ego_vehicle: EgoVehicleFilter | None = None,
    limit_view: bool = False,
    base_from_rays: np.ndarray = _IDENTITY,
) -> ProjectedScan:
    """Project ray-frame `points` (N, 4). `previous_ground` is used if no ground is detected.

    `limit_view` applies `Beams.limit_view` to the image's rows.
    """
    ground = estimate_ground_plane(points, MIN_SENSOR_HEIGHT) or previous_ground
    if overrides.sensor_height is not None:
        ground = ground or GroundPlane()
        ground = ground._replace(depth=overrides.sensor_height / ground.up[2])

    own_indices = find_points_within(points, overrides.body_radius or 0)
    if overrides.footprint:
        inside = find_footprint_points(points, overrides.footprint, base_from_rays)
        own_indices = np.union1d(own_indices, inside)
    ego_indices, roof_candidates = own_indices, own_indices[:0]
    if overrides.body_radius is None and overrides.footprint is None:
        near = find_points_within(points, SEARCH_RADIUS)
        near_points = points.take(near, axis=0)
        ego_indices = near[(ego_vehicle or EgoVehicleFilter()).find_points(near_points)]
        roof_candidates = near[find_roof_candidates(near_points, ground)] if ground else near[:0]
    spherical = to_spherical(points)
    return_counts = count_returns(spherical, own_indices)
    ego_point_count = int(np.count_nonzero(spherical.range[ego_indices]))
    spherical.range[ego_indices] = 0

    scene = spherical
    if len(roof_candidates):
        scene = spherical._replace(range=spherical.range.copy())
        scene.range[roof_candidates] = 0
    beams = estimate_beams(scene, ring, overrides.fov_down, overrides.fov_up)
    rows = (beams.limit_view() if limit_view else beams).compute_rows(height)
    grid = ImageGrid(height, width, rows)
    pixels = grid.find_pixels(spherical)
    return ProjectedScan(
        points=points,
        spherical=spherical,
        ground=ground or GroundPlane(),
        ground_detected=ground is not None,
        ego_point_count=ego_point_count,
        roof_candidates=roof_candidates,
        beams=beams,
        image=build_range_image(points, spherical.range, pixels, grid, roof_candidates),
        pixels=pixels,
        return_counts=return_counts,
    )


def reproject_points(scan: ProjectedScan, points: np.ndarray) -> ProjectedScan:
    """Return `scan` with slightly displaced `points`, keeping its sensor estimates."""
    spherical, grid = to_spherical(points), scan.image.grid
    np.copyto(spherical.range, 0, where=scan.spherical.range == 0)
    pixels = grid.find_pixels(spherical)
    image = build_range_image(points, spherical.range, pixels, grid, scan.roof_candidates)
    return scan._replace(points=points, spherical=spherical, image=image, pixels=pixels)
