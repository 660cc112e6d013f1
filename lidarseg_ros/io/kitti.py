"""A scan file, a directory of them, or a KITTI odometry, SemanticKITTI or KITTI raw drive."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from lidarseg_ros.errors import LidarsegError, wrap_errors
from lidarseg_ros.geometry.poses import PoseHistory, build_pose
from lidarseg_ros.inputs import validate_pose
from lidarseg_ros.io.formats.arrays import ColumnLayout
from lidarseg_ros.io.paths import SCAN_SUFFIXES, TEXT_SUFFIXES, list_scan_files, parse_name_stamps
from lidarseg_ros.io.scans import Scan, count_points, read_scan_file
from lidarseg_ros.io.text import parse_rows, read_lines, select_rows
from lidarseg_ros.io.trajectories import Trajectory, build_rigid_pose, read_stamps, read_trajectory

logger = logging.getLogger(__name__)
_DEFAULT_PERIOD = 0.1  # seconds
_MAX_FRAME_NUMBER = 10**7
_EARTH_RADIUS = 6378137.0


class Frame(NamedTuple):
    """A scan file that has not been read yet."""

    path: Path
    pose: np.ndarray | None  # (4, 4), from the LiDAR to the world
    stamp: float  # seconds
    layout: ColumnLayout | None = None

    def read(self) -> Scan:
        return read_scan_file(self.path, self.layout)._replace(pose=self.pose, stamp=self.stamp)


def read_frames(path: Path, layout: ColumnLayout | None = None) -> list[Frame]:
    """Return the frames in time order. Each scan's header or size is checked, not its points."""
    path = path.expanduser()
    if not path.exists():
        raise LidarsegError(f"{path}: no such file or directory")
    if (path / "velodyne").is_dir():
        frames = _read_sequence(path.resolve())
    elif (path / "velodyne_points").is_dir():
        frames = _read_raw_drive(path.resolve())
    else:
        paths = _find_scans(path)
        stamps = parse_name_stamps(paths) or [i * _DEFAULT_PERIOD for i in range(len(paths))]
        frames = [Frame(scan, None, stamp) for scan, stamp in zip(paths, stamps, strict=True)]
    for frame in frames:
        if frame.path.suffix.lower() not in TEXT_SUFFIXES:  # they state no point count
            count_points(frame.path, layout)
    return [frame._replace(layout=layout) for frame in frames]


def _find_scans(path: Path) -> list[Path]:
    if not (paths := list_scan_files(path)):
        raise LidarsegError(
            f"{path}: contains no scans ({', '.join(SCAN_SUFFIXES)}), no .mcap, .db3 or .bag, "
            "and no velodyne or velodyne_points directory"
        )
    if len(suffixes := sorted({scan.suffix.lower() for scan in paths})) > 1:
        raise LidarsegError(
            f"{path}: mixes {' and '.join(suffixes)} scans; use one directory for each format"
        )
    return paths


def _read_sequence(directory: Path) -> list[Frame]:
    paths = _find_scans(directory / "velodyne")
    stamps, numbers = parse_name_stamps(paths), None
    if not stamps and all(p.stem.isdecimal() and int(p.stem) < _MAX_FRAME_NUMBER for p in paths):
        numbers = [int(path.stem) for path in paths]
    if (times_path := directory / "times.txt").exists():
        times = read_stamps(times_path)
        stamps = times[_get_row_indices(times_path, len(times), len(paths), numbers)].tolist()
    poses: Sequence[np.ndarray | None] = [None] * len(paths)
    if pose_path := _find_pose_file(directory):
        trajectory = read_trajectory(pose_path)
        poses = (
            _interpolate_poses(trajectory, stamps) if len(trajectory.poses) != len(paths) else []
        )
        if not any(pose is not None for pose in poses):
            indices = _get_row_indices(pose_path, len(trajectory.poses), len(paths), numbers)
            poses = [validate_pose(trajectory.poses[index], pose_path) for index in indices]
            if not stamps and trajectory.stamps is not None:
                stamps = _select_plausible_stamps(trajectory.stamps[indices])
        poses = _convert_to_lidar_poses(poses, pose_path, directory)
    stamps = stamps or [number * _DEFAULT_PERIOD for number in numbers or range(len(paths))]
    return list(map(Frame, paths, poses, stamps))


def _find_pose_file(directory: Path) -> Path | None:
    candidates = directory / "poses.txt", directory.parent.parent / f"poses/{directory.name}.txt"
    return next(filter(Path.exists, candidates), None)


def _get_row_indices(
    path: Path, row_count: int, scan_count: int, numbers: list[int] | None
) -> list[int]:
    """One row for each scan is matched in order; otherwise rows are indexed by frame number."""
    if row_count == scan_count or (numbers is None and row_count > scan_count):
        return list(range(scan_count))
    if numbers is None or numbers[-1] >= row_count:
        last_frame = numbers[-1] if numbers else scan_count - 1
        raise LidarsegError(
            f"{path}: has {row_count} entries for {scan_count} scans, none for frame {last_frame}"
        )
    return numbers


