"""`lidarseg models`: lists the networks, with their size and cost."""

from typing import Annotated

import typer

from lidarseg_ros.cli.common import Data, print_table, track_progress
from lidarseg_ros.errors import require_extra


def models(
    names: Annotated[list[str] | None, typer.Argument(help="Networks; unset is all.")] = None,
    measure: Annotated[
        bool, typer.Option("--measure", help="Add GFLOP and latency; takes minutes.")
    ] = False,
    data: Data = None,
) -> None:
    """List the networks that a recipe can name, with their options."""
    from lidarseg_ros.cli.samples import load_sample_scans

    with require_extra("train", "listing networks"):
        from lidarseg_ros.evaluation.model_summary import measure_network, summarise_network
        from lidarseg_ros.networks import NETWORKS

    header = ["network", "M parameters", "image", "reads", "engines"]
    rows = [summarise_network(name) for name in names or NETWORKS]
    if not measure:
        return print_table([*header, "options"], rows)
    scans = load_sample_scans(data, "hdl64", 4)
    rows = [
        [*row[:-1], *measure_network(row[0], scans)] for row in track_progress(rows, "Measuring")
    ]
    print_table([*header, "GFLOP", "median ms"], rows)
