"""The publisher of `/diagnostics`."""

import socket
from collections.abc import Callable

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.node import Node

from lidarseg_ros.ros.node_runner import create_steady_timer

StatusReport = tuple[str, list[str], dict[str, str]]  # the state, warnings, values


class Diagnostics:
    """Publishes the result of `get_report` once a second, and logs each new warning."""

    def __init__(self, node: Node, get_report: Callable[[], StatusReport]) -> None:
        self._node, self._get_report = node, get_report
        self._publisher = node.create_publisher(DiagnosticArray, "/diagnostics", 10)
        self._logged: list[str] = []
        create_steady_timer(node, 1.0, self.publish)

    def publish(self) -> None:
        state, warnings, values = self._get_report()
        for warning in warnings:
            if warning not in self._logged:
                self._node.get_logger().warning(warning)
        self._logged = warnings
        status = DiagnosticStatus(
            level=DiagnosticStatus.WARN if warnings else DiagnosticStatus.OK,
            name=self._node.get_fully_qualified_name().lstrip("/"),
            message=". ".join(warnings) or state,
            hardware_id=socket.gethostname(),
            values=[KeyValue(key=key, value=value) for key, value in values.items()],
        )
        message = DiagnosticArray(status=[status])
        message.header.stamp = self._node.get_clock().now().to_msg()
        self._publisher.publish(message)
