"""Engines, pixel and point predictors, and label decoding."""
