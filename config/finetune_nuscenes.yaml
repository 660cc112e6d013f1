# The shipped weights, tuned to another sensor and another class list: see docs/training.md.
start_from: shipped
model:
  classes: # ids are those of the label files; `also` merges further ids into a class
    - { id: 2, name: person, colour: "#ff2d2d", also: [3, 4, 6] }
    - { id: 9, name: barrier, colour: "#e8702a", also: [12] }
    - { id: 17, name: vehicle, colour: "#3d8bff", also: [14, 15, 16, 18, 19, 20, 21, 22, 23] }
    - { id: 24, name: road, colour: "#7d7f8c" }
    - { id: 26, name: sidewalk, colour: "#d9cdb4" }
    - { id: 27, name: terrain, colour: "#a4d65e" }
    - { id: 28, name: manmade, colour: "#ffb627" }
    - { id: 30, name: vegetation, colour: "#1f9e3e" }
sources:
  - folders: ["sequences/000[1245]"]
validation: ["sequences/0007"]
paste: [[person]]
steps: 400
save_every: 100
learning_rate: 0.002
