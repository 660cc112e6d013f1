# The recipe of models/initial/narrow.safetensors: the next wider network after `lean`, pruned from
# the shipped model. To continue those weights, make them `start_from`.
extends: train_lean.yaml
model:
  network: compact
  options: { width: 16 }
start_from: shipped
steps: 2400
learning_rate: 0.0015
decay_share: 0.5
save_every: 400
then: {}
