"""Rerun recordings of a drive: its scans, objects, trajectory and map."""

import os
import subprocess
import sys
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import rerun as rr

from lidarseg_ros.errors import LidarsegError, wrap_errors
from lidarseg_ros.io.overwrite import SIGNATURE
from lidarseg_ros.mapping.drive import LabelledDrive
from lidarseg_ros.mapping.hindsight import HindsightMap
from lidarseg_ros.mapping.parts import PosedScan
from lidarseg_ros.objects.tracked_object import TrackedObject

_SCAN_RADIUS, _MAP_RADIUS = -1.5, -0.6  # negative radii are in screen points
_TRAJECTORY_COLOUR = 0xFFFFFFFF


def check_display() -> None:
    if sys.platform == "linux" and not (os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY")):
        raise LidarsegError("there is no display for the viewer; save a file with -o drive.rrd")


def open_viewer(path: Path) -> None:
    """Show the recording `path` until the window is closed."""
    command = [sys.executable, "-m", "rerun", "--bind", "127.0.0.1", "--port", "auto", str(path)]
    if status := subprocess.run(command, check=False).returncode:
        raise LidarsegError(
            f"the viewer exited with status {status}; save a file with -o drive.rrd"
        )


def save_recording(
    path: Path,
    drive: LabelledDrive,
    maps: Iterable[HindsightMap],
    objects: Mapping[int, Sequence[TrackedObject]],
) -> None:
    """Write the `maps` of the parts of `drive`, and their scans with `objects`, by scan number.

    Rerun's coordinates are float32, so a part's origin is the ray frame of its first scan.
    """
    stream = rr.RecordingStream("lidarseg", recording_id=f"{SIGNATURE}-{uuid.uuid4()}")
    classes = [(c.id, c.name, tuple(bytes.fromhex(c.colour[1:]))) for c in drive.classes]
    names = {entry.id: entry.name for entry in drive.classes}
    with wrap_errors(path.name, RuntimeError), stream:
        stream.save(path)
        stream.log("/", rr.ViewCoordinates.RIGHT_HAND_Z_UP, static=True)
        stream.log("/", rr.AnnotationContext(classes), static=True)
        for part in maps:
            view_from_world = np.linalg.inv(part.scans[0].world_from_rays)
            for placed in part.scans:
                number = placed.record.number
                stream.set_time("scan", sequence=number)
                stream.set_time("stamp", duration=placed.record.stamp)
                if placed is part.scans[0]:
                    _log_map(stream, part, view_from_world)
                _log_scan(stream, drive, placed, view_from_world)
                _log_objects(stream, objects[number], placed.record.rays_from_cloud, names)


def _log_map(stream: rr.RecordingStream, part: HindsightMap, view_from_world: np.ndarray) -> None:
    points, label, _ = part.get_map()
    positions = np.array([placed.world_from_rays[:3, 3] for placed in part.scans])
    points, positions = (_transform_vectors(xyz, view_from_world) for xyz in (points, positions))
    stream.log("map", rr.Points3D(points, class_ids=label, radii=_MAP_RADIUS, show_labels=False))
    stream.log("trajectory", rr.LineStrips3D([positions], colors=_TRAJECTORY_COLOUR))


def _log_scan(
    stream: rr.RecordingStream,
    drive: LabelledDrive,
    placed: PosedScan,
    view_from_world: np.ndarray,
) -> None:
    pose = view_from_world @ placed.world_from_rays
    stream.log("sensor", rr.Transform3D(translation=pose[:3, 3], mat3x3=pose[:3, :3]))
    scan = drive.spool.read_scan(placed.record.number)
    xyz, label = scan.xyz[scan.label > 0], scan.label[scan.label > 0]
    points = rr.Points3D(xyz, class_ids=label, radii=_SCAN_RADIUS, show_labels=False)
    stream.log("sensor/scan", points)


def _log_objects(
    stream: rr.RecordingStream,
    objects: Sequence[TrackedObject],
    rays_from_cloud: np.ndarray,
    names: Mapping[int, str],
) -> None:
    """Boxes are upright in the ray frame. An arrow is the distance covered in one second."""
    centres, sizes, headings, velocities = (
        np.reshape(values, (-1, 3))
        for values in (
            [entry.position for entry in objects],
            [entry.size for entry in objects],
            [(np.cos(entry.yaw), np.sin(entry.yaw), 0) for entry in objects],
            [entry.velocity for entry in objects],
        )
    )
    centres, rotation = _transform_vectors(centres, rays_from_cloud), rays_from_cloud[:3, :3]
    headings, velocities = headings @ rotation.T, velocities @ rotation.T
    half_yaws = np.arctan2(headings[:, 1], headings[:, 0]) / 2
    class_ids = np.array([entry.label for entry in objects], np.uint16)
    moving = np.array([entry.moving for entry in objects], bool)
    boxes = rr.Boxes3D(
        centers=centres,
        sizes=sizes,
        quaternions=np.c_[np.zeros((len(objects), 2)), np.sin(half_yaws), np.cos(half_yaws)],
        class_ids=class_ids,
        labels=[f"{names.get(entry.label, entry.label)} {entry.id}" for entry in objects],
        show_labels=False,
    )
    arrows = rr.Arrows3D(
        origins=centres[moving],
        vectors=velocities[moving],
        class_ids=class_ids[moving],
        labels=[f"{speed:.1f} m/s" for speed in np.linalg.norm(velocities[moving], axis=1)],
        show_labels=True,
    )
    stream.log("sensor/objects", boxes)
    stream.log("sensor/velocities", arrows)


def _transform_vectors(xyz: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return xyz @ matrix[:3, :3].T + matrix[:3, 3]
