# Continues models/initial/narrow.safetensors, with the settings of their last run. Give each run a new seed.
extends: train_lean.yaml
model:
  network: compact
  options: { width: 16 }
start_from: models/initial/narrow.safetensors
seed: 3
steps: 7000
learning_rate: 0.0015
decay_share: 0.6
