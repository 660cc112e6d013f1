# No fusion, stacking, LSTM, Conv-LSTM and the Bayes filter on one backbone: see docs/experiments.md.
#   lidarseg compare config/thesis.yaml --data DATA -o runs/thesis
model:
  network: compact
  classes: semantickitti-objects
start_from: models/initial/compact.safetensors # so run it from the repository's root
fine_tune: false
sources:
  - folders: ["semantickitti/sequences/0[0-79]", "semantickitti/sequences/10"] # never 08
    weight: 0.5
  - folders: ["drives/sequences/raw-*", "drives/sequences/odometry-*"]
    weight: 0.5
    predicted: true
validation: ["semantickitti/sequences/08"]
steps: 100 # adapts the backbone to these sources, which the units would otherwise do
learning_rate: 0.0005
then: # each adds its units to the frozen backbone; runs with one seed get the same batches
  stack-1: &stack
    model: { memory: { unit: stack, sites: [input] } }
    seed: 1
    freeze: true
    validation: []
    window: 6 # at least 5, to fill every slot of the stack
    batch_size: 6
    augmentation: { degraded: 0.3 } # so that the history is the better evidence
    steps: 400
    learning_rate: 0.003
  stack-2: { <<: *stack, seed: 2 }
  stack-3: { <<: *stack, seed: 3 }
  lstm-1: &lstm
    <<: *stack
    model: { memory: { unit: lstm, sites: &sites [skip2, skip3, skip4, bottleneck] } }
  lstm-2: { <<: *lstm, seed: 2 }
  lstm-3: { <<: *lstm, seed: 3 }
  convlstm-1: &convlstm
    <<: *stack
    model: { memory: { unit: convlstm, sites: *sites } }
  convlstm-2: { <<: *convlstm, seed: 2 }
  convlstm-3: { <<: *convlstm, seed: 3 }
