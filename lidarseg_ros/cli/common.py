"""What commands share: the flags of `Segmenter`, progress bars and tables."""

import functools
import inspect
import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from lidarseg_ros.errors import LidarsegError, wrap_errors
from lidarseg_ros.settings import SegmenterSettings, get_choices

T = TypeVar("T")
Data = Annotated[
    Path | None, typer.Option(help="Real scans, a sequence or a bag; unset simulates a drive.")
]
INPUT_HELP = (
    "A scan (.bin, .pcd, .ply, .las, .laz, .npy, .xyz, .csv), a directory of them, a KITTI drive, "
    "a ROS 1 or ROS 2 bag, or a Velodyne .pcap."
)
Input = Annotated[Path, typer.Argument(help=INPUT_HELP)]
Topic = Annotated[str | None, typer.Option(help="The bag's cloud topic, if it has several.")]
OdomTopic = Annotated[
    str | None, typer.Option(help="The bag's odometry topic; unset is /odom, its only one, or TF.")
]
Columns = Annotated[
    str | None,
    typer.Option(
        help="The columns of .bin, .npy, .xyz or .csv scans, as in x,y,z,intensity,time; _ is any "
        "other column, and float64: in front sets a .bin's type."
    ),
]
SensorName = Annotated[
    str, typer.Option(help="To simulate: hdl64, hdl32, vlp32, vlp16, os1-64, os1-128 or ringless.")
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace an existing output that lidarseg wrote.")
]


class Terminated(BaseException):
    """Raised on SIGTERM, so that temporary files are removed. The message is one line."""


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's `settings` argument by a flag for each setting."""
    flags = []
    for name, field in SegmenterSettings.model_fields.items():
        choices = get_choices(field) or ["value"]
        option = typer.Option(field.default, help=field.description, metavar="|".join(choices))
        flags.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=str)
        )

    @functools.wraps(command)
    def run_command(**values: Any) -> None:
        with wrap_errors("settings"):
            settings = SegmenterSettings(**{flag.name: values.pop(flag.name) for flag in flags})
        command(settings=settings, **values)

    parameters = [p for p in inspect.signature(command).parameters.values() if p.name != "settings"]
    run_command.__signature__ = inspect.Signature([*parameters, *flags])  # type: ignore[attr-defined]
    run_command.__annotations__ = {p.name: p.annotation for p in (*parameters, *flags)}
    return run_command


def track_progress(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    from rich.console import Console
    from rich.progress import track

    return track(items, description, total, console=Console(stderr=True))


def run_scan_steps(steps: Iterable[object], total: int, verb: str, output: Path) -> None:
    """Consume `steps`, one for each scan. An error or a signal reports how many were finished."""
    count = 0
    try:
        for _ in track_progress(steps, "Scans", total):
            count += 1
    except (LidarsegError, OSError, Terminated, KeyboardInterrupt) as error:
        if count in (0, total):
            raise
        status = f"Stopped after {count} of {total} scans: {output} was not written"
        if isinstance(error, KeyboardInterrupt):
            print(status, file=sys.stderr)
            raise
        error_type = Terminated if isinstance(error, Terminated) else LidarsegError
        raise error_type(f"{error}. {status}") from error
    finally:
        if isinstance(steps, Generator):
            steps.close()  # removes its temporary directory
    print(f"{verb} {count} scan{'s' * (count != 1)}: {output}")


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    columns = [Column(name, justify="right" if i else "left") for i, name in enumerate(header)]
    table = Table(*columns, box=None)
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, emoji=False, highlight=False)  # class names are users' text
    console.width = max(console.width, 120)
    console.print(table)
