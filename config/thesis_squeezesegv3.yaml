# The thesis's last experiment: its best Conv-LSTM, on SqueezeSegV3. It needs a GPU.
#   lidarseg compare config/thesis_squeezesegv3.yaml --data DATA -o runs/v3
model:
  network: squeezesegv3-21
sources:
  - folders: ["semantickitti/sequences/0[0-79]", "semantickitti/sequences/10"]
validation: ["semantickitti/sequences/08"]
precision: bf16-mixed
steps: 20000
learning_rate: 0.004
then:
  convlstm-skips:
    model: { memory: { unit: convlstm, sites: [skip1, skip2, skip3, bottleneck] } }
    window: 4
    steps: 5000
    learning_rate: 0.001
