# The whole of SemanticKITTI with its official split, for one GPU: see docs/training.md.
model:
  classes: semantickitti # or semantickitti-moving, the 25-class task
sources:
  - folders: ["sequences/0[0-79]", "sequences/10"]
validation: ["sequences/08"]
simulation:
  scans: 600
  weight: 0.05
paste:
  - [person]
  - [bicycle]
  - [bicyclist]
  - [motorcycle]
  - [motorcyclist]
  - [truck]
  - [other-vehicle]
  - [pole, traffic-sign]
steps: 100000
save_every: 2500
batch_size: 16
crop_width: 512
learning_rate: 0.004
weight_decay: 0.03
precision: bf16-mixed
workers: 14
