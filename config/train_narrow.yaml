# Continues models/initial/narrow.safetensors, the next wider network after `lean`. Two runs made
# them: 2,400 steps from `shipped` with seed 0, and 2,000 with seed 1. Give each run a new seed.
extends: train_lean.yaml
model:
  network: compact
  options: { width: 16 }
start_from: models/initial/narrow.safetensors
seed: 2
steps: 2000
learning_rate: 0.0015
decay_share: 0.5
save_every: 400
then: {}
