"""One node for each LiDAR, giving /front/points_labelled and /rear/points_labelled."""

from launch import LaunchDescription
from launch.actions import DeclareLaunchArgument, GroupAction, IncludeLaunchDescription
from launch.launch_description_sources import PythonLaunchDescriptionSource

from lidarseg_ros.resources import get_resource_path


def include_lidar(name: str) -> GroupAction:
    segment = PythonLaunchDescriptionSource(str(get_resource_path("launch/segment.launch.py")))
    arguments = {"namespace": name, "topic": f"/{name}/points", "odom_topic": "/odom"}
    # The group scopes each LiDAR's launch arguments.
    return GroupAction([IncludeLaunchDescription(segment, launch_arguments=arguments.items())])


def generate_launch_description() -> LaunchDescription:
    respawn = DeclareLaunchArgument(
        "respawn", default_value="true", description="Restart a node that exits."
    )
    return LaunchDescription([respawn, include_lidar("front"), include_lidar("rear")])
