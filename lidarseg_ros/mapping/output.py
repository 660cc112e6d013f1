"""The files of a map: for each part, a point cloud and its trajectory in TUM format."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from lidarseg_ros.fusion.bayes_filter import SemanticMap
from lidarseg_ros.io.atomic import commit_output, stage_output
from lidarseg_ros.io.cloud_writer import check_cloud_output, write_staged_cloud
from lidarseg_ros.io.overwrite import SIGNATURE, check_output
from lidarseg_ros.mapping.hindsight import HindsightMap
from lidarseg_ros.mapping.parts import PosedScan
from lidarseg_ros.model.classes import SemanticClass, build_colour_table

TRAJECTORY_SUFFIX = ".tum"  # appended, so that maps that differ in format do not share a file
_MAX_FLOAT32_COORDINATE = 16384.0  # metres; float32, which PCL expects, resolves 1 mm below it


def check_map_output(path: Path, overwrite: bool, inputs: Sequence[Path]) -> list[Path]:
    """Raise unless the output policy allows all files of the map `path`; return the existing."""
    check_cloud_output(path, overwrite, inputs)
    stem, suffix, trajectory = map(re.escape, (path.stem, path.suffix, TRAJECTORY_SUFFIX))
    pattern = re.compile(rf"{stem}(\.part[0-9]+)?{suffix}({trajectory})?")
    existing = sorted(file for file in path.parent.glob("*") if pattern.fullmatch(file.name))
    for file in existing:
        check_output(file, overwrite, inputs)
    return existing


def write_maps(
    path: Path,
    maps: Iterable[HindsightMap],
    classes: Sequence[SemanticClass],
    overwrite: bool,
    inputs: Sequence[Path],
) -> list[str]:
    """Write the first of `maps` to `path`, and the others beside it. Return a line about each.

    No file is replaced before all are complete. Parts of an older map are then removed.
    """
    lines, names = [], []
    with stage_output(path) as staged_path:
        for number, part in enumerate(maps, 1):
            name = path.name if number == 1 else f"{path.stem}.part{number}{path.suffix}"
            semantic_map, first = part.get_map(), part.scans[0].record
            # Without poses the map is in the clouds' frame, so their georeference holds.
            source = None if any(scan.record.is_posed for scan in part.scans) else inputs[0]
            fields = _build_fields(semantic_map, classes)
            write_staged_cloud(staged_path.with_name(name), fields, source=source)
            _write_trajectory(staged_path.with_name(name + TRAJECTORY_SUFFIX), part.scans)
            names += [name + TRAJECTORY_SUFFIX, name]
            lines.append(
                f"Mapped {len(part.scans)} scan{'s' * (len(part.scans) != 1)}, from scan "
                f"{first.number}, to {len(semantic_map.label):,} points: {path.with_name(name)}"
            )
        existing = check_map_output(path, overwrite, inputs)  # files may have appeared since
        for name in names:
            commit_output(staged_path.with_name(name), path.with_name(name))
    for file in existing:
        if file.name not in names:
            file.unlink()
    return lines


def _build_fields(
    semantic_map: SemanticMap, classes: Sequence[SemanticClass]
) -> dict[str, np.ndarray]:
    points, label, probability = semantic_map
    if np.abs(points).max(initial=0) < _MAX_FLOAT32_COORDINATE:
        points = points.astype(np.float32)
    values = {"rgb": build_colour_table(classes)[label], "label": label, "probability": probability}
    return dict(zip("xyz", points.T, strict=True)) | values


def _write_trajectory(path: Path, scans: Sequence[PosedScan]) -> None:
    """A file describes one frame id: that of the first scan."""
    scans = [scan for scan in scans if scan.record.frame == scans[0].record.frame]
    poses, stamps = np.array([scan.pose for scan in scans]), [scan.record.stamp for scan in scans]
    rows = np.c_[stamps, poses[:, :3, 3], Rotation.from_matrix(poses[:, :3, :3]).as_quat()]
    header = f"{SIGNATURE}\ntimestamp tx ty tz qx qy qz qw"
    np.savetxt(path, rows, ["%.6f"] * 4 + ["%.9f"] * 4, header=header)
