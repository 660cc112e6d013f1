"""Rendering of labelled scans, and plots."""
