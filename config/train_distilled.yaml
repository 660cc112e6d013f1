# train.yaml with a sparse 3D teacher and 20 times the pixels, for a GPU and 16 cores. It has run only
# for a few steps, on a CPU. From the repository's root:
#   lidarseg train config/train_distilled.yaml --data DATA -o runs/distilled
extends: train.yaml
simulation: { scans: 630, weight: 0.08 }
replay: null
steps: 20000
batch_size: 24
crop_width: 512
learning_rate: 0.005
weight_decay: 0.05
precision: bf16-mixed
save_every: 5000
workers: 15
teacher: # trained first, on the same sources; it then relabels them
  model: { network: sparse-unet }
  hard_negatives: []
  steps: 5000
  batch_size: 8
  weight_decay: 0.08
  save_every: 2500
  workers: 8
  seed: 2
then:
  memory: # the network above, frozen, with recurrent units
    model:
      memory: { unit: coupled, sites: [skip3, skip4, bottleneck], used_by_auto: false }
      temperature: 1.25
    freeze: true
    window: 4
    simulation: { scans: 200, weight: 0.1 }
    paste: []
    hard_negatives: []
    steps: 1000
    batch_size: 16
    learning_rate: 0.002
    seed: 1
