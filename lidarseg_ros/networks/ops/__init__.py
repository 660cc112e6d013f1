"""Neighbourhood operators of the point networks."""
