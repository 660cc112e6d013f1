"""Clustering, motion detection and tracking of road users."""
