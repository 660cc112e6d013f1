"""Writes a recording as a SemanticKITTI sequence, for annotation tools, `train` and `evaluate`."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.io.atomic import commit_output, remove_stale_outputs, stage_output
from lidarseg_ros.io.recordings import Recording
from lidarseg_ros.io.scans import Scan, write_labels
from lidarseg_ros.labeller import Labeller
from lidarseg_ros.runtime.concurrency import prefetch_items

logger = logging.getLogger(__name__)
_PREFETCH_DEPTH = 2  # scans
_IDENTITY = "1 0 0 0 0 1 0 0 0 0 1 0"
_CALIBRATION_KEYS = ("P0", "P1", "P2", "P3", "Tr")
_MAX_UNIT_INTENSITY = 1.5  # some sensors' scale of 0 to 1 overshoots
_MAX_UINT8 = 255


def write_sequence(
    recording: Recording, path: Path, create_labeller: Callable[[], Labeller], with_labels: bool
) -> Iterator[Scan]:
    """Yield each scan once it is written. The directory appears at `path` after the last one.

    `create_labeller` is called only if labels are requested or poses are missing.
    """
    remove_stale_outputs(path)
    _check_is_unused(path)
    get_labeller = cache(create_labeller)
    given_poses: list[np.ndarray | None] = []
    estimated_poses: list[np.ndarray] = []
    offsets, stamps = [], []
    with stage_output(path) as directory:
        for name in ("velodyne", "labels")[: 1 + with_labels]:
            (directory / name).mkdir(parents=True)
        for index, scan in enumerate(prefetch_items(recording, _PREFETCH_DEPTH)):
            is_finite = np.isfinite(scan.points[:, :3]).all(axis=1)
            points, cloud_from_file = _move_to_sensor_frame(scan, scan.points[is_finite])
            (directory / f"velodyne/{index:06}.bin").write_bytes(points.astype("<f4").tobytes())
            given_poses.append(scan.pose)
            offsets.append(cloud_from_file)
            stamps.append(scan.stamp)
            # While no scan has had a pose, the results also supply the estimated poses.
            is_estimating = scan.pose is None and len(estimated_poses) == index
            if with_labels or is_estimating:
                result = get_labeller()(scan)
                if is_estimating:
                    estimated_poses.append(result.pose)
                if with_labels:
                    write_labels(
                        directory / f"labels/{index:06}.label", result.packed_labels[is_finite]
                    )
            yield scan
        _normalise_intensities([*(directory / "velodyne").iterdir()])
        missing_count = sum(pose is None for pose in given_poses)
        if 0 < missing_count < len(given_poses):
            labeller = create_labeller()
            estimated_poses = [labeller(scan._replace(pose=None)).pose for scan in recording]
        if missing_count:
            logger.info("%d of %d poses are estimated from the scans", missing_count, len(stamps))
        poses = np.array(fill_missing_poses(given_poses, estimated_poses)) @ np.array(offsets)
        poses[:, :3, 3] -= poses[0, :3, 3].copy()  # annotation tools compute in float32
        _write_text_files(directory, poses, np.array(stamps))
        _check_is_unused(path, directory.parent)
        commit_output(directory, path)


def fill_missing_poses(
    given: Sequence[np.ndarray | None], estimated: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Continue the `given` poses through their gaps with the motion of the `estimated` ones."""
    anchor = next((index for index, pose in enumerate(given) if pose is not None), None)
    if anchor is None:
        return list(estimated)
    poses = []
    for index, pose in enumerate(given):
        if pose is None:
            pose = given[anchor] @ np.linalg.inv(estimated[anchor]) @ estimated[index]  # type: ignore[operator]
        else:
            anchor = index
        poses.append(pose)
    return poses


def _move_to_sensor_frame(scan: Scan, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `points` around their sensor, and the 4x4 from that frame to the cloud's."""
    cloud_from_file = np.eye(4)
    if scan.viewpoint is not None:
        cloud_from_file = scan.viewpoint
    elif points.dtype == np.float64 and len(points):  # too large for the format's float32
        cloud_from_file[:3, 3] = np.median(points[:, :3], axis=0).round()
    else:
        return points, cloud_from_file
    moved = points.astype(np.float64)
    is_return = moved[:, :3].any(axis=1)  # (0, 0, 0) is a filler in every frame
    moved[is_return, :3] = (moved[is_return, :3] - cloud_from_file[:3, 3]) @ cloud_from_file[:3, :3]
    return moved, cloud_from_file


def _normalise_intensities(paths: Sequence[Path]) -> None:
    """Divide the `.bin` files' intensities by one value: point_labeler clamps them to 0 to 1.

    Raw counts are divided by a percentile, since retroreflectors would leave the rest black.
    """
    percentile = maximum = 0.0
    for path in paths:
        intensities = np.fromfile(path, "<f4")[3::4]
        if len(intensities := intensities[np.isfinite(intensities)]):
            percentile = max(percentile, float(np.percentile(intensities, 99)))
            maximum = max(maximum, float(intensities.max()))
    if percentile <= _MAX_UNIT_INTENSITY:
        return
    divisor = _MAX_UINT8 if maximum <= _MAX_UINT8 else percentile
    logger.info("Intensities are divided by %g", divisor)
    for path in paths:
        values = np.fromfile(path, "<f4")
        values[3::4] /= divisor
        path.write_bytes(values.tobytes())


def _write_text_files(directory: Path, poses: np.ndarray, stamps: np.ndarray) -> None:
    np.savetxt(directory / "poses.txt", poses[:, :3].reshape(-1, 12), "%.9f")
    np.savetxt(directory / "times.txt", stamps - stamps[0], "%.6f")
    calibration = "".join(f"{key}: {_IDENTITY}\n" for key in _CALIBRATION_KEYS)
    (directory / "calib.txt").write_text(calibration, "utf-8")


def _check_is_unused(path: Path, staging_directory: Path | None = None) -> None:
    if path.exists() and (not path.is_dir() or {*path.iterdir()} - {staging_directory}):
        raise LidarsegError(
            f"{path}: exists; a sequence is never replaced, because it may hold corrected labels"
        )
