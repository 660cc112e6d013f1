"""Outputs are written to a temporary path on the same file system, then renamed."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.io.temporary import create_temporary_directory, remove_stale_directories

_NO_SPACE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces the file `path` if the block succeeds."""
    if path.is_dir():
        raise LidarsegError(f"{path}: is an existing directory; choose another name")
    with stage_output(path) as temporary_path:
        yield temporary_path
        commit_output(temporary_path, path)


def copy_atomically(source: Path, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        shutil.copyfile(source, temporary_path)


@contextmanager
def stage_output(path: Path) -> Iterator[Path]:
    """Yield an unused path for `commit_output`. What is still there afterwards is removed."""
    # An existing directory may be a mount point, or have a read-only parent.
    parent = path if path.is_dir() else path.parent
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with create_temporary_directory(parent) as directory:
            yield directory / Path(os.path.abspath(path)).name  # noqa: PTH100 (keeps a link's name)
    except OSError as error:
        if error.errno not in _NO_SPACE_ERRORS:
            raise
        raise LidarsegError(f"{path}: cannot be written: {error.strerror}") from error


def commit_output(temporary_path: Path, path: Path, obsolete_files: Iterable[Path] = ()) -> None:
    """Rename a file or directory to `path`, then remove those `obsolete_files` not just written.

    An existing directory receives the files one by one, and keeps its other files.
    """
    renames = {path: temporary_path}
    if temporary_path.is_dir() and path.is_dir():
        renames = {path / file.name: file for file in temporary_path.iterdir()}
    for destination, source in renames.items():
        if destination.is_file():  # the old data goes only once the new data is on disk
            with source.open("rb") as file:
                os.fsync(file.fileno())
    for destination, source in renames.items():
        source.replace(destination)
    for obsolete_file in set(obsolete_files) - set(renames):
        obsolete_file.unlink(missing_ok=True)


def remove_stale_outputs(path: Path) -> None:
    """Remove the temporary directories that killed processes left beside or in `path`."""
    for directory in (path.parent, path):
        remove_stale_directories(directory)
