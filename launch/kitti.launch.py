"""A KITTI directory replayed with its poses and clock, the node, and RViz."""

from pathlib import Path

from launch import LaunchContext, LaunchDescription, LaunchDescriptionEntity
from launch.actions import (
    DeclareLaunchArgument,
    IncludeLaunchDescription,
    OpaqueFunction,
    RegisterEventHandler,
    Shutdown,
)
from launch.event_handlers import OnProcessExit
from launch.launch_description_sources import PythonLaunchDescriptionSource
from launch_ros.actions import Node

from lidarseg_ros.resources import get_resource_path
from lidarseg_ros.ros.launch_settings import (
    describe_arguments,
    is_package_installed,
    parse_arguments,
    resolve_cloud_source,
)
from lidarseg_ros.settings import NodeSettings, ReplaySettings, SegmentLaunchSettings


def create_actions(context: LaunchContext) -> list[LaunchDescriptionEntity]:
    """Checks the arguments before the segment node starts, so that an error leaves no orphan."""
    overrides = context.launch_configurations
    options = SegmentLaunchSettings(**parse_arguments(SegmentLaunchSettings, overrides))
    settings = parse_arguments(ReplaySettings, overrides)
    # Absolute, or a directory named 08 would reach the node as a number.
    settings["sequence"] = str(Path(settings["sequence"]).expanduser().absolute())
    use_rviz = options.rviz and is_package_installed("rviz2")
    topic, _, tf_remappings = resolve_cloud_source(options)
    node = Node(
        package="lidarseg_ros",
        executable="replay_node",
        namespace=options.namespace,
        parameters=[settings],
        remappings=[("points", topic), ("odom", options.odom_topic), *tf_remappings],
        output="screen",
        # RViz keeps showing the last scan, unless the replay failed.
        on_exit=lambda end, context: (
            None if context.is_shutdown or (use_rviz and end.returncode == 0) else Shutdown()
        ),
    )
    # The replay would wait forever for a subscriber that has exited.
    on_segment_exit = OnProcessExit(
        target_action=lambda action: getattr(action, "node_executable", None) == "segment_node",
        on_exit=lambda _, context: None if options.respawn or context.is_shutdown else Shutdown(),
    )
    segment = PythonLaunchDescriptionSource(str(get_resource_path("launch/segment.launch.py")))
    return [
        RegisterEventHandler(on_segment_exit),
        IncludeLaunchDescription(segment, launch_arguments=[("use_sim_time", "true")]),
        node,
    ]


def generate_launch_description() -> LaunchDescription:
    settings_types = (ReplaySettings, SegmentLaunchSettings, NodeSettings)
    arguments = {
        argument["name"]: argument
        for settings_type in settings_types
        for argument in describe_arguments(settings_type)
    }
    arguments["rviz"] |= {"default_value": "true", "description": "Start RViz, if it is installed."}
    declared = [DeclareLaunchArgument(**argument) for argument in arguments.values()]
    return LaunchDescription([*declared, OpaqueFunction(function=create_actions)])
