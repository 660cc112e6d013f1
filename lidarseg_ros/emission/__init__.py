"""The emit stage: the only decision on the label, the obstacle flag and the track of a point."""
