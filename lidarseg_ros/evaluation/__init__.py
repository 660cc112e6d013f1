"""Accuracy, temporal and timing metrics."""
