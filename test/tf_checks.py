"""Run in a separate process: checks that need the real tf2. The usage is that of ros_checks.py."""

import sys

import numpy as np
from ros_operator import POINTS, exchange_scan, node, subscribe, wait_for_status, wait_until
from sensor_msgs.msg import LaserScan, PointCloud2

from lidarseg_ros.ros.node_runner import BUILD, LATCHED_QOS


def publish_mounting(mounting):
    from tf2_msgs.msg import TFMessage

    publisher = node.create_publisher(TFMessage, "/tf_static", LATCHED_QOS)
    publisher.publish(BUILD.build_tf(mounting, 0, ("base_link", "velodyne")))


def check_static_tf():
    """`/tf_static` alone gives the up direction and the viewpoint. Needs no `segment_node`."""
    from lidarseg_ros.ros.pose_sources import PoseSources
    from lidarseg_ros.settings import NodeSettings

    mounting = np.diag([1.0, -1, -1, 1])
    mounting[:3, 3] = 1.2, 0, 1.8
    publish_mounting(mounting)
    sources, cloud = PoseSources(node, NodeSettings()), BUILD.build_cloud(POINTS, 9 * 10**9)
    wait_until(lambda: sources.locate_sensor(cloud, 0).up is not None)
    cloud.header.stamp.sec = 2  # clears the TF buffer, which must keep the static transforms
    location = sources.locate_sensor(cloud, 0)
    assert location.pose is None and location.viewpoint is None
    np.testing.assert_allclose(location.up, [0, 0, -1], atol=1e-9)
    cloud.header.frame_id = "base_link"
    location = sources.locate_sensor(cloud, 0)
    np.testing.assert_allclose(location.viewpoint, mounting, atol=1e-9)
    np.testing.assert_allclose(location.up, [0, 0, 1], atol=1e-9)
    sources.settings = NodeSettings(mounting=(0, 0, 1, np.pi / 2, 0, 0))
    np.testing.assert_allclose(sources.locate_sensor(cloud, 0).up, [0, 1, 0], atol=1e-9)


def check_published_tf():
    """With `publish_tf`, tf2 connects every output's frame, and the node ignores its own poses."""
    from lidarseg_ros.ros.tf import Transforms

    mounting = np.eye(4)
    mounting[:3, 3] = 1.2, 0, 1.8
    publish_mounting(mounting)
    transforms, publisher = Transforms(node), node.create_publisher(PointCloud2, "points", 10)
    laser_scans = subscribe(LaserScan, "obstacle_scan")
    wait_until(
        lambda: transforms.get_transform("velodyne_odom", "velodyne", None) is not None,
        lambda: exchange_scan(publisher, laser_scans),
    )
    (laser_scan,) = exchange_scan(publisher, laser_scans)
    assert laser_scan.header.frame_id == "base_link"
    stamp = laser_scan.header.stamp
    wait_until(lambda: transforms.get_transform("odom", "base_link", stamp) is not None)
    for frames in (("odom", "base_link"), ("velodyne_odom", "velodyne")):
        np.testing.assert_allclose(transforms.get_transform(*frames, stamp), np.eye(4), atol=0.05)
    cloud = BUILD.build_cloud(POINTS, stamp.sec * 10**9 + stamp.nanosec)
    assert wait_for_status("", lambda: publisher.publish(cloud))[1]["pose source"] == "the scans"


def check_namespaced_tf():
    """The replay and the node of the namespace `robot1` use its TF topics, and not the global."""
    for topic in ("/robot1/tf", "/robot1/tf_static"):
        wait_until(lambda t=topic: node.count_publishers(t) == node.count_subscribers(t) == 1)
    for topic in ("/tf", "/tf_static"):
        assert node.count_publishers(topic) == node.count_subscribers(topic) == 0


globals()[sys.argv[1]]()
