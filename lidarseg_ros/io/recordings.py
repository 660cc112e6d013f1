"""The scans at a path, whatever its format."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.io.formats import arrays
from lidarseg_ros.io.kitti import Frame, read_frames
from lidarseg_ros.io.paths import list_bag_files
from lidarseg_ros.io.scans import Scan


class Recording(Protocol):
    """Scans in time order. It can be iterated more than once."""

    @property
    def files(self) -> Sequence[Path]:
        """The files that hold the scans."""

    @property
    def data_losses(self) -> Sequence[str]:
        """One line for each damaged part that has been skipped so far."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Scan]: ...


class FileScans:
    """A `Recording` with one file for each scan."""

    data_losses: Sequence[str] = ()  # a damaged scan file raises

    def __init__(self, frames: Sequence[Frame]) -> None:
        self.frames, self.files = frames, [frame.path for frame in frames]

    def __len__(self) -> int:
        return len(self.frames)

    def __iter__(self) -> Iterator[Scan]:
        return map(Frame.read, self.frames)


def open_recording(
    path: Path, topic: str | None = None, odom_topic: str | None = None, columns: str | None = None
) -> Recording:
    """`topic` and `odom_topic` apply to bags; `columns` to `.bin`, `.npy` and text files."""
    path = path.expanduser()
    if path.suffix.lower() == ".pcap" and path.is_file():
        from lidarseg_ros.io.pcap import PcapScans

        return PcapScans(path)
    is_drive = (path / "velodyne").is_dir() or (path / "velodyne_points").is_dir()
    if is_drive or not list_bag_files(path):
        return FileScans(read_frames(path, arrays.parse_layout(columns) if columns else None))
    from lidarseg_ros.io.bags.clouds import BagScans
    from lidarseg_ros.io.bags.reader import Bag

    return BagScans(Bag(path), topic, odom_topic)


def check_no_data_loss(data_losses: Sequence[str], output: Path) -> None:
    """Raise, after `output` has been written, if damaged parts of its input were skipped."""
    if data_losses:
        more = f" (and {len(data_losses) - 1} more)" if len(data_losses) > 1 else ""
        raise LidarsegError(f"{data_losses[0]}{more}; {output} has the rest of the recording")
