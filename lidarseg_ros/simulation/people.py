"""Articulated people as lists of `Solid`, in metres: on z = 0 at the origin, facing +x."""

import math

import numpy as np

from lidarseg_ros.simulation.raycast import CYLINDER, ELLIPSOID, Solid
from lidarseg_ros.simulation.scene_objects import LABEL_IDS, Random

# Minimum and maximum, in degrees from the vertical, of torso lean, thigh angle and knee flexion.
POSES = {
    "standing": ((-3, -5, 0), (8, 8, 10)),
    "walking": ((0, 8, 0), (12, 30, 35)),
    "bending": ((35, 0, 0), (85, 25, 35)),
    "crouching": ((15, 75, 120), (55, 110, 150)),
    "sitting": ((-20, 85, 0), (25, 125, 75)),
    "lying": ((-5, -5, 0), (15, 40, 60)),
}
_POSE_PROBABILITIES = (0.14, 0.26, 0.08, 0.16, 0.12, 0.24)
_CHILD_PROBABILITY = 0.22


def build_posed_person(random: Random, pose: str | None = None) -> list[Solid]:
    """An adult or a child in one of `POSES`, by default a random one."""
    pose = pose or list(POSES)[random.choice(len(POSES), p=_POSE_PROBABILITIES)]
    is_child = random.random() < _CHILD_PROBABILITY
    scale = (random.uniform(0.9, 1.45) if is_child else random.uniform(1.5, 1.95)) / 1.75
    thickness = scale * random.uniform(0.9, 1.35)  # build and clothing
    segments = _build_skeleton(random, pose)
    ends = scale * np.array([segment[:2] for segment in segments])
    diameters = thickness * np.array([segment[2] for segment in segments])
    if pose == "lying":
        on_side = random.random() < 0.5
        ends = ends[..., [2, 0, 1]] if on_side else ends[..., [2, 1, 0]] * [1, 1, 0.35]
    ends[..., :2] -= ends[..., :2].mean(axis=(0, 1))
    ends[..., 2] -= (ends[..., 2] - 0.4 * diameters[:, None]).min()
    reflectivities = random.uniform(0.02, 0.5, 2).tolist()  # lower and upper body
    return [
        _build_limb(start, end, diameter, segment[3], reflectivities[index >= 4])
        for index, ((start, end), diameter, segment) in enumerate(
            zip(ends.tolist(), diameters.tolist(), segments, strict=True)
        )
    ]


def _build_skeleton(random: Random, pose: str) -> list[tuple]:
    """Start, end, diameter and shape of each segment of a 1.75 m person; the legs come first."""

    def extend(joint: tuple, length: float, angle: float, lateral: float = 0.0) -> tuple:
        x, y, z = joint
        return x + length * math.sin(angle), y + lateral, z - length * math.cos(angle)

    lean, thigh, flexion = np.radians(random.uniform(*POSES[pose])).tolist()
    legs, upper_body, upward = [], [], math.pi - lean
    for side in (-1, 1):
        spread, swing, elbow_flexion, abduction = random.random(4).tolist()
        angle = thigh * (side if pose == "walking" else 1) + 0.15 * (spread - 0.5)
        hip = (0.0, 0.09 * side, 0.0)
        knee = extend(hip, 0.44, angle, 0.05 * side * spread)
        foot = extend(knee, 0.46, angle - flexion, 0.04 * side * spread)
        legs += [(hip, knee, 0.17, CYLINDER), (knee, foot, 0.12, CYLINDER)]
        shoulder = extend(hip, 0.5, upward, 0.11 * side)
        arm_angle = -0.8 * angle if pose == "walking" else 1.2 * swing**3 - 0.1
        elbow = extend(shoulder, 0.3, arm_angle, side * (0.02 + 0.2 * abduction**3))
        hand = extend(elbow, 0.33, arm_angle + 1.7 * elbow_flexion**2)
        upper_body += [
            ((0.0, 0.06 * side, -0.04), extend(hip, 0.52, upward, -0.02 * side), 0.23, CYLINDER),
            (shoulder, elbow, 0.1, CYLINDER),
            (elbow, hand, 0.08, CYLINDER),
        ]
    neck = extend((0.0, 0.0, 0.0), 0.53, upward)
    upper_body.append((neck, extend(neck, 0.29, math.pi - 0.7 * lean), 0.19, ELLIPSOID))
    if random.random() < 0.2 and pose != "lying":  # a backpack
        base = extend((-0.15, 0.0, 0.0), 0.08, upward)
        upper_body.append((base, extend(base, 0.48, upward), 0.28, ELLIPSOID))
    return legs + upper_body


def _build_limb(start: list, end: list, diameter: float, shape: int, reflectivity: float) -> Solid:
    dx, dy, dz = (b - a for a, b in zip(start, end, strict=True))
    return Solid(
        shape, start[0] + dx / 2, start[1] + dy / 2, start[2] + dz / 2,
        diameter, diameter, math.hypot(dx, dy, dz) + 0.02, LABEL_IDS["person"], reflectivity,
        pitch=math.atan2(math.hypot(dx, dy), dz), yaw=math.atan2(dy, dx),
    )  # fmt: skip
