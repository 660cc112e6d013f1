"""The engine of `model:=geometric`: ground or object by the shape alone, without any weights."""

import numpy as np

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.geometry.spherical import f32
from lidarseg_ros.model.classes import OTHER_OBJECT, SEMANTIC_KITTI
from lidarseg_ros.model.metadata import ModelMetadata
from lidarseg_ros.model.point_input import PointInputSpec
from lidarseg_ros.runtime.jit import kernel

_CLASSES = (*(entry for entry in SEMANTIC_KITTI if entry.name == "other-ground"), OTHER_OBJECT)
_LOG_ODDS = 3.0  # of each decision, so that the Bayes filter can overrule one scan
# Metres, and slopes as rise over run.
_MAX_KERB_HEIGHT, _MAX_SLOPE, _MAX_HIDDEN_SLOPE = 0.25, 0.25, 0.03
_FACE_DEPTH, _FOOT_HEIGHT = 0.15, 0.04


class GeometricEngine:
    """Proposes the ground of a range image, for the ground stage to correct like a network's."""

    metadata = ModelMetadata(network="geometric", classes=_CLASSES)
    device = "cpu"
    reads: PointInputSpec | None = None

    def predict_pixel_logits(self, image: np.ndarray) -> np.ndarray:
        logits = np.zeros((2, *image.shape[1:]), f32)
        heights = image[3] - f32(self.metadata.normalisation.ground_z)
        distances = np.sqrt(image[1] * image[1] + image[2] * image[2])
        ground_r, ground_z, is_behind = np.zeros((3, image.shape[2]), f32)
        _classify_pixels(distances, heights, image[5], ground_r, ground_z, is_behind, logits[1])
        return logits

    def predict_recurrent_logits(self, image: np.ndarray, motion: np.ndarray | None) -> np.ndarray:
        raise LidarsegError("model=geometric has no recurrent units")

    def predict_point_logits(self, image: np.ndarray, rows: np.ndarray) -> np.ndarray:
        raise LidarsegError("model=geometric labels pixels, not points")


@kernel
def _classify_pixels(
    r: np.ndarray,
    z: np.ndarray,
    hits: np.ndarray,
    ground_r: np.ndarray,
    ground_z: np.ndarray,
    is_behind: np.ndarray,
    object_logits: np.ndarray,
) -> None:
    """Follow the ground outwards in each column; the last arguments describe its latest return.

    A pixel is an object if that ground cannot reach it, or if it is on a face higher than a kerb.
    """
    height, width = r.shape
    for row in range(height - 1, -1, -1):
        for column in range(width):
            if not hits[row, column]:
                continue
            own_r, own_z = r[row, column], z[row, column]
            run, rise = own_r - ground_r[column], own_z - ground_z[column]
            is_hidden = is_behind[column] > 0 or ground_r[column] == 0
            slope = f32(_MAX_HIDDEN_SLOPE if is_hidden else _MAX_SLOPE)
            reach = f32(_MAX_KERB_HEIGHT) + slope * max(run, f32(0))
            is_object = min(rise, own_z) > reach  # a reflection may have lowered `ground_z`
            is_face = False
            for upper in range(row - 1, -1, -1):
                if is_object or is_face:
                    break
                if hits[upper, column]:
                    if r[upper, column] > own_r + f32(_FACE_DEPTH):
                        break
                    is_face = (
                        z[upper, column] > min(own_z, ground_z[column]) + f32(_MAX_KERB_HEIGHT)
                        and z[upper, column] > own_z + f32(_FOOT_HEIGHT)
                        and r[upper, column] > own_r - f32(4 * _FACE_DEPTH)
                    )
            is_object |= is_face and (own_z if is_hidden else rise) > f32(_FOOT_HEIGHT)
            object_logits[row, column] = _LOG_ODDS if is_object else -_LOG_ODDS
            is_behind[column] = is_object
            if not (is_object or is_face) and run > 0 and rise > -f32(_MAX_KERB_HEIGHT) - run:
                # A face cannot carry the ground up in small steps.
                ground_r[column] = own_r
                ground_z[column] += min(
                    max(rise, -f32(_MAX_SLOPE) * run), f32(2 * _MAX_SLOPE) * run
                )
