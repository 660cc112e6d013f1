"""`lidarseg bench`: the latency of each pipeline stage."""

import sys
from typing import Annotated

import typer

from lidarseg_ros.cli.common import Data, SensorName, print_table, with_settings
from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.settings import SegmenterSettings


@with_settings
def bench(
    settings: SegmenterSettings,
    data: Data = None,
    sensor: SensorName = "hdl64",
    scans: Annotated[int, typer.Option(min=1, help="The number of scans to time.")] = 300,
    poses: Annotated[bool, typer.Option(help="Use the drive's poses, if it has them.")] = True,
    stock_driver: Annotated[
        bool,
        typer.Option(
            "--stock-driver",
            help="Pass rings and per-point times, synthesised if missing; no poses.",
        ),
    ] = False,
    yardstick: Annotated[bool, typer.Option(help="Also time the baseline, SqueezeSegV2.")] = True,
    rate: Annotated[
        float | None, typer.Option(min=0.1, help="Scan rate in Hz; unset is unlimited.")
    ] = None,
    repeat: Annotated[
        int, typer.Option(min=1, max=60, help="Copies of each point, with 1 cm of noise.")
    ] = 1,
) -> None:
    """Time each stage from points in to labels out. `demo` times the node."""
    import numpy as np

    from lidarseg_ros.cli.samples import load_sample_scans
    from lidarseg_ros.evaluation.timing import BASELINE, TOTAL, build_baseline, time_stages
    from lidarseg_ros.evaluation.workloads import emulate_stock_driver, repeat_points
    from lidarseg_ros.inference.loading import get_thread_count
    from lidarseg_ros.segmenter import Segmenter

    segmenter = Segmenter(**dict(settings))
    drive = load_sample_scans(data, sensor, min(scans + 1, 48 // repeat + 2))
    if stock_driver:
        drive = emulate_stock_driver(drive)
    else:
        drive = [s._replace(ring=None, times=None, pose=s.pose if poses else None) for s in drive]
    drive = [repeat_points(scan, repeat) for scan in drive]
    try:
        baseline = build_baseline(segmenter) if yardstick else None
    except LidarsegError as error:
        print(f"No comparison: {error}", file=sys.stderr)
        baseline = None
    seconds = time_stages(segmenter, drive, scans, baseline, 1 / rate if rate else 0)
    fusion_mode = "fused by " + ("registration" if drive[0].pose is None else "poses")
    print(
        f"{scans} {'real' if data else 'simulated'} scans of {len(drive[0].points):,} points"
        f"{' with rings and times' * stock_driver}, "
        f"{'not fused' if settings.temporal == 'none' else fusion_mode}, on {segmenter.device}, "
        f"{get_thread_count(settings)} threads"
    )
    print_table(
        ["stage", "median ms", "99th percentile ms"],
        [
            [stage, *(f"{1000 * value:.1f}" for value in np.percentile(times, [50, 99]))]
            for stage, times in seconds.items()
        ],
    )
    if baseline:
        ratio = np.median(seconds[BASELINE]) / np.median(seconds[TOTAL])
        print(f"{ratio:.1f} times as fast as the baseline")
