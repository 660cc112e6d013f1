"""Temporal fusion of class scores and labels."""
