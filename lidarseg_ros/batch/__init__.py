"""Offline labelling jobs, and their local and Ray workers."""
