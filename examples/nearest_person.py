"""Prints the nearest person's distance and speed:  python3 examples/nearest_person.py

It needs the ROS package autoware_perception_msgs, as does the topic `tracked_objects`.
"""

import math

import rclpy
from autoware_perception_msgs.msg import ObjectClassification, TrackedObject, TrackedObjects
from geometry_msgs.msg import Point
from nav_msgs.msg import Odometry
from rclpy.node import Node


class NearestPerson(Node):
    """The objects and the sensor's odometry are in the same world frame."""

    def __init__(self) -> None:
        super().__init__("nearest_person")
        self._sensor_position: Point | None = None
        self.create_subscription(Odometry, "lidarseg/odometry", self._on_odometry, 1)
        self.create_subscription(TrackedObjects, "tracked_objects", self._on_objects, 1)

    def _on_odometry(self, message: Odometry) -> None:
        self._sensor_position = message.pose.pose.position

    def _on_objects(self, message: TrackedObjects) -> None:
        people = [
            tracked
            for tracked in message.objects
            if tracked.classification[0].label == ObjectClassification.PEDESTRIAN
        ]
        if people and self._sensor_position is not None:
            nearest = min(people, key=self._compute_distance)
            velocity = nearest.kinematics.twist_with_covariance.twist.linear
            distance, speed = self._compute_distance(nearest), math.hypot(velocity.x, velocity.y)
            print(f"Nearest person: {distance:.1f} m, {speed:.1f} m/s", flush=True)

    def _compute_distance(self, tracked: TrackedObject) -> float:
        position = tracked.kinematics.pose_with_covariance.pose.position
        sensor = self._sensor_position
        return math.hypot(position.x - sensor.x, position.y - sensor.y)


rclpy.init()
rclpy.spin(NearestPerson())
