"""The ground stage: the surface, and the shape of what stands on it. It changes no label.

`levelled` (4, P) holds the pixels' x, y and z in the level frame, and their horizontal distance.
"""

import numpy as np

from lidarseg_ros.geometry.spherical import f32, load_point
from lidarseg_ros.geometry.transforms import build_levelling_transform, flatten_matrix
from lidarseg_ros.ground.layout import ImageLayout
from lidarseg_ros.ground.noise import find_solid_pixels
from lidarseg_ros.ground.protrusions import find_protrusions
from lidarseg_ros.ground.steps import find_step_pixels, get_default_max_step
from lidarseg_ros.ground.surface import fit_surface
from lidarseg_ros.model.class_table import NOISE, PAVED, SOLID, ClassTable
from lidarseg_ros.runtime.jit import kernel
from lidarseg_ros.scan_data import ScanData

# A flag of `ScanData.pixel_shapes`; `steps` has the others.
IS_SOLID = 1  # a noise pixel is on a connected surface


def compute_level_frame(scan: ScanData) -> np.ndarray:
    """Return `level_from_rays`."""
    up = scan.ground.up
    return build_levelling_transform(up, -scan.ground.height * up)


def estimate_ground(scan: ScanData, table: ClassTable, max_step: float | None) -> None:
    """Assign `surface`, `obstacle_levels` and `pixel_shapes`."""
    sensor_height = float(scan.level_from_rays[2, 3])
    levelled = np.empty((4, len(scan.pixel_sites)), f32)
    layout = ImageLayout.from_image(scan.image, sensor_height)
    categories = np.empty(len(scan.pixel_sites), np.uint8)
    _level_pixels(
        scan.image.points.ravel(), flatten_matrix(scan.level_from_rays), scan.pixel_sites,
        scan.site_classes, table.categories, levelled, categories,
    )  # fmt: skip
    shapes = np.zeros(len(categories), np.uint8)
    if len(noise := np.flatnonzero(categories == NOISE)):
        solid = noise[find_solid_pixels(noise, levelled, categories, layout)]
        shapes[solid], categories[solid] = IS_SOLID, SOLID
    if not table.has_ground:  # the lowest points of any class stand in for it
        categories[categories == SOLID] = PAVED
    scan.obstacle_levels = find_protrusions(levelled, categories, layout)
    categories[levelled[2] > scan.obstacle_levels] = SOLID
    scan.surface, cells = fit_surface(levelled, categories, sensor_height)
    max_step = max_step or get_default_max_step(sensor_height)
    scan.pixel_shapes = shapes | find_step_pixels(
        levelled, categories, scan.surface[0].take(cells), layout.width, sensor_height, max_step
    )


@kernel
def _level_pixels(
    values: np.ndarray,
    m: np.ndarray,
    pixel_sites: np.ndarray,
    site_classes: np.ndarray,
    class_categories: np.ndarray,
    levelled: np.ndarray,
    categories: np.ndarray,
) -> None:
    for axis in range(3):
        a, b, c, d = m[4 * axis], m[4 * axis + 1], m[4 * axis + 2], m[4 * axis + 3]
        row = levelled[axis]
        for i in range(len(row)):
            x, y, z = load_point(values, i)
            row[i] = a * x + b * y + c * z + d
    xs, ys, distances = levelled[0], levelled[1], levelled[3]
    for i in range(len(distances)):
        distances[i] = np.sqrt(xs[i] * xs[i] + ys[i] * ys[i])
    for i in range(len(categories)):
        category = class_categories[np.uint32(site_classes[np.uint32(max(pixel_sites[i], 0))])]
        categories[i] = category * (pixel_sites[i] >= 0)
