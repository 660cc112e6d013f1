# Parameters of segment_node, at their defaults. docs/settings.md describes them all.
/**:
  ros__parameters:
    temporal: auto
    device: auto
    fixed_frame: odom
    base_frame: base_link
    pose_timeout: 0.1
    map_period: 2.0
    publish_tf: false
    autostart: true
    # max_obstacle_height: 2.0
    # remove: [ground, noise]
    # model: /path/to/model.onnx
    # sensor_height: 1.8
    # mounting: [1.2, 0.0, 1.8, 0.0, 0.0, 0.0]
