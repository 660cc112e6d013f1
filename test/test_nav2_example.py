"""The example costmap's values. Nav2 compares each height with z in the global frame."""

import pytest
import yaml

from lidarseg_ros.outputs.topics import SCAN_TOPICS, resolve_topic
from lidarseg_ros.resources import get_resource_path

DOCUMENT = yaml.safe_load(get_resource_path("config/nav2_costmap.yaml").read_text())
LAYER = DOCUMENT["local_costmap"]["local_costmap"]["ros__parameters"]["voxel_layer"]
SOURCES = [LAYER[name] for name in LAYER["observation_sources"].split()]


def test_every_source_is_an_output_and_times_out():
    for source in SOURCES:
        assert source["topic"] in map(resolve_topic, SCAN_TOPICS)
        assert 0.2 < source["expected_update_rate"] <= 1
    assert [source["topic"] for source in SOURCES if source["marking"]] == ["/points_obstacles"]


@pytest.mark.parametrize(
    ("sensor_z", "ground_z"),
    [(0.2, 0), (2.2, 0), (3, 0), (0, -1.73), (-0.7, -2.43), (1.5, -0.23)],
    ids=["low robot", "van", "lorry", "replay", "replay downhill", "replay uphill"],
)
def test_heights_mark_obstacles_and_contain_the_sensor(sensor_z, ground_z):
    grid_top = LAYER["origin_z"] + LAYER["z_voxels"] * LAYER["z_resolution"]
    assert LAYER["z_voxels"] <= 16 and LAYER["origin_z"] <= sensor_z < grid_top
    assert LAYER["max_obstacle_height"] < grid_top
    for limits in (LAYER, *SOURCES):
        assert limits["min_obstacle_height"] < ground_z
        assert limits["max_obstacle_height"] > ground_z + 1.8
