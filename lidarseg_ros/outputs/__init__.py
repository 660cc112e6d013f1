"""The messages that the node publishes and that a labelled bag holds. Imports no ROS."""
