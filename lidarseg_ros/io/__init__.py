"""Files and messages, read and written without ROS."""
