"""Adaptation of a model to a drive that needs no labels."""
