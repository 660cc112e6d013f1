"""Runs the decision on the pixels, for the tracker, and then in one pass on the points."""

from concurrent.futures import Executor

import numpy as np

from lidarseg_ros.emission.decision import (
    BLOCK_SIZE,
    DECISION,
    SHORTCUT_DTYPE,
    ClassInputs,
    Decisions,
    PixelInputs,
    decide_points,
    settle_class,
)
from lidarseg_ros.geometry.projection import OWN_PIXEL_DISTANCE
from lidarseg_ros.geometry.spherical import f32
from lidarseg_ros.geometry.transforms import flatten_matrix
from lidarseg_ros.ground.steps import IS_REFLECTION, IS_STEP
from lidarseg_ros.inference.softmax import compute_logit_scale
from lidarseg_ros.model.class_table import OTHER, PAVED, SOLID, ClassTable
from lidarseg_ros.runtime.concurrency import run_partitioned
from lidarseg_ros.runtime.jit import kernel
from lidarseg_ros.scan_data import TRACK_SUMMARY_DTYPE, ScanData

_NO_TRACKS = np.zeros(1, TRACK_SUMMARY_DTYPE)


class Emitter:
    """Combines the fused classes with the geometry and the tracks."""

    _shortcuts: np.ndarray  # of the current scan

    def __init__(self, table: ClassTable, temperature: float, executor: Executor) -> None:
        self._table, self._scale, self._executor = table, compute_logit_scale(temperature), executor
        self._class_indices = np.arange(len(table.rows), dtype=np.uint32)

    def decide_pixels(self, scan: ScanData) -> None:
        """Assign `pixel_classes`, `pixel_probabilities` and `pixel_heights`, before tracking."""
        size = len(scan.pixel_sites)
        self._shortcuts, pixels = np.empty(size + 1, SHORTCUT_DTYPE), np.empty(size, np.int32)
        _build_shortcuts(
            scan.pixel_sites, scan.site_classes, scan.site_probabilities, scan.obstacle_levels,
            scan.pixel_shapes, scan.is_plausible, self._table.rows, pixels, self._shortcuts,
        )  # fmt: skip
        points, tracks = (scan.image.points, pixels, scan.pixel_sites), np.zeros(size, np.int32)
        decisions = self._decide(scan, points, (tracks, _NO_TRACKS), self._class_indices)
        scan.pixel_classes, scan.pixel_probabilities, scan.pixel_heights = decisions[:3]

    def decide_points(self, scan: ScanData) -> Decisions:
        """It follows `decide_pixels` with the same `scan`, and tracking."""
        _extend_shortcuts(
            scan.pixel_tracks, scan.tracks, scan.image.beam_steps, len(scan.point_sites) > 0,
            self._table.rows, np.empty((4, len(scan.pixel_sites)), np.uint32), self._shortcuts,
        )  # fmt: skip
        points, tracks = (
            (scan.points, scan.pixels, scan.point_sites),
            (scan.pixel_tracks, scan.tracks),
        )
        return self._decide(scan, points, tracks, self._table.ids)

    def _decide(
        self,
        scan: ScanData,
        points: tuple[np.ndarray, np.ndarray, np.ndarray],
        tracks: tuple[np.ndarray, np.ndarray],
        labels: np.ndarray,
    ) -> Decisions:
        """`points` are the coordinates, the pixels and the sites."""
        table, image, (coordinates, pixels, sites) = self._table, scan.image, points
        dtypes = np.uint32, f32, f32, np.bool_, np.bool_, np.uint32
        decisions = Decisions(*(np.empty(len(pixels), dtype) for dtype in dtypes))
        pixel_inputs = PixelInputs(
            *(image.search_points, image.beam_steps, image.grid.width),
            *(scan.obstacle_levels, scan.pixel_shapes, *tracks),
        )
        class_inputs = ClassInputs(
            scan.logits, scan.site_classes, scan.site_probabilities, scan.is_plausible,
            self._scale, table.rows, table.fallback, table.has_ground,
        )  # fmt: skip
        level_from_rays = flatten_matrix(scan.level_from_rays)

        def decide_part(_: int, part: slice) -> None:
            decide_points(
                coordinates.ravel(), pixels, sites, part.start, part.stop, level_from_rays,
                scan.surface, self._shortcuts, pixel_inputs, class_inputs, labels,
                np.empty((3, BLOCK_SIZE), f32), np.empty((2, BLOCK_SIZE + 1), np.uint32), decisions,
            )  # fmt: skip

        run_partitioned(self._executor, decide_part, len(pixels))
        return decisions


