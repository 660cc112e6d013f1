"""`lidarseg render`: draws labelled scans as a PNG or a GIF."""

from itertools import islice
from pathlib import Path
from typing import Annotated, Literal

import typer

from lidarseg_ros.cli.common import (
    Columns,
    Input,
    OdomTopic,
    Overwrite,
    Topic,
    track_progress,
    with_settings,
)
from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.settings import SegmenterSettings

_WARM_UP_SCAN_COUNT = 40  # before --start; fusion, tracks and the ego-vehicle filter need them


@with_settings
def render(
    settings: SegmenterSettings,
    scans: Input,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .png or a .gif.")],
    labels: Annotated[
        Path | None,
        typer.Option(help="A .label file or a directory of them, instead of the model."),
    ] = None,
    start: Annotated[int, typer.Option(min=0, help="The scan to show or begin at, from 0.")] = 0,
    count: Annotated[int, typer.Option(min=1, max=1000, help="Scans in a GIF.")] = 50,
    reach: Annotated[float, typer.Option(min=1, help="Metres shown ahead and behind.")] = 40.0,
    camera: Annotated[
        Literal["top", "chase"], typer.Option(help="From above, or in perspective from behind.")
    ] = "top",
    caption: Annotated[str | None, typer.Option(help="Text; unset is the scan's name.")] = None,
    versus_single: Annotated[
        bool, typer.Option("--versus-single", help="Also draw each scan unfused, on the left.")
    ] = False,
    topic: Topic = None,
    odom_topic: OdomTopic = None,
    columns: Columns = None,
    overwrite: Overwrite = False,
) -> None:
    """Draw labelled scans with their objects' boxes and velocities, and their obstacles."""
    from lidarseg_ros.io.overwrite import check_output
    from lidarseg_ros.io.recordings import FileScans, open_recording
    from lidarseg_ros.io.scans import read_labels
    from lidarseg_ros.labeller import Labeller
    from lidarseg_ros.segmenter import Segmenter
    from lidarseg_ros.visualisation.rendering import (
        ScanRenderer,
        check_image_path,
        concatenate_images,
        save_images,
    )

    check_image_path(output)
    check_output(output, overwrite)
    recording = open_recording(scans, topic, odom_topic, columns)
    end = min(start + (count if output.suffix.lower() == ".gif" else 1), len(recording))
    first = start if labels else max(start - _WARM_UP_SCAN_COUNT, 0)
    selected_scans = (
        FileScans(recording.frames[first:end])
        if isinstance(recording, FileScans)
        else islice(recording, first, end)
    )
    fused = Labeller(Segmenter(**dict(settings)))
    single = Labeller(Segmenter(**dict(settings) | {"temporal": "none"})) if versus_single else None
    renderer, images = ScanRenderer(fused.segmenter.classes, reach, camera), []
    for index, scan in enumerate(track_progress(selected_scans, "Drawing", end - first), first):
        result = fused(scan)
        label_ids, objects = result.label, result.objects
        if labels:
            file = labels / f"{Path(scan.name).stem}.label" if labels.is_dir() else labels
            label_ids, objects = read_labels(file, len(scan.points)), ()
        if index >= start:
            text = scan.name if caption is None else caption
            image = renderer(scan.points, label_ids, result.pixels, text, objects, result.obstacle)
            if single:
                unfused = single(scan)
                left = renderer(
                    scan.points, unfused.label, unfused.pixels, "Fusion off", (), unfused.obstacle
                )
                image = concatenate_images(left, image)
            images.append(image)
    if not images:
        raise LidarsegError(f"--start {start}: {scans} has fewer than {start + 1} scans")
    save_images(images, output)
    print(f"Saved {output}")
