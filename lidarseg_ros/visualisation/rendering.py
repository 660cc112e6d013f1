"""Renders a labelled scan as a scene view with its objects, range images and a legend."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.io.atomic import write_atomically
from lidarseg_ros.model.classes import SemanticClass, get_class_indices
from lidarseg_ros.objects.tracked_object import TrackedObject
from lidarseg_ros.visualisation.cameras import CAMERAS
from lidarseg_ros.visualisation.overlay import draw_objects
from lidarseg_ros.visualisation.range_image import render_range_image

WIDTH, SCENE_HEIGHT, RANGE_VIEW_HEIGHT = 1024, 560, 128
# `io.overwrite` recognises rendered images by these three colours.
_BACKGROUND, _NO_CLASS, _TEXT = "#101218", "#404040", "#e8e8e8"
_LEGEND_COLUMNS, _LINE_HEIGHT = 7, 22
_GAP_HEIGHT = 6  # rows above each range image
_OBSTACLE_VIEW_HEIGHT = 96


class ScanRenderer:
    """Renders points (N, 4), in metres in the cloud's frame, coloured by their label ids (N,).

    `camera` is a key of `CAMERAS`, and `max_distance` its extent in metres. Images use a palette,
    so that a GIF keeps the legend's exact colours.
    """

    def __init__(
        self,
        classes: Sequence[SemanticClass],
        max_distance: float,
        camera: str = "top",
    ) -> None:
        self._classes = classes[:250]
        self._camera = CAMERAS[camera](WIDTH, SCENE_HEIGHT, max_distance)
        colours = [_BACKGROUND, _NO_CLASS, _TEXT, *(entry.colour for entry in self._classes)]
        self._palette = bytes.fromhex("".join(colour[1:] for colour in colours))
        self._palette_table = (get_class_indices(np.arange(1 << 16), self._classes) + 3).astype(
            np.uint8
        )
        self._palette_table[self._palette_table == 2] = 1

    def __call__(
        self,
        points: np.ndarray,
        labels: np.ndarray,
        pixels: np.ndarray,
        caption: str,
        objects: Sequence[TrackedObject] = (),
        obstacle: np.ndarray | None = None,
    ) -> Image.Image:
        """`pixels` is `Result.pixels`. The mask `obstacle` (N,) adds a second range image."""
        palette_indices = self._palette_table[labels.astype(np.uint16)]
        legend = np.zeros(
            (-(-len(self._classes) // _LEGEND_COLUMNS) * _LINE_HEIGHT + 16, WIDTH), np.uint8
        )
        parts = [
            self._render_scene(points, palette_indices, objects),
            _render_range_view(pixels, palette_indices, RANGE_VIEW_HEIGHT),
        ]
        captions = {8: caption}  # by row
        if obstacle is not None:
            captions[SCENE_HEIGHT + RANGE_VIEW_HEIGHT + _OBSTACLE_VIEW_HEIGHT - 16] = "obstacles"
            view = _render_range_view(pixels, obstacle + np.uint8(1), _OBSTACLE_VIEW_HEIGHT)
            parts.append(np.pad(view, [(_GAP_HEIGHT, 0), (0, 0)]))
        image = Image.fromarray(np.vstack([*parts, legend]))
        image.putpalette(self._palette)
        draw, font = ImageDraw.Draw(image), ImageFont.load_default(15)
        for y, text in captions.items():
            draw.rectangle(draw.textbbox((10, y), text, font), fill=0)
            draw.text((10, y), text, fill=2, font=font)
        for index, entry in enumerate(self._classes):
            row, column = divmod(index, _LEGEND_COLUMNS)
            x, y = (
                12 + column * (WIDTH // _LEGEND_COLUMNS),
                image.height - len(legend) + 10 + row * _LINE_HEIGHT,
            )
            draw.rectangle((x, y + 2, x + 14, y + 16), fill=index + 3)
            draw.text((x + 21, y), entry.name, fill=2, font=font)
        return image

    def _render_scene(
        self, points: np.ndarray, palette_indices: np.ndarray, objects: Sequence[TrackedObject]
    ) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            x, y, depth = self._camera.project_points(points[:, :3]).T
        visible = np.flatnonzero((x >= 0) & (x < WIDTH - 1) & (y >= 0) & (y < SCENE_HEIGHT - 1))
        visible = visible[np.argsort(-depth[visible])]  # nearer points cover farther ones
        canvas = np.zeros((SCENE_HEIGHT, WIDTH), np.uint8)
        for row_offset, column_offset in ((1, 1), (1, 0), (0, 1), (0, 0)):
            canvas[y[visible].astype(int) + row_offset, x[visible].astype(int) + column_offset] = (
                palette_indices[visible]
            )
        image = Image.fromarray(canvas).convert("P")
        colours = [int(self._palette_table[entry.label]) for entry in objects]
        draw_objects(ImageDraw.Draw(image), self._camera, objects, colours, (2, 0))
        return np.pad(np.asarray(image)[:-_GAP_HEIGHT], [(0, _GAP_HEIGHT), (0, 0)])


def _render_range_view(pixels: np.ndarray, palette_indices: np.ndarray, height: int) -> np.ndarray:
    image = Image.fromarray(render_range_image(pixels, palette_indices))
    return np.asarray(image.resize((WIDTH, height), Image.Resampling.NEAREST))


def concatenate_images(left: Image.Image, right: Image.Image) -> Image.Image:
    combined = left.crop((0, 0, left.width + right.width, left.height))
    combined.paste(right, (left.width, 0))
    return combined


def check_image_path(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".gif"):
        raise LidarsegError(f"{path}: an image file's name ends in .png or .gif")


def save_images(images: Iterable[Image.Image], path: Path) -> None:
    """Save all `images` as a 10 Hz GIF, or the last as a PNG."""
    *earlier, last = images
    with write_atomically(path) as temporary_path:
        if path.suffix.lower() == ".gif":
            first, *later = *earlier, last
            first.save(temporary_path, save_all=True, append_images=later, duration=100, loop=0)
        else:
            last.save(temporary_path, optimize=True)
