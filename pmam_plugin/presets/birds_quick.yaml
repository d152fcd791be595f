# A context network on BirdNET's frozen inner maps, which trains in a minute or two. docs/birds.md describes it.
model:
  backbone: {name: birdnet}
  embed_once: true
  feature_norm: position
  feature_dropout: 0.3
  tagging_branch: false
  cnn: null
  width: 96
  frame_length: 0.046875  # one of BirdNET's finest steps
  context: {blocks: 1, heads: 4, mlp_ratio: 2, convolution_frames: 5}
max_unlabelled_hours: 0.001  # nothing learns from unlabelled audio
pretrain: {iterations: 0}
finetune:
  batch: {strong: 4, synth: 4, weak: 1, unlabeled: 0, maestro: 2}
  head: {epochs: 0}
  full:
    epochs: 1
    steps_per_epoch: 800
    warmup_epochs: 0.1
    decay_epochs: 0.9
    decay: cosine
    rate: 2.0e-3
    classifier_rate: 2.0e-3
    weight_decay: 0.3
    consistency: 0
  classifier_bias: -4
  ema: 0.98
  weak_weight: 0.1
  weak_from_strong: false
  augment: {shift: 0.5, mixup: 1, mixup_beta: [2, 2], filter_db: 0, warp: 0}
decode: {temperature: 2, overlap: 0.125}
selection: {score: map_and_psds1, threshold: 0.25, threshold_weight: 1}
