"""The `lidarseg` command. Each command imports what it needs when it runs, so help is quick."""

import logging
import os
import signal
import sys

import typer

from lidarseg_ros.cli import (
    adapt,
    bench,
    compare,
    convert,
    demo,
    evaluate,
    export,
    import_,
    map_,
    models,
    render,
    segment,
    stats,
    train,
    view,
)
from lidarseg_ros.cli.common import Terminated
from lidarseg_ros.errors import LidarsegError

app = typer.Typer(
    help="Label every point of LiDAR scans.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    segment.segment,
    map_.map_,
    view.view,
    render.render,
    convert.convert,
    evaluate.evaluate,
    stats.stats,
    adapt.adapt,
    train.train,
    compare.compare,
    export.export,
    import_.import_,
    models.models,
    bench.bench,
    demo.demo,
):
    app.command(command.__name__.rstrip("_"))(command)


class _StandardErrorHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time: a progress bar replaces the stream while it is shown.
        print(record.getMessage(), file=sys.stderr)


def _raise_terminated(signal_number: int, frame: object) -> None:
    raise Terminated("terminated by SIGTERM")


def install_sigterm_handler() -> None:
    """Forked workers get the default action: a pool hangs if one survives its SIGTERM."""
    signal.signal(signal.SIGTERM, _raise_terminated)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


def main() -> None:
    logger = logging.getLogger("lidarseg_ros")
    logger.setLevel(logging.INFO)
    logger.addHandler(_StandardErrorHandler())
    install_sigterm_handler()
    try:
        app(prog_name="lidarseg")
    except (LidarsegError, OSError) as error:
        sys.exit(f"error: {error}")
    except Terminated as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(128 + signal.SIGTERM)
