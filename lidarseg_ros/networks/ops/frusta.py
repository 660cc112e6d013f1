"""Spherical frusta: all the points of each pixel, not only the nearest."""

from collections.abc import Iterator

import numpy as np

from lidarseg_ros.geometry.neighbours import sample_farthest_in_groups
from lidarseg_ros.model.point_input import COLUMN, RANGE, ROW, SAMPLE, XYZ
from lidarseg_ros.runtime.jit import allocating_kernel


class Frusta:
    """Indexes `sites` (M, 9) by pixel, in order of range.

    Point m of the frustum at (u, v) is `order[starts[key(u, v)] + m]`.
    """

    def __init__(self, sites: np.ndarray, cells: np.ndarray, height: int, width: int) -> None:
        """`cells`: (3, N) sample, row and column."""
        self.sites, self.cells, self.height, self.width = sites, cells, height, width
        self.ranges = np.ascontiguousarray(sites[:, RANGE])
        self.keys = (cells[0] * height + cells[1]) * width + cells[2]
        self.order = np.lexsort((self.ranges, self.keys))
        sizes = np.bincount(self.keys, minlength=(cells[0].max() + 1) * height * width)
        self.starts = np.r_[0, np.cumsum(sizes)]

    @classmethod
    def from_sites(cls, sites: np.ndarray, height: int, width: int) -> "Frusta":
        cells = np.minimum(sites[:, [SAMPLE, ROW, COLUMN]], [np.inf, height - 1, width - 1])
        return cls(sites, np.ascontiguousarray(cells.T, np.int64), height, width)

    def downsample(self) -> tuple[np.ndarray, "Frusta"]:
        """F2PS: merge 2x2 frusta and keep a quarter of each. Returns the kept indices too."""
        cells, size = self.cells // [[1], [2], [2]], (-(-self.height // 2), -(-self.width // 2))
        merged = Frusta(self.sites, cells, *size)
        kept = sample_farthest_in_groups(self.sites[:, XYZ], merged.keys, 4)
        return kept, Frusta(self.sites[kept], cells.take(kept, axis=1), *size)

    def find_tap_indices(
        self,
        centres: "Frusta",
        centre_indices: np.ndarray | None = None,
        size: int = 3,
        scale: int = 1,
    ) -> Iterator[np.ndarray]:
        """SFC: for each kernel offset, yield the site closest in range to each centre, or -1.

        `scale` is this grid's stride in pixels of the centres' grid.
        """
        cells, ranges = centres.cells, centres.ranges
        if centre_indices is not None:
            cells, ranges = cells.take(centre_indices, axis=1), ranges[centre_indices]
        table = self.starts, self.order, self.ranges[self.order], self.height, self.width
        for row_offset, column_offset in np.ndindex(size, size):
            yield _find_closest_ranges(
                cells, ranges, row_offset - size // 2, column_offset - size // 2, scale, *table
            )


@allocating_kernel
def _find_closest_ranges(
    cells: np.ndarray,
    ranges: np.ndarray,
    row_offset: int,
    column_offset: int,
    scale: int,
    starts: np.ndarray,
    order: np.ndarray,
    sorted_ranges: np.ndarray,
    height: int,
    width: int,
) -> np.ndarray:
    indices = np.full(len(ranges), -1, np.int64)
    for i in range(len(ranges)):
        row, column = cells[1, i] + row_offset, cells[2, i] + column_offset
        if (row | column) & (scale - 1) or not 0 <= row < height * scale:
            continue
        key = (cells[0, i] * height + row // scale) * width + column // scale % width
        first, end = starts[key], starts[key + 1]
        if first < end:
            position = min(first + np.searchsorted(sorted_ranges[first:end], ranges[i]), end - 1)
            use_previous = (
                position > first
                and ranges[i] - sorted_ranges[position - 1] < sorted_ranges[position] - ranges[i]
            )
            indices[i] = order[position - use_previous]
    return indices
