"""Boxes, velocities and obstacles in rendered images."""

from dataclasses import replace

import numpy as np
import pytest

from lidarseg_ros.model.classes import SEMANTIC_KITTI
from lidarseg_ros.objects.tracked_object import TrackedObject
from lidarseg_ros.visualisation.cameras import CAMERAS
from lidarseg_ros.visualisation.rendering import (
    RANGE_VIEW_HEIGHT,
    SCENE_HEIGHT,
    WIDTH,
    ScanRenderer,
)

CAR_INDEX, TEXT_INDEX = 3, 2  # in the palette
CAR = TrackedObject(
    *(1, 10, 0.9, np.array([10.0, 5, 0]), np.array([4.0, 2, 1.5]), np.pi / 2, np.zeros(3), False),
    orientation=np.array([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]]),
    covariance=np.eye(6),
)


def find_pixels(objects, palette_index, camera="top"):
    """Return the (column, row) of the scene's pixels of one colour, at 16 pixels a metre."""
    renderer = ScanRenderer(SEMANTIC_KITTI, 32, camera)
    image = renderer(np.zeros((0, 4)), np.zeros(0, np.uint32), np.full((64, 512), -1), "", objects)
    return np.argwhere(np.asarray(image)[:SCENE_HEIGHT] == palette_index)[:, ::-1]


def test_box_has_its_position_size_and_yaw():
    pixels = find_pixels([CAR], CAR_INDEX)
    assert np.allclose([pixels.min(axis=0), pixels.max(axis=0)], [[656, 168], [688, 232]], atol=1)
    assert len(find_pixels([CAR], TEXT_INDEX)) == 0


def test_arrow_ends_where_the_object_is_in_one_second():
    pixels = find_pixels([replace(CAR, velocity=np.array([0.0, -8, 0]), moving=True)], TEXT_INDEX)
    assert np.allclose(pixels[pixels[:, 1].argmax()], [672, 328], atol=2)
    assert pixels[:, 1].min() < 168  # the speed, above the box


@pytest.mark.parametrize("camera", CAMERAS)
def test_objects_out_of_view_are_not_drawn(camera):
    behind = replace(CAR, position=np.array([-60.0, 0, 0]), velocity=np.ones(3), moving=True)
    assert len(find_pixels([behind], CAR_INDEX, camera)) == 0


def test_chase_camera_shows_the_left_on_the_left():
    assert 0 < find_pixels([CAR], CAR_INDEX, "chase")[:, 0].max() < WIDTH / 2


@pytest.mark.parametrize("shape", [(64, 512), (64, 2048), (32, 1024)])
def test_range_view_shows_the_given_pixels(shape):
    pixels = np.full(shape, -1)
    pixels[:, : shape[1] // 4] = 0
    image = ScanRenderer(SEMANTIC_KITTI, 32)(np.ones((1, 4)), np.array([10]), pixels, "")
    range_view = np.asarray(image)[SCENE_HEIGHT : SCENE_HEIGHT + RANGE_VIEW_HEIGHT]
    assert (range_view[:, : WIDTH // 4] == CAR_INDEX).all() and not range_view[
        :, WIDTH // 4 :
    ].any()


def test_obstacle_view_shows_the_mask():
    pixels = np.tile(np.repeat([0, 1, -1, 0], 128), (64, 1))
    renderer, obstacle = ScanRenderer(SEMANTIC_KITTI, 32), np.array([True, False])
    image = renderer(np.ones((2, 4)), np.array([40, 10]), pixels, "", obstacle=obstacle)
    row = np.asarray(image)[SCENE_HEIGHT + RANGE_VIEW_HEIGHT + 20]
    assert row.tolist() == np.repeat([TEXT_INDEX, 1, 0, TEXT_INDEX], WIDTH // 4).tolist()
