"""`lidarseg train`: trains or resumes the runs of a recipe."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from lidarseg_ros.cli.common import print_table
from lidarseg_ros.errors import require_extra

if TYPE_CHECKING:
    from lidarseg_ros.training.held_out import Comparison


def train(
    config: Annotated[Path, typer.Argument(help="A YAML recipe, such as config/train.yaml.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The run's directory.")],
    data: Annotated[Path, typer.Option(help="The root of the recipe's `folders`.")] = Path(),
    device: Annotated[Literal["auto", "cpu", "cuda"], typer.Option(help="The device.")] = "auto",
) -> None:
    """Train OUTPUT/model.onnx. The same command resumes a run that was stopped."""
    from lidarseg_ros.runtime.allocator import configure_allocator
    from lidarseg_ros.training.config import read_config, read_stored_config

    recipe = read_config(config)
    with require_extra("train", "training"):
        from lidarseg_ros.training import run

    configure_allocator(trim_threshold=1 << 30)
    for model in run.train(recipe, data, output, device):
        print(f"Saved {model}")
    is_first_rank = not int(os.environ.get("RANK", 0))
    if is_first_rank and read_stored_config(output / run.SETTINGS).is_fine_tuning:
        print_comparison(run.compare_with_start(data, output, device))


def print_comparison(comparison: "Comparison | None") -> None:
    """Print the IoU of each class that the held-out scans have, before and after fine-tuning."""
    if comparison is None:
        print("No held-out scan has a label, so the model was not compared with the starting one")
        return
    before, after, count = comparison.before, comparison.after, comparison.scan_count
    rows = zip(before.classes, before.compute_iou(), after.compute_iou(), strict=True)
    print_table(
        ["IoU", "before", "after"],
        ([entry.name, f"{old:.1f}", f"{new:.1f}"] for entry, old, new in rows if old >= 0),
    )
    print(
        f"mIoU on {count} held-out scan{'s' * (count != 1)}"
        f"{', model-labelled' * comparison.predicted}: "
        f"{before.compute_mean_iou():.1f} before, {after.compute_mean_iou():.1f} after"
        f"{'. The starting model is better' * comparison.is_worse}"
    )
