"""Model conversion: import of published checkpoints, and int8 calibration."""
