"""`lidarseg demo`: plays a drive through the node, and reports its latency and resource use."""

from pathlib import Path
from typing import Annotated

import typer

from lidarseg_ros.cli.common import Data, Overwrite, SensorName, with_settings
from lidarseg_ros.errors import require_extra
from lidarseg_ros.settings import SegmenterSettings


@with_settings
def demo(
    settings: SegmenterSettings,
    data: Data = None,
    sensor: SensorName = "hdl64",
    scans: Annotated[int, typer.Option(min=2, help="The number of clouds to publish.")] = 100,
    rate: Annotated[float, typer.Option(min=0.1, help="Clouds per second.")] = 10.0,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The image; unset overwrites demo.png."),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Play a drive through the real node over DDS; print rate, latency, losses and memory."""
    with require_extra("ros", "without a sourced ROS 2, the demo"):
        from lidarseg_ros.ros.roundtrip import play_through_node
    import numpy as np

    from lidarseg_ros.cli.samples import load_sample_scans
    from lidarseg_ros.io.overwrite import check_output
    from lidarseg_ros.segmenter import Segmenter
    from lidarseg_ros.visualisation.rendering import ScanRenderer, check_image_path, save_images

    overwrite = overwrite or output is None  # so that `make demo` can be repeated
    output = output or Path("demo.png")
    check_image_path(output)
    check_output(output, overwrite)
    segmenter = Segmenter(**dict(settings) | {"device": "cpu", "engine": "auto"})
    clouds = [(scan.points, scan.pose) for scan in load_sample_scans(data, sensor, scans)]
    report = play_through_node(clouds, scans, rate, settings)
    median, p99 = 1000 * np.percentile(report.latencies, [50, 99])
    source = str(data) if data else f"simulated {sensor} drive"
    received_count = len(report.latencies)
    print(f"Data:     {source}, {len(report.points):,} points a cloud")
    print(
        f"Clouds:   {received_count} of {scans} came back labelled, {scans - received_count} lost"
    )
    print(f"Rate:     {report.rate:.1f} Hz")
    print(f"Latency:  {median:.0f} ms median, {p99:.0f} ms 99th percentile, publish to receive")
    print(f"Memory:   {report.peak_bytes / 1e6:.0f} MB at the node's peak")
    print(f"CPU:      {report.cores:.2f} of one core")
    print(f"Start:    {report.start_seconds:.1f} s to the first output")
    renderer, pixels = ScanRenderer(segmenter.classes, 40), segmenter(report.points).pixels
    save_images([renderer(report.points, report.labels, pixels, source)], output)
    print(f"Image:    {output}")
