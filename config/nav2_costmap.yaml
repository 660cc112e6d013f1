# Nav2's local costmap and collision monitor, both on `obstacle_scan`. Start lidarseg with
# `max_obstacle_height` set to your robot's height, or ceilings and branches are obstacles.
# The keys are checked against Nav2's Jazzy source; it has not been run. See docs/obstacles.md.
local_costmap:
  local_costmap:
    ros__parameters:
      global_frame: odom
      robot_base_frame: base_link
      update_frequency: 10.0
      publish_frequency: 2.0
      rolling_window: true
      width: 20
      height: 20
      resolution: 0.1
      robot_radius: 0.5  # set this, or `footprint`, for your robot
      plugins: [obstacle_layer, inflation_layer]
      obstacle_layer:
        plugin: nav2_costmap_2d::ObstacleLayer
        # Nav2's heights are z in `global_frame`. These limits exclude nothing, also on a hill.
        min_obstacle_height: -10000.0
        max_obstacle_height: 10000.0
        observation_sources: obstacle_scan
        obstacle_scan:
          topic: /obstacle_scan
          data_type: LaserScan
          expected_update_rate: 0.5  # a timeout in seconds; the default of 0 never expires
          marking: true
          clearing: true
          inf_is_valid: true  # infinity clears a bearing; NaN leaves it as it is
          min_obstacle_height: -10000.0
          max_obstacle_height: 10000.0
          obstacle_max_range: 9.0
          raytrace_max_range: 10.0  # above `obstacle_max_range`, so that every mark can be cleared
      inflation_layer:
        plugin: nav2_costmap_2d::InflationLayer
        inflation_radius: 1.0
        cost_scaling_factor: 3.0

collision_monitor:
  ros__parameters:
    base_frame_id: base_link
    odom_frame_id: odom
    cmd_vel_in_topic: cmd_vel_smoothed
    cmd_vel_out_topic: cmd_vel
    transform_tolerance: 0.2
    source_timeout: 0.5  # stops the robot if the latest scan's stamp is older, in seconds
    polygons: [footprint_approach]
    footprint_approach:
      type: polygon
      action_type: approach
      footprint_topic: /local_costmap/published_footprint
      time_before_collision: 1.5
      min_points: 1  # a thin pole may cover a single bearing
    observation_sources: [obstacle_scan]
    obstacle_scan:
      type: scan
      topic: /obstacle_scan
