"""LiDARs by name. Beam layouts are nominal, not calibrations."""

from dataclasses import dataclass, replace

import numpy as np

from lidarseg_ros.errors import LidarsegError


@dataclass(frozen=True)
class Sensor:
    """A scan pattern, with its mounting `height` and `max_range` in metres."""

    elevations: np.ndarray  # degrees, top beam first
    columns: int
    height: float = 1.8
    max_range: float = 100.0
    full_intensity: float = 255.0
    scatter: float = 0.0  # maximum random elevation offset of a ray, in degrees
    horizontal_fov: float = 360.0  # degrees, centred on +x; `columns` counts a full revolution
    stacked_offset: float = 0.0  # metres down to a second, inverted unit; 0 for none


SENSORS = {
    "hdl64": Sensor(
        np.r_[np.linspace(2, -8.33, 32), np.linspace(-8.83, -24.33, 32)], 2000, 1.73, 80.0, 1.0
    ),
    "hdl32": Sensor(np.linspace(10.67, -30.67, 32), 2160),
    "vlp32": Sensor(
        np.r_[
            [15, 10.33, 7, 4.67, 3.33, 2.33],
            np.linspace(1.67, -4, 18),
            [-4.67, -5.33, -6.15, -7.25, -8.84, -11.31, -15.64, -25],
        ],
        1800,
    ),
    "vlp16": Sensor(np.linspace(15, -15, 16), 1800, height=1.2),
    "os1-64": Sensor(np.linspace(21.2, -21.2, 64), 1024, full_intensity=4000.0),
    "os1-128": Sensor(np.linspace(21.2, -21.2, 128), 2048, full_intensity=4000.0),
    "ringless": Sensor(np.linspace(14, -14, 80), 1024, height=0.9, scatter=1.0),
}
TRAINING_SENSORS = SENSORS | {
    "stacked-vlp32": replace(SENSORS["vlp32"], stacked_offset=0.15),
    "os0-32": Sensor(np.linspace(45, -45, 32), 1024),
    "upward-ringless": Sensor(np.linspace(52, -7, 48), 512, scatter=0.6),
    "forward-ringless": Sensor(np.linspace(11, -13, 128), 1024, scatter=0.2, horizontal_fov=90.0),
}


def get_sensor(name: str) -> Sensor:
    if name not in SENSORS:
        raise LidarsegError(f"no sensor {name!r}; there are: {', '.join(SENSORS)}")
    return SENSORS[name]
