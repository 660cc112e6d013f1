"""Semantic labels for every point of a LiDAR stream."""

from typing import TYPE_CHECKING, Any

from lidarseg_ros.errors import LidarsegError

if TYPE_CHECKING:
    from lidarseg_ros.result import Result
    from lidarseg_ros.segmenter import Segmenter

__all__ = ["LidarsegError", "Result", "Segmenter"]


def __getattr__(name: str) -> Any:
    # On demand, so that launch files and `lidarseg --help` do not wait for numba.
    if name in __all__:
        from lidarseg_ros import segmenter

        return getattr(segmenter, name)
    raise AttributeError(name)