@kernel
def _build_shortcuts(
    pixel_sites: np.ndarray,
    site_classes: np.ndarray,
    site_probabilities: np.ndarray,
    obstacle_levels: np.ndarray,
    pixel_shapes: np.ndarray,
    is_plausible: bool,
    table: np.ndarray,
    pixels: np.ndarray,
    shortcuts: np.ndarray,
) -> None:
    """Give each pixel the heights at which its class holds; put its index or -1 in `pixels`."""
    for i in range(len(pixels)):
        shortcut, site = shortcuts[i], np.uint32(max(pixel_sites[i], 0))
        shortcut.class_index, shortcut.probability = site_classes[site], site_probabilities[site]
        own, pixels[i], shortcut.track = table[shortcut.class_index], i | pixel_sites[i] >> 31, 0
        is_ground, is_low = own.category >= PAVED, obstacle_levels[i] < np.inf
        limit = f32(DECISION.max_flush_height if is_low else DECISION.max_paved_clearance)
        shortcut.max_height = limit if is_ground else f32(np.inf)
        shortcut.min_height = f32(
            -np.inf if is_ground | own.may_be_flat else DECISION.max_flush_height
        )
        is_decided = is_plausible & (own.category >= SOLID) & (pixel_sites[i] >= 0)
        is_decided &= pixel_shapes[i] & (IS_STEP | IS_REFLECTION) == 0
        shortcut.max_squared_distance = f32(OWN_PIXEL_DISTANCE**2) * f32(is_decided)
        shortcut.class_index = shortcut.class_index if pixel_sites[i] >= 0 else len(table) - 1
    invalid = shortcuts[-1]
    invalid.class_index, invalid.probability = len(table) - 1, 0
    invalid.max_squared_distance = invalid.track = 0


@kernel
def _extend_shortcuts(
    pixel_tracks: np.ndarray,
    tracks: np.ndarray,
    beam_steps: np.ndarray,
    has_point_sites: bool,
    table: np.ndarray,
    scratch: np.ndarray,
    shortcuts: np.ndarray,
) -> None:
    """Add the tracks. If a pixel's whole search window has one outcome, the distance is moot."""
    size, invalid = len(pixel_tracks), len(table) - 1
    width, codes, inverses, row_codes, row_inverses = (
        size // len(beam_steps),
        scratch[0],
        scratch[1],
        scratch[2],
        scratch[3],
    )
    for i in range(size):
        shortcut = shortcuts[i]
        code = np.uint32(pixel_tracks[i] << 16 | shortcut.class_index)
        is_used = shortcut.class_index != invalid
        codes[i], inverses[i] = code * is_used, ~code * is_used
        if pixel_tracks[i]:
            own, shortcut.track = np.uint32(shortcut.class_index), pixel_tracks[i]
            minimum = f32(-np.inf if table[own].kind > OTHER else DECISION.min_track_height)
            shortcut.min_height = max(shortcut.min_height, minimum)
            shortcut.class_index, shortcut.probability = settle_class(
                table, own, shortcut.probability, tracks[shortcut.track]
            )
    for source, target in ((codes, row_codes), (inverses, row_inverses)):
        for i in range(1, size - 1):
            target[i] = source[i - 1] | source[i] | source[i + 1]
        for start in range(0, size, width):
            last = start + width - 1
            target[start] = source[last] | source[start] | source[start + 1]
            target[last] = source[last - 1] | source[last] | source[start]
    for row in range(len(beam_steps)):
        for i in range(row * width, (row + 1) * width):
            own, shortcut = np.uint32(i), shortcuts[np.uint32(i)]
            above, below = np.uint32(i + beam_steps[row, 0]), np.uint32(i + beam_steps[row, 1])
            ones = row_codes[own] | row_codes[above] | row_codes[below]
            zeros = row_inverses[own] | row_inverses[above] | row_inverses[below]
            limit = f32(DECISION.max_track_distance**2 if shortcut.track else np.inf)
            is_uniform = (ones & zeros == 0) & (shortcut.max_squared_distance > 0)
            limit = limit if is_uniform else shortcut.max_squared_distance
            shortcut.max_squared_distance = f32(0) if has_point_sites else limit
