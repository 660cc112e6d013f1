"""Procedural outdoor and indoor scenes, ray-cast with any sensor's scan pattern."""
