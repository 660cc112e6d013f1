"""Temporary directories that a later run removes if their process was killed.

Each holds a lock file that its process keeps locked. The kernel releases the lock when the process
exits, so an unlocked directory is stale and a locked one belongs to a running command.
"""

import fcntl
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lidarseg_ros.errors import LidarsegError

_NAME_PATTERN = re.compile(r"\.lidarseg-[0-9a-f]{8}-\w{8}")  # also matches those of 0.2.0
_MAX_ATTEMPTS = 10


@contextmanager
def create_temporary_directory(parent: Path | None = None) -> Iterator[Path]:
    """Yield a locked directory in `parent` (default: TMPDIR), after removing stale ones there."""
    parent = parent or Path(tempfile.gettempdir())
    remove_stale_directories(parent)
    for _ in range(_MAX_ATTEMPTS):
        directory = parent / f".lidarseg-{secrets.token_hex(4)}-{secrets.token_hex(4)}"
        directory.mkdir(0o700)
        try:
            try:
                lock_file = _open_lock_file(directory)
            except FileNotFoundError:  # another process removed it before it was locked
                continue
            with lock_file:
                with suppress(OSError):  # on a file system without locks, nothing counts as stale
                    fcntl.flock(lock_file, fcntl.LOCK_EX)
                if Path(lock_file.name).exists():
                    yield directory
                    return
        finally:
            shutil.rmtree(directory, ignore_errors=True)
    raise LidarsegError(f"{parent}: another process removes each new temporary directory")


def remove_stale_directories(parent: Path) -> None:
    """Remove the temporary directories in `parent` that no running process has locked."""
    for directory in parent.glob(".lidarseg-*"):
        if _NAME_PATTERN.fullmatch(directory.name) and not directory.is_symlink():
            with suppress(OSError), _open_lock_file(directory) as lock_file:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(directory)


def _open_lock_file(directory: Path) -> BinaryIO:
    return (directory / f"{directory.name}.lock").open("ab")  # NFS locks need write access
