"""The ROS 2 nodes and their launch logic. No other package imports rclpy."""

READY_LOG_PREFIX = "Ready"  # segment.launch.py starts its bag player after this log line
