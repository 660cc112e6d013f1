"""Segment-Fusion: merges the adjacent segments of one object into an instance."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components
from scipy.special import softmax

from lidarseg_ros.errors import LidarsegError, wrap_errors
from lidarseg_ros.inference.loading import get_thread_count
from lidarseg_ros.inference.onnx_engine import CPU, open_session
from lidarseg_ros.model.classes import MACRO_CLASSES, SemanticClass, get_macro_indices
from lidarseg_ros.model.metadata import REFINER_NETWORK, ModelMetadata
from lidarseg_ros.preprocessing.oversegmentation import Segments, oversegment_scan
from lidarseg_ros.resources import get_resource_path
from lidarseg_ros.scan_data import ScanData
from lidarseg_ros.settings import SegmenterSettings

MAX_EMBEDDING_DISTANCE = 0.4  # at which two adjacent segments are merged
_MAX_INSTANCES = 0xFFFF


def get_macro_groups(classes: Sequence[SemanticClass]) -> np.ndarray:
    """Return each class's index in `MACRO_CLASSES`, or -1. The network sees only these."""
    names, macro_indices = get_macro_indices(classes, None)
    return np.array([[*MACRO_CLASSES].index(n) if n in MACRO_CLASSES else -1 for n in names])[
        macro_indices
    ]


def find_components(segments: Segments, embeddings: np.ndarray) -> np.ndarray:
    """Return each segment's connected component."""
    first, second = segments.edges
    joined = np.linalg.norm(embeddings[first] - embeddings[second], axis=1) < MAX_EMBEDDING_DISTANCE
    links = np.ones(joined.sum()), (first[joined], second[joined])
    return connected_components(coo_matrix(links, (len(embeddings),) * 2), directed=False)[1]


def number_instances(components: np.ndarray, label: np.ndarray) -> np.ndarray:
    """Return (N,) uint32 ids from 1, largest first, for `components` split by the final `label`."""
    instances, valid = np.zeros(len(label), np.uint32), (components > 0) & (label > 0)
    keys = components[valid].astype(np.int64) << 16 | label[valid]
    _, groups, counts = np.unique(keys, return_inverse=True, return_counts=True)
    rank = np.argsort(np.argsort(-counts, kind="stable")) + 1
    instances[valid] = np.where(rank <= _MAX_INSTANCES, rank, 0)[groups]
    return instances


class SegmentRefiner:
    """Runs the Segment-Fusion model of `settings.refine` on the CPU."""

    def __init__(self, settings: SegmenterSettings, model: ModelMetadata) -> None:
        name = str(settings.refine)
        path = (
            get_resource_path(f"models/{name}.onnx")
            if name == REFINER_NETWORK
            else Path(name).expanduser()
        )
        with wrap_errors(
            f"refine: {path} is neither {REFINER_NETWORK} nor such a model's file", Exception
        ):
            self._session = open_session(path, [CPU], get_thread_count(settings))
        metadata = ModelMetadata.from_metadata(
            self._session.get_modelmeta().custom_metadata_map, path
        )
        if metadata.network != REFINER_NETWORK:
            raise LidarsegError(
                f"refine: {path} is a {metadata.network} network, not {REFINER_NETWORK}"
            )
        self._groups, self._temperature = get_macro_groups(model.classes), model.temperature

    def refine_classes(self, scan: ScanData) -> None:
        """Assign `pixel_components`; `number_instances` gives the final ids.

        A scan without history takes each component's majority class. Otherwise the classes are
        kept, since the components change from scan to scan, and voting would undo the fusion.
        """
        scan.pixel_components = np.zeros(len(scan.pixel_sites), np.int64)
        if not scan.image.range.any():
            return
        segments = oversegment_scan(scan, scan.site_classes[scan.pixel_sites], self._groups)
        inputs = {"features": segments.features, "adjacent": segments.adjacent}
        components = find_components(segments, self._session.run(None, inputs)[0])
        scan.pixel_components = np.append(components + 1, 0)[segments.pixel_segments]
        if scan.motion.discontinuity:
            site_components = scan.pixel_components[scan.site_pixels]
            votes = np.zeros((components.max() + 2, len(self._groups)), np.int32)
            np.add.at(votes, (site_components, scan.site_classes), 1)
            classes = votes.argmax(axis=1).astype(np.int32)[site_components]
            probabilities = softmax(scan.logits / np.float32(self._temperature), axis=0)
            scan.site_classes = classes
            scan.site_probabilities = probabilities[classes, np.arange(len(classes))]