def _interpolate_poses(
    trajectory: Trajectory, stamps: list[float] | None
) -> list[np.ndarray | None]:
    """Return the pose at each of `stamps`; empty unless both have stamps, on the same clock."""
    if not stamps or trajectory.stamps is None:
        return []
    history = PoseHistory(capacity=None)
    for index in np.argsort(trajectory.stamps):
        history.add_pose(float(trajectory.stamps[index]), trajectory.poses[index])
    poses = [history.get_pose(stamp) for stamp in stamps]
    return poses if 2 * sum(pose is not None for pose in poses) > len(poses) else []


def _select_plausible_stamps(stamps: np.ndarray) -> list[float] | None:
    """Some tools write the frame number in the stamp column."""
    return None if (stamps == stamps.round()).all() else stamps.tolist()


def _convert_to_lidar_poses(
    poses: Sequence[np.ndarray | None], pose_path: Path, directory: Path
) -> Sequence[np.ndarray | None]:
    calibration_path = directory / "calib.txt"
    if pose_path.parent == directory and not calibration_path.exists():
        logger.info("Poses: %s, taken as the LiDAR's because there is no calib.txt", pose_path)
        return poses
    logger.info("Poses: %s, converted to the LiDAR's with Tr in calib.txt", pose_path)
    camera_from_lidar = build_rigid_pose(_read_entry(calibration_path, "Tr", 12), calibration_path)
    lidar_from_camera = np.linalg.inv(camera_from_lidar)
    return [
        None if pose is None else lidar_from_camera @ pose @ camera_from_lidar for pose in poses
    ]


def _read_raw_drive(directory: Path) -> list[Frame]:
    paths = _find_scans(directory / "velodyne_points/data")
    with wrap_errors(directory / "velodyne_points/data"):
        numbers = [int(path.stem) for path in paths]
    times_path = directory / "velodyne_points/timestamps.txt"
    lines = read_lines(times_path)
    rows = select_rows(lines)
    # Here a blank line stands for a lost scan, unless the other lines already cover every frame.
    rows = rows if len(rows) > numbers[-1] or len(rows) == len(paths) else lines
    indices = _get_row_indices(times_path, len(rows), len(paths), numbers)
    with wrap_errors(times_path):
        times = np.array(["T".join(rows[index].split()) for index in indices], "datetime64[ns]")
        if np.isnat(times).any():
            raise ValueError(f"the line of frame {numbers[np.isnat(times).argmax()]} is blank")
    stamps = (times.astype(np.int64) / 1e9).tolist()
    has_oxts = (directory / "oxts").is_dir()
    poses = _read_oxts_poses(directory, paths) if has_oxts else [None] * len(paths)
    return list(map(Frame, paths, poses, stamps))


def _read_oxts_poses(directory: Path, scan_paths: list[Path]) -> Sequence[np.ndarray | None]:
    """East, north and up of the first scan, by a Mercator projection true at its latitude."""
    name = "calib_imu_to_velo.txt"
    path = directory / name if (directory / name).exists() else directory.parent / name
    rotation, translation = _read_entry(path, "R", 9).reshape(3, 3), _read_entry(path, "T", 3)
    imu_from_lidar = np.linalg.inv(build_rigid_pose(np.column_stack([rotation, translation]), path))
    paths = [directory / "oxts/data" / f"{scan.stem}.txt" for scan in scan_paths]
    fixes = np.array([_parse_values(" ".join(select_rows(read_lines(p))), p, 30) for p in paths])
    latitude, longitude = np.radians(fixes[:, :2].T)
    scale = _EARTH_RADIUS * np.cos(latitude[0])
    positions = np.c_[scale * longitude, scale * np.arctanh(np.sin(latitude)), fixes[:, 2]]
    logger.info("Poses: %s", directory / "oxts")
    return [
        build_pose(position - positions[0], Rotation.from_euler("xyz", angles)) @ imu_from_lidar
        for position, angles in zip(positions, fixes[:, 3:6], strict=True)
    ]


def _read_entry(path: Path, key: str, value_count: int) -> np.ndarray:
    """Return the values of the line `key: ...` of a calibration file."""
    for name, _, values in (row.partition(":") for row in select_rows(read_lines(path))):
        if name.strip().lower() == key.lower():
            return _parse_values(values, f"{path}: {key}", value_count)
    raise LidarsegError(f"{path}: has no line '{key}:' with the LiDAR's extrinsics")


def _parse_values(text: str, source: object, value_count: int) -> np.ndarray:
    values = parse_rows(select_rows([text]), source, value_count).ravel()
    if len(values) != value_count or not np.isfinite(values).all():
        raise LidarsegError(f"{source}: expected {value_count} finite numbers, not {text[:60]!r}")
    return values
