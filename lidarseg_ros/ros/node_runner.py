"""Shared by both nodes: message classes, timers, logging, start-up and shutdown."""

import logging
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any, TypeVar

import rclpy
from rclpy.clock import Clock, ClockType
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.signals import SignalHandlerOptions
from rclpy.timer import Timer

from lidarseg_ros.errors import LidarsegError, wrap_errors
from lidarseg_ros.io.messages import MessageBuilder

AnyNode = TypeVar("AnyNode", bound=Node)
LATCHED_QOS = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)


def import_message_class(type_name: str) -> Any:
    package, _, name = type_name.split("/")
    return getattr(import_module(f"{package}.msg"), name)


BUILD = MessageBuilder(import_message_class, lambda data: data)


def create_steady_timer(node: Node, period: float, callback: Callable[[], None]) -> Timer:
    """Create a timer on the steady clock, since simulated time may be paused."""
    return node.create_timer(period, callback, clock=Clock(clock_type=ClockType.STEADY_TIME))


class RosLogHandler(logging.Handler):
    """Forwards the records of Python's `logging` to the logger of `node`."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        self._logger = node.get_logger()

    def emit(self, record: logging.LogRecord) -> None:
        # Two calls, since rclpy allows one severity for each call site.
        if record.levelno >= logging.WARNING:
            self._logger.warning(record.getMessage())
        else:
            self._logger.info(record.getMessage())


def forward_logs(node: Node) -> None:
    logger = logging.getLogger("lidarseg_ros")
    logger.setLevel(logging.INFO)
    logger.addHandler(RosLogHandler(node))


def run_node(create_node: Callable[[], AnyNode], spin_node: Callable[[AnyNode], None]) -> None:
    def raise_interrupt(*_: object) -> None:
        # Once only: a terminal and `ros2 launch` both send SIGINT, and the second would
        # interrupt the clean-up.
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, raise_interrupt)
    try:
        with suppress(KeyboardInterrupt):
            with wrap_errors("ROS arguments", RuntimeError):
                rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
            node = create_node()
            try:
                spin_node(node)
            finally:
                node.destroy_node()
    except LidarsegError as error:
        sys.exit(f"error: {error}")
    finally:
        rclpy.try_shutdown()
