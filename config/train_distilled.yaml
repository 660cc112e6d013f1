# train.yaml with a sparse 3D teacher, which relabels the sources. From the repository's root:
#   lidarseg train config/train_distilled.yaml --data DATA -o runs/distilled
extends: train.yaml
teacher: # trained first, on the same sources
  model: { network: sparse-unet }
  hard_negatives: []
  replay: null
  steps: 5000
  batch_size: 8
  learning_rate: 0.005
  decay_share: 1
  weight_decay: 0.08
  save_every: 2500
  workers: 8
  seed: 2
