"""Latency of the pipeline and the baseline, interleaved so that other load affects both."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter, sleep

import numpy as np

from lidarseg_ros.errors import require_extra
from lidarseg_ros.evaluation.workloads import SWEEP_SECONDS
from lidarseg_ros.inference.loading import load_engine
from lidarseg_ros.io.scans import Scan
from lidarseg_ros.io.temporary import create_temporary_directory
from lidarseg_ros.labeller import Labeller
from lidarseg_ros.model.metadata import INPUT_CHANNELS, ModelMetadata, ProjectionConfig
from lidarseg_ros.segmenter import Segmenter
from lidarseg_ros.settings import SegmenterSettings

TOTAL, BASELINE = "points in to labels out", "SqueezeSegV2, network alone"
_BASELINE_INTERVAL = 10  # scans between two runs of the baseline


def build_baseline(segmenter: Segmenter) -> Callable[[], object]:
    """Return a call of SqueezeSegV2 (64x2048, ONNX Runtime) on `segmenter`'s device and threads."""
    with require_extra("train", "the baseline"):
        from lidarseg_ros.networks import build_network
        from lidarseg_ros.networks.serialisation import export_onnx

    metadata = ModelMetadata(
        network="squeezesegv2", projection=ProjectionConfig(height=64, width=2048)
    )
    with create_temporary_directory() as directory:
        path = directory / "baseline.onnx"
        export_onnx(build_network(metadata), metadata, path)  # random weights take the same time
        shared = {"device": segmenter.device, "threads": segmenter.settings.threads}
        engine = load_engine(SegmenterSettings.model_validate({"model": str(path), **shared}))
    image = np.random.default_rng(0).random((len(INPUT_CHANNELS), 64, 2048), np.float32)
    engine.predict_pixel_logits(image)
    return partial(engine.predict_pixel_logits, image)


def time_stages(
    segmenter: Segmenter,
    scans: Sequence[Scan],
    scan_count: int,
    baseline: Callable[[], object] | None,
    period: float = 0.0,
) -> dict[str, list[float]]:
    """Return each stage's seconds for `scan_count` scans, after one that estimates the sensor.

    `scans` are played forwards and backwards, so that consecutive ones always overlap. A scan
    starts at most every `period` seconds.
    """
    labeller, cycle = Labeller(segmenter), [*scans, *scans[-2:0:-1]]
    segmenter.warm_up()
    labeller(scans[0]._replace(stamp=0.0))
    seconds, baseline_seconds = defaultdict(list), []
    for index in range(1, scan_count + 1):
        scan = cycle[index % len(cycle)]._replace(stamp=index * SWEEP_SECONDS)
        start = perf_counter()
        result = labeller(scan)
        for stage, duration in {**result.seconds, TOTAL: perf_counter() - start}.items():
            seconds[stage].append(duration)
        sleep(max(start + period - perf_counter(), 0))
        if baseline and index % _BASELINE_INTERVAL == 1:
            start = perf_counter()
            baseline()
            baseline_seconds.append(perf_counter() - start)
    return {**seconds, BASELINE: baseline_seconds} if baseline_seconds else seconds
