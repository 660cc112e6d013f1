"""Per-point values as a range image."""

import numpy as np


def render_range_image(pixels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return `values` (N,) at the point indices `pixels` (H, W), filling gaps between beams."""
    image = np.append(values, values.dtype.type(0))[pixels]
    for _ in range(3):
        image[1:] = np.where(image[1:] == 0, image[:-1], image[1:])
    return image
