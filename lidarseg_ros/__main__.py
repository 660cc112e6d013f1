"""Runs the command line as `python -m lidarseg_ros`."""

from lidarseg_ros.cli import main

main()
