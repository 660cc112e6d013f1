"""The stage that turns a validated scan into network inputs."""
