model:
  format_version: 1
  network: sfcnet
  options:
    width: 8
  classes:
  - id: 10
    name: car
    colour: '#3d8bff'
    also:
    - 252
  - id: 11
    name: bicycle
    colour: '#5ff0f0'
    also: []
  - id: 15
    name: motorcycle
    colour: '#1aa3a3'
    also: []
  - id: 18
    name: truck
    colour: '#7a4dff'
    also:
    - 258
  - id: 20
    name: other-vehicle
    colour: '#a9b8ff'
    also:
    - 13
    - 16
    - 256
    - 257
    - 259
  - id: 30
    name: person
    colour: '#ff2d2d'
    also:
    - 254
  - id: 31
    name: bicyclist
    colour: '#ff4fd2'
    also:
    - 253
  - id: 32
    name: motorcyclist
    colour: '#b01e62'
    also:
    - 255
  - id: 40
    name: road
    colour: '#7d7f8c'
    also:
    - 60
  - id: 44
    name: parking
    colour: '#c79ac2'
    also: []
  - id: 48
    name: sidewalk
    colour: '#d9cdb4'
    also: []
  - id: 49
    name: other-ground
    colour: '#8c5a66'
    also: []
  - id: 50
    name: building
    colour: '#ffb627'
    also: []
  - id: 51
    name: fence
    colour: '#e8702a'
    also: []
  - id: 70
    name: vegetation
    colour: '#1f9e3e'
    also: []
  - id: 71
    name: trunk
    colour: '#94581f'
    also: []
  - id: 72
    name: terrain
    colour: '#a4d65e'
    also: []
  - id: 80
    name: pole
    colour: '#ffffff'
    also: []
  - id: 81
    name: traffic-sign
    colour: '#fff730'
    also: []
  projection:
    height: 16
    width: 64
    fov: null
    rows_by_order: false
  normalisation:
    ground_z: -1.73
    intensity_levels:
      '0.0': 0.0
      '0.25': 0.22
      '0.5': 0.3
      '0.75': 0.37
      '0.9': 0.45
      '0.98': 0.59
      '0.999': 0.9
    means: null
  memory: null
  knn: null
  macro_classes: null
  temperature: 1.0
sources: []
validation: []
start_from: null
from_scratch: false
pretrained: null
methods:
  hierarchy: 0.0
  fairness: 0.0
  contrastive: 0.0
  contrastive_space: feature
  curriculum: 0.0
  organised_batches: false
  clusters: null
simulation:
  scans: 1
  weight: 0.1
  traffic: false
paste: []
steps: 4
batch_size: 1
crop_width: 32
learning_rate: 0.01
optimiser: muon
weight_decay: 0.05
precision: 32-true
save_every: 2
workers: 0
seed: 0
window: 1
freeze: false
then: {}
