"""Point-cloud file formats. Each module imports its library only when a file is read or written."""
