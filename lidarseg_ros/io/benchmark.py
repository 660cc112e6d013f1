"""The SemanticKITTI benchmark's split, and its submission archive."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.io.atomic import write_atomically
from lidarseg_ros.io.overwrite import SIGNATURE

VALIDATION = ("08",)
TEST = tuple(str(number) for number in range(11, 22))


def select_split(paths: Iterable[Path], names: tuple[str, ...]) -> list[Path]:
    """Return `paths`, with the root of SemanticKITTI replaced by its sequences called `names`."""
    directories = []
    for path in paths:
        root = path / "sequences" if (path / "sequences").is_dir() else path
        is_full_dataset = (root / VALIDATION[0]).is_dir() or (root / TEST[0]).is_dir()
        directories += [root / name for name in names] if is_full_dataset else [path]
    return directories


@contextmanager
def write_submission(path: Path) -> Iterator[Callable[[str, str, np.ndarray], None]]:
    """Yield a function that adds the labels of a sequence's scan."""
    if path.suffix != ".zip":
        raise LidarsegError(f"{path}: a submission's name ends in .zip")
    with (
        write_atomically(path) as temporary_path,
        ZipFile(temporary_path, "w", ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        archive.comment = SIGNATURE.encode()
        directories: set[str] = set()

        def add_labels(sequence: str, scan: str, labels: np.ndarray) -> None:
            prefix = f"sequences/{sequence}/predictions/"
            # The benchmark's validator requires an entry for each directory.
            for directory in sorted({"sequences/", f"sequences/{sequence}/", prefix} - directories):
                archive.writestr(directory, b"")
                directories.add(directory)
            archive.writestr(f"{prefix}{scan}.label", labels.astype("<u4").tobytes())

        yield add_labels
