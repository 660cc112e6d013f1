"""The local ground surface, and the separation of obstacles from it."""
