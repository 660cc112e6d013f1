# Continues models/initial/lean.safetensors, at a constant rate. Give each run a new seed.
extends: train.yaml
model:
  network: lean
start_from: models/initial/lean.safetensors
replay: { reuse: 8, size: 2400 }
steps: 20000
learning_rate: 0.002
decay_share: 0
then: {}
