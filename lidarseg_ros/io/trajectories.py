"""Pose files: KITTI's rows of 3x4 matrices, 4x4 matrices, and TUM's stamped quaternions."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.inputs import validate_pose
from lidarseg_ros.io.paths import get_units_per_second
from lidarseg_ros.io.text import read_number_table

_BOTTOM_ROW = np.array([0.0, 0.0, 0.0, 1.0])
_TUM_COLUMNS = ("x", "y", "z", "qx", "qy", "qz", "qw")  # after the stamp
_MAX_QUATERNION_NORM_ERROR = 0.01


class Trajectory(NamedTuple):
    """The poses of a file, in its order."""

    poses: np.ndarray  # (N, 4, 4) float64, to the world; checked by `validate_pose` when used
    stamps: np.ndarray | None  # (N,) seconds, if the format has them


def read_trajectory(path: Path) -> Trajectory:
    values, names = read_number_table(path)
    if values.shape[1] == 4:  # one matrix row on each line
        row_count = 4 if len(values) > 3 and np.allclose(values[3], _BOTTOM_ROW) else 3
        if len(values) % row_count == 0:
            values = values.reshape(-1, 4 * row_count)
    if values.shape[1] == 8:
        return _convert_tum_rows(path, values, names)
    if values.shape[1] == 12:
        values = np.column_stack([values, np.broadcast_to(_BOTTOM_ROW, (len(values), 4))])
    if values.shape[1] != 16:
        raise LidarsegError(
            f"{path}: has {len(values)} rows of {values.shape[1]} numbers; a pose is 12 (KITTI), "
            "16 or 4 rows of 4 (a 4x4 matrix), or 8 (TUM: stamp x y z qx qy qz qw)"
        )
    return Trajectory(values.reshape(-1, 4, 4), None)


def read_stamps(path: Path) -> np.ndarray:
    """Return the (N,) seconds of a `times.txt`."""
    values = read_number_table(path).values
    if values.shape[1] != 1 or not np.isfinite(values).all():
        raise LidarsegError(
            f"{path}: expected one finite number on each line, with a decimal point; "
            f"the first row is {values[:1].ravel()[:8].tolist()}"
        )
    return values[:, 0] / get_units_per_second(values[:, 0])


def build_rigid_pose(values: np.ndarray, source: object) -> np.ndarray:
    """Return the validated 4x4 pose of the 12 `values` of its upper rows."""
    return validate_pose(np.vstack([values.reshape(3, 4), _BOTTOM_ROW]), source)


def _convert_tum_rows(path: Path, values: np.ndarray, names: tuple[str, ...]) -> Trajectory:
    """A header line may give another column order, such as EuRoC's with qw first."""
    keys = [re.sub(r"^(q|orientation|rot).*([xyzw])$|^.*([xyz])$", _shorten_name, n) for n in names]
    if {*_TUM_COLUMNS} <= {*keys}:
        order = [keys.index(key) for key in _TUM_COLUMNS]
        values = values[:, [*({*range(8)} - {*order}), *order]]
    norm_errors = np.abs(np.linalg.norm(values[:, 4:], axis=1) - 1)
    is_valid = np.isfinite(values).all(axis=1) & (norm_errors < _MAX_QUATERNION_NORM_ERROR)
    if not is_valid.all():
        raise LidarsegError(
            f"{path}: data row {is_valid.argmin() + 1} is not stamp x y z and a unit quaternion"
        )
    poses = np.tile(np.eye(4), (len(values), 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = (
        Rotation.from_quat(values[:, 4:]).as_matrix(),
        values[:, 1:4],
    )
    return Trajectory(poses, values[:, 0] / get_units_per_second(values[:, 0]))


def _shorten_name(match: re.Match[str]) -> str:
    return match[3] or f"q{match[2]}"
