# Our best system for a laptop's CPU. docs/methods.md says how it differs from the paper's.
extends: pmam_small
model:
  backbone: {name: whisper_resnet}
  tagging_branch: false
mixtures:
  per_clip: {strong: 3, synth: 3, weak: 2, unlabeled: 1}
pretrain:
  iterations: 1
  epochs: 2
  decay_epochs: 1.5
  rate: 3.0e-3
finetune:
  self_training: true
  batch: {strong: 2, synth: 4, weak: 1, unlabeled: 5}
  head: {epochs: 0}
  full: {epochs: 16, warmup_epochs: 1, decay_epochs: 15, decay: cosine, rate: 2.0e-3, weight_decay: 0.01, consistency: 0}
  ema: 0.98
  weak_weight: 0.25
  weak_from_strong: false
  validate_every: 8
postprocess:
  sebb: {grid: {step_filter_length: [0.48, 0.32, 0.72], merge_rel: [2, 1.5, 1.75, 2.4]}}
