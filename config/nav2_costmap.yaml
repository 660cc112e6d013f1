# A Nav2 local costmap that is marked from `points_obstacles` and cleared from the full cloud.
# Its keys are checked against Nav2's Jazzy source; it has not been run. See docs/obstacles.md.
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
      plugins: [voxel_layer, inflation_layer]
      # Voxels, since a 2D layer lets a ray that passes over a low obstacle clear it.
      voxel_layer:
        plugin: nav2_costmap_2d::VoxelLayer
        # All heights are z in `global_frame`, not metres above the ground. Nothing is cleared
        # unless the LiDAR is inside the grid, which spans -0.8 to 3.2 m.
        origin_z: -0.8
        z_resolution: 0.25
        z_voxels: 16  # Nav2's maximum
        # The ground is already removed. Points below the grid mark its lowest voxel.
        min_obstacle_height: -100.0
        max_obstacle_height: 2.0  # z of your robot's top, here and in `obstacles`
        mark_threshold: 0
        observation_sources: obstacles full_cloud
        # If the clouds are not in the LiDAR's frame, add `sensor_frame` to both sources.
        obstacles:
          topic: /points_obstacles
          data_type: PointCloud2  # the default is LaserScan
          expected_update_rate: 0.5  # a timeout in seconds; the default of 0 never expires
          marking: true
          clearing: false
          min_obstacle_height: -100.0
          max_obstacle_height: 2.0  # the default of 0 would discard every obstacle
          obstacle_max_range: 9.0
        full_cloud:
          topic: /points_labelled
          data_type: PointCloud2
          expected_update_rate: 0.5
          marking: false
          clearing: true
          min_obstacle_height: -100.0  # rays that end on the ground clear too
          max_obstacle_height: 100.0
          raytrace_max_range: 10.0  # above `obstacle_max_range`, so that every mark can be cleared
      inflation_layer:
        plugin: nav2_costmap_2d::InflationLayer
        inflation_radius: 1.0
        cost_scaling_factor: 3.0
