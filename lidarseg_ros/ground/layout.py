"""The spacing of the beams in a range image."""

from typing import NamedTuple

import numpy as np

from lidarseg_ros.geometry.projection import RangeImage

_MIN_SEARCH_ROWS, _MAX_ROWS_PER_BEAM = 4, 16


class ImageLayout(NamedTuple):
    """What a search for neighbouring pixels needs to know of a range image."""

    width: int
    rows_per_beam: int  # above 1 if the sensor has fewer beams than the image has rows
    search_rows: int  # to each side; reaches the next beam
    sensor_height: float  # the z of the rays' origin in the level frame

    @classmethod
    def from_image(cls, image: RangeImage, sensor_height: float) -> "ImageLayout":
        height, width, _ = image.grid
        used_rows = np.count_nonzero(image.source.reshape(height, width).max(axis=1) >= 0)
        spacing = min(round(height / max(int(used_rows), 1)), _MAX_ROWS_PER_BEAM)
        return cls(width, spacing, max(spacing * 3 // 2 + 1, _MIN_SEARCH_ROWS), sensor_height)
