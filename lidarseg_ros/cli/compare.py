"""`lidarseg compare`: trains the runs of a recipe and tabulates their metrics."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from lidarseg_ros.cli.common import print_table
from lidarseg_ros.errors import LidarsegError, require_extra

if TYPE_CHECKING:
    from lidarseg_ros.training.config import TrainingConfig

# Recipe keys in which repetitions of one experiment may differ.
_REPETITION_KEYS = {"seed", "validation", "workers", "save_every", "then"}


def compare(
    config: Annotated[Path, typer.Argument(help="A YAML recipe, such as config/thesis.yaml.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The runs' directory.")],
    data: Annotated[Path, typer.Option(help="The root of the recipe's `folders`.")] = Path(),
    device: Annotated[Literal["auto", "cpu", "cuda"], typer.Option(help="The device.")] = "auto",
    bayes: Annotated[bool, typer.Option(help="Also score each run with the Bayes filter.")] = True,
) -> None:
    """Train a recipe and the runs under its `then`, or resume; print mIoU, flicker and latency."""
    from lidarseg_ros.evaluation import comparison
    from lidarseg_ros.io.datasets import find_labelled_scans
    from lidarseg_ros.training.config import read_config

    recipe = read_config(config)
    if not (recipe.then and recipe.validation):
        raise LidarsegError(f"{config}: needs runs under `then`, and `validation` to score them on")
    scans = [scan for name in recipe.validation for scan in find_labelled_scans(data / name)]
    with require_extra("train", "training"):
        from lidarseg_ros.training import run

    run.train(recipe, data, output, device)
    logging.getLogger("lidarseg_ros").setLevel(logging.WARNING)  # no sensor line for each row
    runs = []
    for name, run_config in {"": recipe, **recipe.build_later_runs()}.items():
        experiment = get_experiment_key(run_config, is_first_run=not name)
        metrics = comparison.evaluate_run(
            run.get_model_path(output / name), scans, recipe.model.macro_classes, device, bayes
        )
        runs += [
            comparison.RunMetrics((name or "alone") + suffix, (experiment, suffix), values)
            for suffix, values in metrics.items()
        ]
    print_table(["run", *comparison.METRIC_DECIMALS], comparison.format_runs(runs))
    if rows := comparison.format_seed_statistics(runs):
        print_table(["mean ± standard deviation over seeds", *comparison.METRIC_DECIMALS], rows)


def get_experiment_key(config: "TrainingConfig", is_first_run: bool) -> tuple[str | None, str]:
    """Return a key that is equal for runs that differ only in their seed."""
    initial_weights = config.start_from or (None if is_first_run else "the first run")
    settings = config.model_copy(update={"fine_tune": config.is_fine_tuning}).model_dump_json(
        exclude=_REPETITION_KEYS | {"start_from", "from_scratch"}
    )
    return None if config.from_scratch else initial_weights, settings
