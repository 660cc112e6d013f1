"""The kNN vote of RangeNet++ (Milioto et al., 2019), wrapping at 360 degrees."""

import numpy as np

from lidarseg_ros.model.metadata import KnnConfig
from lidarseg_ros.runtime.jit import allocating_kernel
from lidarseg_ros.scan_data import ScanData


def vote_pixels(scan: ScanData, classes: np.ndarray, config: KnnConfig) -> np.ndarray:
    """Return each point's nearest voter for the winning class. `classes` is each pixel's."""
    neighbours, window, sigma, cutoff = (
        config.neighbours,
        config.window,
        config.sigma,
        config.cutoff,
    )
    gaussian = np.exp(-((np.arange(window) - window // 2) ** 2) / (2 * sigma**2))
    weights = (1 - np.outer(gaussian, gaussian) / gaussian.sum() ** 2).astype(np.float32)
    image = scan.image.range.reshape(scan.image.grid.height, -1)
    # Most windows show one class, and need no vote.
    class_image, half = classes.reshape(image.shape).astype(np.int16), window // 2
    padded = np.pad(np.where(image > 0, class_image, -1), [(0, 0), (half, half)], "wrap")
    padded, mixed = np.pad(padded, [(half, half), (0, 0)], "edge"), np.zeros(image.shape, bool)
    for down, right in np.ndindex(window, window):
        other = padded[down : down + image.shape[0], right : right + image.shape[1]]
        mixed |= (other >= 0) & (other != class_image)
    voting = np.flatnonzero(np.append(mixed, False)[scan.pixels])
    parameters = classes, weights, neighbours, cutoff or np.inf
    return _count_votes(voting, scan.pixels, scan.spherical.range, image, *parameters)


@allocating_kernel
def _count_votes(
    voting: np.ndarray,
    pixels: np.ndarray,
    ranges: np.ndarray,
    image: np.ndarray,
    classes: np.ndarray,
    weights: np.ndarray,
    neighbours: int,
    cutoff: float,
) -> np.ndarray:
    (height, width), half = image.shape, len(weights) // 2
    result, distances, voters = (
        pixels.copy(),
        np.zeros(neighbours + 1),
        np.zeros(neighbours + 1, np.int64),
    )
    for i in voting:
        own_row, own_column = divmod(pixels[i], width)
        voters[0], count = pixels[i], 1  # its own pixel votes, whatever is nearest there
        for row in range(max(own_row - half, 0), min(own_row + half + 1, height)):
            for step in range(-half, half + 1):
                column = own_column + step
                column += width * ((column < 0) - (column >= width))
                distance = (
                    abs(image[row, column] - ranges[i]) * weights[row - own_row + half, step + half]
                )
                if image[row, column] == 0 or distance > cutoff or (row == own_row and step == 0):
                    continue
                position, count = count, min(count + 1, neighbours)
                while distances[position - 1] > distance:
                    distances[position], voters[position], position = (
                        distances[position - 1],
                        voters[position - 1],
                        position - 1,
                    )
                distances[position], voters[position] = distance, row * width + column
        max_votes = 0
        for voter in voters[:count]:
            votes = 0
            for other in voters[:count]:
                votes += classes[other] == classes[voter]
            if votes > max_votes or (votes == max_votes and classes[voter] < classes[result[i]]):
                max_votes, result[i] = votes, voter
    return result
