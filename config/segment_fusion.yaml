# The recipe of the shipped refiner:  lidarseg train config/segment_fusion.yaml --data DATA -o runs/sf
model:
  network: segment-fusion
sources: # true labels with instance ids. 05, 07 and 10 are kept out to score on, and never 08.
  - folders: ["semantickitti/sequences/0[0-469]"]
steps: 2000
learning_rate: 0.003
