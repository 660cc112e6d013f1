# The recipe of the shipped model. From the repository's root:
#   lidarseg train config/train.yaml --data DATA -o runs/compact
model:
  network: compact
  classes: semantickitti-objects
start_from: models/initial/compact.safetensors
fine_tune: false
sources:
  - folders: ["semantickitti/sequences/0[0-79]"] # never 08; 10 is for validation
    weight: 0.2
  - folders: ["model-labelled/sequences/*"]
    weight: 0.36
    predicted: true
  - folders: ["drives/sequences/[or]*"]
    weight: 0.14
    predicted: true
  - folders: ["drives/sequences/lyft"] # every road user has a box; the other labels are unreliable
    weight: 0.06
    predicted: true
    labels:
      10: car
      11: bicycle
      15: motorcycle
      18: truck
      20: other-vehicle
      30: person
      31: bicyclist
      252: car
      253: bicyclist
      254: person
      258: truck
      259: other-vehicle
      40: &ground [road, parking, sidewalk, other-ground, terrain, vegetation, other-object]
      44: *ground
      48: *ground
      50: &static [road, parking, sidewalk, other-ground, terrain, building, fence, vegetation, trunk, pole, traffic-sign, other-object]
      51: *static
      70: *static
      71: *static
      72: *static
      80: *static
      81: *static
  - folders: ["nuscenes/sequences/000[12456]"] # never 0007
    weight: 0.15
    labels:
      2: person
      3: person
      4: person
      6: person
      9: fence
      10: other-object
      11: other-object
      12: other-object
      14: [bicycle, bicyclist]
      15: other-vehicle
      16: other-vehicle
      17: car
      18: [truck, other-vehicle]
      21: [motorcycle, motorcyclist]
      22: [truck, other-vehicle]
      23: [car, truck, other-vehicle]
      24: [road, parking]
      25: other-ground
      26: sidewalk
      27: terrain
      28: [building, fence, pole, traffic-sign, other-object]
      30: [vegetation, trunk]
      31: car
validation: ["semantickitti/sequences/10"]
simulation: { scans: 500, weight: 0.09 }
paste:
  - [person]
  - [bicycle]
  - [bicyclist]
  - [motorcycle, motorcyclist]
  - [truck, other-vehicle]
  - [car]
  - [pole, traffic-sign]
  - [pole]
  - [trunk] # with vegetation: so that an inserted upright object is not always a person
  - [vegetation]
hard_negatives: [person, bicyclist, motorcyclist]
augmentation: &augmentation
  mixing: 0.45
  sprites: 10
  obstacles: 3
  people: 1.2
  ego_vehicle: 0.08
  snow: 0.14
  rain: 0.04
  spray: 0.04
  wet_ground: 0.07
  rings: 0.1
  beams: 0.16
  ringless: 0.09
  stacked: 0.07
  columns: 0.06
  field_of_view: 0.04
  range_noise: 0.15
  dual_returns: 0.04
  mounting_height: 0.08
  origin_error: 0.2
  no_intensity: 0.25
replay: { reuse: 4, size: 2400 }
steps: 1500
seed: 7
batch_size: 8
crop_width: 256
learning_rate: 0.0008
weight_decay: 0.03
precision: auto
then:
  memory: # the shipped model: the network above, frozen, with recurrent units
    model:
      memory: { unit: coupled, sites: [skip2, skip3, skip4, bottleneck, decoder], used_by_auto: false }
      temperature: 1.5
    freeze: true
    window: 4
    simulation: { scans: 120, weight: 0.05 }
    paste: []
    hard_negatives: []
    replay: null
    augmentation: { <<: *augmentation, degraded: 0.3 }
    steps: 500
    learning_rate: 0.003
    seed: 1
