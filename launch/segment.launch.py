"""The node, and optionally a bag player and RViz."""

from launch import LaunchContext, LaunchDescription, LaunchDescriptionEntity
from launch.actions import (
    DeclareLaunchArgument,
    ExecuteProcess,
    OpaqueFunction,
    RegisterEventHandler,
    SetEnvironmentVariable,
    Shutdown,
    TimerAction,
)
from launch.event_handlers import OnProcessIO
from launch.events.process import ProcessIO
from launch.logging import get_logger
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.resources import get_resource_path
from lidarseg_ros.ros import READY_LOG_PREFIX
from lidarseg_ros.ros.dds import get_profile_variables
from lidarseg_ros.ros.launch_settings import (
    build_play_command,
    describe_arguments,
    is_package_installed,
    parse_arguments,
    reject_misspelt_arguments,
    resolve_cloud_source,
    resolve_parameter_file,
)
from lidarseg_ros.settings import NodeSettings, SegmentLaunchSettings


def create_actions(context: LaunchContext) -> list[LaunchDescriptionEntity]:
    """Checks everything first: launch orphans a process that starts just before an exception."""
    reject_misspelt_arguments(context.argv)
    overrides = context.launch_configurations
    options = SegmentLaunchSettings(**parse_arguments(SegmentLaunchSettings, overrides))
    topic, frame, tf_remappings = resolve_cloud_source(options)
    use_rviz = options.rviz and is_package_installed("rviz2")
    if options.rviz and not use_rviz:
        get_logger("lidarseg").warning("rviz2 is not installed; continuing without RViz")
    use_sim_time = options.use_sim_time or options.bag is not None
    overrides_clock = use_sim_time or "use_sim_time" in options.model_fields_set
    clock = {"use_sim_time": use_sim_time} if overrides_clock else {}
    settings = {
        name: ParameterValue(value, value_type=str) if isinstance(value, str) else value
        for name, value in parse_arguments(NodeSettings, overrides).items()
    }
    node = Node(
        package="lidarseg_ros",
        executable="segment_node",
        # With a full name, the arguments also override a file's section for that name.
        name="lidarseg",
        namespace=options.namespace or "",
        parameters=[resolve_parameter_file(options), clock | settings],
        remappings=[("points", topic), ("odom", options.odom_topic), *tf_remappings],
        output="screen",
        respawn=options.respawn,
        respawn_delay=2.0,
        # Only a playback ends with the node: a live launch may include other sensors' nodes.
        on_exit=lambda _, context: (
            Shutdown() if options.bag and not (options.respawn or context.is_shutdown) else None
        ),
    )
    # A player needs the profile too. For a live sensor the node chooses its own.
    profile = get_profile_variables(context.environment) if use_sim_time else {}
    actions = [*(SetEnvironmentVariable(*variable) for variable in profile.items()), node]
    if use_rviz:
        arguments = ["-d", str(get_resource_path("config/lidarseg.rviz")), "-f", frame]
        actions.append(
            Node(
                package="rviz2",
                executable="rviz2",
                namespace=options.namespace,
                arguments=arguments,
                parameters=[{"use_sim_time": use_sim_time}],
                remappings=tf_remappings,
            )
        )
    if options.bag:
        command = build_play_command(options.bag)
        if not is_package_installed("ros2bag"):
            raise LidarsegError("the launch argument `bag` needs the ROS package ros2bag")
        on_player_exit = None if use_rviz else TimerAction(period=1.0, actions=[Shutdown()])
        players = [ExecuteProcess(cmd=command, output="screen", on_exit=on_player_exit)]

        def play_when_ready(event: ProcessIO) -> ExecuteProcess | None:
            return players.pop() if players and READY_LOG_PREFIX.encode() in event.text else None

        on_output = OnProcessIO(
            target_action=node, on_stdout=play_when_ready, on_stderr=play_when_ready
        )
        actions.insert(0, RegisterEventHandler(on_output))
    return actions


def generate_launch_description() -> LaunchDescription:
    arguments = describe_arguments(SegmentLaunchSettings) + describe_arguments(NodeSettings)
    declared = [DeclareLaunchArgument(**argument) for argument in arguments]
    return LaunchDescription([*declared, OpaqueFunction(function=create_actions)])
