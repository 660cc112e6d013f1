"""Ego-motion between scans: registration, pose validation, de-skewing and pixel alignment."""
