"""The values of the Nav2 example, and the topics of the RViz file."""

import yaml

from lidarseg_ros.outputs.obstacle_scan import MAX_RANGE
from lidarseg_ros.outputs.topics import SCAN_TOPICS, resolve_topic
from lidarseg_ros.resources import get_resource_path

DOCUMENT = yaml.safe_load(get_resource_path("config/nav2_costmap.yaml").read_text())
LAYER = DOCUMENT["local_costmap"]["local_costmap"]["ros__parameters"]["obstacle_layer"]
SOURCE = LAYER[LAYER["observation_sources"]]
MONITOR = DOCUMENT["collision_monitor"]["ros__parameters"]


def test_costmap_and_collision_monitor_read_the_obstacle_scan_with_a_timeout():
    (name,) = MONITOR["observation_sources"]
    assert SOURCE["topic"] == MONITOR[name]["topic"] == resolve_topic("obstacle_scan")
    assert SCAN_TOPICS["obstacle_scan"].endswith(SOURCE["data_type"])
    assert 0.2 < SOURCE["expected_update_rate"] <= 1 and 0.2 < MONITOR["source_timeout"] <= 1
    assert [MONITOR[polygon]["min_points"] for polygon in MONITOR["polygons"]] == [1]


def test_infinite_ranges_clear_every_mark_at_any_altitude():
    assert SOURCE["marking"] and SOURCE["clearing"] and SOURCE["inf_is_valid"]
    # Nav2 replaces infinity by a point at the scan's maximum range, which must not mark.
    assert SOURCE["obstacle_max_range"] < SOURCE["raytrace_max_range"] < MAX_RANGE
    for limits in (LAYER, SOURCE):
        assert limits["min_obstacle_height"] < -5000 and limits["max_obstacle_height"] > 5000


def test_rviz_displays_have_the_types_of_their_topics():
    document = yaml.safe_load(get_resource_path("config/lidarseg.rviz").read_text())
    displays = document["Visualization Manager"]["Displays"]
    shown = {(f"/{d['Topic']['Value']}", d["Class"].rpartition("/")[2]) for d in displays}
    outputs = {(resolve_topic(t), name.rpartition("/")[2]) for t, name in SCAN_TOPICS.items()}
    assert ("/obstacle_scan", "LaserScan") in shown and shown <= outputs
