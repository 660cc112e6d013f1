"""Transforms, poses, spherical projection, neighbour search and voxel keys."""
