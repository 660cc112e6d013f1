"""Draws tracked objects over a scene view: boxes, and for moving ones an arrow and the speed."""

from collections.abc import Sequence
from itertools import combinations, product

import numpy as np
from PIL import ImageDraw, ImageFont

from lidarseg_ros.objects.tracked_object import TrackedObject
from lidarseg_ros.visualisation.cameras import TopCamera

_CORNERS = np.array(list(product((-0.5, 0.5), repeat=3)))
_EDGES = [(a, b) for a, b in combinations(range(8), 2) if (a ^ b).bit_count() == 1]
_ARROW_SECONDS = 1.0  # an arrow is the distance covered in this time
_ARROW_HEAD = 9 * np.exp([-0.4j, 0.4j])  # pixels, from the base to the tip
_FONT_SIZE = 13


def draw_objects(
    draw: ImageDraw.ImageDraw,
    camera: TopCamera,
    objects: Sequence[TrackedObject],
    colours: Sequence[int],
    text_colours: tuple[int, int],
) -> None:
    """`colours` has each object's palette index; `text_colours` is the fore- and background."""
    foreground, background = text_colours
    captions = []
    for entry, colour in zip(objects, colours, strict=True):
        corners = camera.project_points(_compute_corners(entry))[:, :2]
        is_visible = ((corners >= 0) & (corners < (camera.width, camera.height))).all(axis=1)
        if not (np.isfinite(corners).all() and is_visible.any()):
            continue
        for edge in _EDGES:
            draw.line(corners[list(edge)].ravel().tolist(), colour, 2 if entry.moving else 1)
        if entry.moving:
            ends = np.array([entry.position, entry.position + _ARROW_SECONDS * entry.velocity])
            _draw_arrow(draw, camera.project_points(ends)[:, :2] @ [1, 1j], foreground)
            anchor = corners[:, 0].mean(), corners[:, 1].min() - 5
            captions.append((anchor, f"{np.linalg.norm(entry.velocity):.1f} m/s"))
    font, boxes = ImageFont.load_default(_FONT_SIZE), np.zeros((0, 4))
    for anchor, text in captions:
        box = np.add(draw.textbbox(anchor, text, font, "mb"), (-3, -2, 3, 2))
        if not ((boxes[:, :2] < box[2:]) & (boxes[:, 2:] > box[:2])).all(axis=1).any():
            boxes = np.vstack([boxes, box])
            draw.rectangle(box.tolist(), background)
            draw.text(anchor, text, foreground, font, "mb")


def _compute_corners(entry: TrackedObject) -> np.ndarray:
    cos, sin = np.cos(entry.yaw), np.sin(entry.yaw)
    return (_CORNERS * entry.size) @ [[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]] + entry.position


def _draw_arrow(draw: ImageDraw.ImageDraw, ends: np.ndarray, colour: int) -> None:
    """`ends` are the tail and the tip, as column + 1j * row."""
    tail, tip = ends
    if np.isfinite(ends).all() and tail != tip:
        head = [tip, *(tip - _ARROW_HEAD * (tip - tail) / abs(tip - tail))]
        draw.line([tail.real, tail.imag, tip.real, tip.imag], colour, 2)
        draw.polygon([(corner.real, corner.imag) for corner in head], colour)
