"""Estimation of the sensor from its scans: ray frame, beams, ground plane and ego vehicle."""
