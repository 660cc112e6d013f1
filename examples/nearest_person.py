"""Prints the nearest person's distance and speed:  python3 examples/nearest_person.py

It reads `object_markers`, which has the velocities that vision_msgs' detections lack.
"""

import math

import rclpy
from visualization_msgs.msg import Marker, MarkerArray


def get_distance(box: Marker) -> float:
    return math.hypot(box.pose.position.x, box.pose.position.y)


def get_speed(arrow: Marker) -> float:
    start, end = arrow.points  # one second apart
    return math.hypot(end.x - start.x, end.y - start.y)


def on_markers(message: MarkerArray) -> None:
    markers = [marker for marker in message.markers if marker.action == Marker.ADD]
    people = [marker for marker in markers if marker.ns.endswith("/person")]
    speeds = {marker.id: get_speed(marker) for marker in markers if marker.type == Marker.ARROW}
    if people:
        nearest = min(people, key=get_distance)
        speed = speeds.get(nearest.id, 0.0)  # a stationary object has no arrow
        print(f"Nearest person: {get_distance(nearest):.1f} m, {speed:.1f} m/s", flush=True)


rclpy.init()
node = rclpy.create_node("nearest_person")
node.create_subscription(MarkerArray, "object_markers", on_markers, 1)
rclpy.spin(node)
