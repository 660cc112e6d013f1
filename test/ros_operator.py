"""The ROS node of the check scripts, which take the arguments CHECK DIRECTORY NODE_PID."""

import sys
import time
from pathlib import Path

import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from rcl_interfaces.srv import SetParameters
from rclpy.parameter import Parameter

from lidarseg_ros.ros.node_runner import BUILD
from lidarseg_ros.simulation.drive import drive
from lidarseg_ros.simulation.sensors import SENSORS

rclpy.init()
node, directory = rclpy.create_node("operator"), Path(sys.argv[2])
POINTS = next(drive(SENSORS["vlp16"], 1, seed=7)).points


def subscribe(message_type, topic, qos=50, **options):
    messages = []
    node.create_subscription(message_type, topic, messages.append, qos, **options)
    return messages


def wait_until(condition, repeat=lambda: None, timeout=120):
    deadline, next_time = time.monotonic() + timeout, 0
    while not condition():
        assert time.monotonic() < deadline, f"timed out; last diagnostics: {reports[-1:]}"
        if time.monotonic() > next_time:
            repeat()
            next_time = time.monotonic() + 0.3
        rclpy.spin_once(node, timeout_sec=0.05)


def call_service(message_type, name, **request):
    client = node.create_client(message_type, f"lidarseg/{name}")
    responses = []

    def send_request():  # the first response can be lost during discovery
        if client.service_is_ready() and (
            not responses or time.monotonic() > responses[-1][1] + 20
        ):
            responses.append((client.call_async(message_type.Request(**request)), time.monotonic()))

    wait_until(lambda: any(response.done() for response, _ in responses), send_request)
    return next(response.result() for response, _ in responses if response.done())


def set_parameter(name, value):
    parameters = [Parameter(name, value=value).to_parameter_msg()]
    return call_service(SetParameters, "set_parameters", parameters=parameters).results[0]


def wait_for_status(text, repeat=lambda: None):
    reports.clear()
    wait_until(lambda: reports and text in reports[-1].status[0].message, repeat)
    status = reports[-1].status[0]
    return status, {entry.key: entry.value for entry in status.values}


def exchange_scan(publisher, *topics):
    """Publish scans until one has a message in each list of `topics`; return those messages."""
    first = int(time.time() * 1e3)
    stamps = iter(range(first, first + 1000))

    def index_new_messages(messages):
        return {m.header.stamp.nanosec: m for m in messages if m.header.stamp.sec == first // 1000}

    def get_common_stamps():
        return set.intersection(*(set(index_new_messages(messages)) for messages in topics))

    for messages in topics:
        messages.clear()
    second = first // 1000 * 10**9
    wait_until(
        get_common_stamps,
        lambda: publisher.publish(BUILD.build_cloud(POINTS, second + next(stamps) % 10**9)),
    )
    return [index_new_messages(messages)[min(get_common_stamps())] for messages in topics]


reports = subscribe(DiagnosticArray, "diagnostics")
