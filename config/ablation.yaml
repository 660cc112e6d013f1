# Each training method at an equal budget, on two networks: see docs/experiments.md.
#   lidarseg compare config/ablation.yaml --data DATA -o runs/ablation --no-bayes
model:
  network: compact
sources:
  - folders: ["semantickitti/sequences/0[0-469]"]
    weight: 0.4
  - folders: ["model-labelled/sequences/*"]
    weight: 0.6
validation: ["semantickitti/sequences/0[57]", "semantickitti/sequences/10"]
steps: 500
batch_size: 4
precision: bf16-mixed
then:
  another-seed: &compact { from_scratch: true, validation: [], seed: 1 }
  hierarchy: { <<: *compact, seed: 0, methods: &hierarchy { hierarchy: 0.05 } }
  hierarchy-clustered: { <<: *compact, seed: 0, methods: { hierarchy: 0.05, clusters: 6 } }
  curriculum: { <<: *compact, seed: 0, methods: &curriculum { curriculum: 0.2 } }
  organised-batches: { <<: *compact, seed: 0, methods: &organised { organised_batches: true } }
  contrastive-feature: { <<: *compact, seed: 0, methods: &feature { contrastive: 0.5 } }
  contrastive-output:
    { <<: *compact, seed: 0, methods: &output { contrastive: 0.5, contrastive_space: output } }
  fairness: { <<: *compact, seed: 0, methods: &fairness { fairness: 10 } }
  fairness-1: { <<: *compact, seed: 0, methods: { fairness: 1 } }
  organised-batches-another-seed: { <<: *compact, methods: *organised }
  contrastive-feature-another-seed: { <<: *compact, methods: *feature }
  randla: &randla
    model: { network: randlanet, options: { voxel: 0.3 } }
    from_scratch: true
    validation: []
    steps: 200
    crop_width: 64
    precision: 32-true
  randla-another-seed: { <<: *randla, seed: 1 }
  randla-hierarchy: { <<: *randla, methods: *hierarchy }
  randla-curriculum: { <<: *randla, methods: *curriculum }
  randla-organised-batches: { <<: *randla, methods: *organised }
  randla-contrastive-feature: { <<: *randla, methods: *feature }
  randla-contrastive-output: { <<: *randla, methods: *output }
  randla-fairness: { <<: *randla, methods: *fairness }
