"""The structure that carries one scan through the pipeline's stages."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lidarseg_ros.geometry.free_space import FreeSpace
from lidarseg_ros.geometry.ground_plane import GroundPlane
from lidarseg_ros.geometry.projection import RangeImage
from lidarseg_ros.geometry.spherical import Spherical, to_spherical

NO_INDICES = np.zeros(0, np.int32)
TRACK_SUMMARY_DTYPE = np.dtype(
    [
        ("id", np.uint32),  # 0 for a track that is not reported
        ("class_index", np.uint32),
        ("probability", np.float32),  # of that class; 0 unless the track may relabel its points
        ("moving", np.bool_),
    ],
    align=True,
)


class Motion(NamedTuple):
    """A scan's poses, each (4, 4) float64. It has either a step or a discontinuity.

    The ray frame is that at the middle of the sweep if the scan is de-skewed. Covariances are as
    in `odometry.uncertainty`.
    """

    world_from_rays: np.ndarray  # given, or else estimated, continuous with the last trusted pose
    covariance: np.ndarray  # (6, 6) of `world_from_rays`
    is_given: bool = False  # whether `world_from_rays` is the given pose
    discontinuity: str | None = None  # why the temporal state is invalid
    local_from_rays: np.ndarray = np.eye(4)  # the steps since the last discontinuity
    previous_from_current: np.ndarray | None = None  # the step between the two ray frames
    step_covariance: np.ndarray = np.zeros((6, 6))
    period: float | None = None  # seconds since the previous scan, if both have stamps


@dataclass(eq=False, repr=False)
class ScanData:
    """A scan of N points with a range image of P pixels, in metres in the ray frame.

    Each stage assigns its own fields, and only reads those of earlier stages. The network scores
    M sites: the pixels, or a point network's sample of the points.
    """

    # Ingest
    points: np.ndarray  # (N, 4) float32 x, y, z and intensity, de-skewed, in the input's order
    pixels: np.ndarray  # (N,) int32, each point's own pixel; -1 if invalid or on the ego vehicle
    image: RangeImage
    ground: GroundPlane
    is_ground_detected: bool  # if False, `ground` is level, at the lowest returns
    elevation_counts: np.ndarray  # points in each elevation bin
    return_ranges: np.ndarray  # (P,) `image.range`, with the detected ego vehicle's returns
    rays_from_cloud: np.ndarray = field(default_factory=lambda: np.eye(4))  # at the stamp
    is_plausible: bool = True  # if False, the geometry is not understood, and no point is ground
    is_blind: bool = False  # next to nothing is in view
    warnings: tuple[str, ...] = ()  # faults of the view, the geometry or the poses
    network_input: np.ndarray = field(init=False)  # (6, H, W) float32 of `INPUT_CHANNELS`

    # Register
    motion: Motion = field(init=False)
    matches: np.ndarray = field(init=False)  # (P,) int32, the previous scan's pixel, or -1

    # Network
    logits: np.ndarray = field(init=False)  # (classes, M) float32, before the temperature
    site_points: np.ndarray = field(init=False)  # (M, 4) float32; zeros for an empty site
    site_pixels: np.ndarray = field(init=False)  # (M,) int32
    pixel_sites: np.ndarray = field(init=False)  # (P,) int32; -1 where empty
    point_sites: np.ndarray = field(init=False)  # (N,) int32; `NO_INDICES`: by the nearest pixel
    is_provisional: bool = False  # a temporal network lacked history, so the map takes no votes

    # Fuse
    site_classes: np.ndarray = field(init=False)  # (M,) int32 indices of the best classes
    site_probabilities: np.ndarray = field(init=False)  # (M,) float32, of those
    pixel_components: np.ndarray | None = None  # (P,) of Segment-Fusion, from 1

    # Ground. In the level frame the ground plane is z = 0, and the sensor is on the z axis.
    level_from_rays: np.ndarray = field(init=False)  # (4, 4)
    surface: np.ndarray = field(init=False)  # as `ground.surface.fit_surface` returns
    obstacle_levels: np.ndarray = field(init=False)  # (P,) the z above which a point protrudes
    pixel_shapes: np.ndarray = field(init=False)  # (P,) uint8 flags of the package `ground`
    pixel_classes: np.ndarray = field(init=False)  # (P,) uint32 indices, reconciled with geometry
    pixel_probabilities: np.ndarray = field(init=False)  # (P,) float32
    pixel_heights: np.ndarray = field(init=False)  # (P,) float32, above the surface

    # Track
    pixel_tracks: np.ndarray = field(init=False)  # (P,) int32 rows of `tracks`; 0 for none
    tracks: np.ndarray = field(init=False)  # of `TRACK_SUMMARY_DTYPE`; the first row is zeros
    # (P,) bool: people and moving objects, which later scans are not registered against
    is_movable: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))

    @cached_property
    def spherical(self) -> Spherical:
        """The points' coordinates, with range 0 where `pixels` is -1. No default stage reads it."""
        spherical = to_spherical(self.points)
        spherical.range[self.pixels < 0] = 0
        return spherical

    @cached_property
    def free_space(self) -> FreeSpace:
        return FreeSpace.from_image(self.image, self.motion.local_from_rays)

    def find_point_pixels(self) -> np.ndarray:
        """Return (N,) the pixel whose point is nearest to each point; -1 for an invalid point."""
        return self.image.find_nearest_pixels(self.points, self.pixels)
