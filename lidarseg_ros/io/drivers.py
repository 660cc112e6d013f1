"""The message types of LiDAR drivers, and the driver node that converts each to PointCloud2."""

CLOUD = "sensor_msgs/msg/PointCloud2"
VELODYNE_SCAN = "velodyne_msgs/msg/VelodyneScan"
LIVOX_SCANS = ("livox_ros_driver/msg/CustomMsg", "livox_ros_driver2/msg/CustomMsg")
_OUSTER_NODE = "ouster_ros's os_cloud"
PACKET_DRIVERS = {
    VELODYNE_SCAN: "velodyne_pointcloud's velodyne_transform_node",
    "ouster_sensor_msgs/msg/PacketMsg": _OUSTER_NODE,
    "ouster_ros/msg/PacketMsg": _OUSTER_NODE,
    "hesai_ros_driver/msg/UdpFrame": "hesai_ros_driver's hesai_ros_driver_node",
    "pandar_msgs/msg/PandarScan": "Nebula's Hesai node",
    "rslidar_msg/msg/RslidarPacket": "rslidar_sdk's rslidar_sdk_node",
    LIVOX_SCANS[0]: "livox_ros_driver with xfer_format 0",
    LIVOX_SCANS[1]: "livox_ros_driver2_node with xfer_format 0",
}


def get_driver_advice(topic: str, message_type: str) -> str:
    driver = PACKET_DRIVERS.get(message_type, "your LiDAR's driver")
    return f"{topic} carries {message_type}, not PointCloud2: run {driver}, and label its clouds"
