"""A `.pcap` capture of Velodyne packets, as a recording."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import velodyne_decoder

from lidarseg_ros.errors import LidarsegError, wrap_errors
from lidarseg_ros.io.bags.velodyne import convert_decoded_points
from lidarseg_ros.io.messages import SENSOR_FRAME
from lidarseg_ros.io.scans import Scan
from lidarseg_ros.io.tables import extract_columns


class PcapScans:
    """A `Recording` of one scan for each revolution, stamped with its capture time."""

    data_losses: Sequence[str] = ()

    def __init__(self, path: Path) -> None:
        self.files = [path]
        self._scan_count = sum(1 for _ in self)  # a capture has no index
        if not self._scan_count:
            raise LidarsegError(
                f"{path}: has no Velodyne data packets; replay other sensors' captures with "
                "their driver, and record a bag"
            )

    def __len__(self) -> int:
        return self._scan_count

    def __iter__(self) -> Iterator[Scan]:
        with wrap_errors(f"{self.files[0]}: cannot be read as a Velodyne capture", Exception):
            sweeps = velodyne_decoder.read_pcap(str(self.files[0]), as_pcl_structs=True)
            for index, (stamp, points) in enumerate(sweeps):
                table = convert_decoded_points(points, 0.0)
                columns = extract_columns(table)
                yield Scan(*columns, None, stamp.host, SENSOR_FRAME, f"{index:06}", table=table)
