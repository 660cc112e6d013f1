"""Paths of the installed models and configuration files."""

from pathlib import Path

from lidarseg_ros.errors import LidarsegError


def get_resource_path(name: str) -> Path:
    """Return the path of `name`, such as `config/fastdds.xml`, in a checkout or install prefix."""
    package = Path(__file__).resolve().parent
    for root in (package.parent, *(prefix / "share/lidarseg_ros" for prefix in package.parents)):
        if (root / "package.xml").is_file() and (root / name).exists():
            return root / name
    raise LidarsegError(f"{name} is missing from this installation of lidarseg_ros")
