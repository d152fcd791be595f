# For your own recordings and a laptop's CPU. The band, the lengths of frames and clips, the change of pitch and the
# post-processing come from the data. docs/small.md describes it.
model:
  backbone: {name: efficientnet}
  tagging_branch: false
  cnn: null
  width: 128
  context: {blocks: 2, heads: 4, mlp_ratio: 2, convolution_frames: 9}
crops: true
self_training_rounds: 2
student_continues: true
max_unlabelled_hours: 5
pretrain:
  iterations: 1
  epochs: 1
  steps_per_epoch: 150
  warmup_epochs: 0.1
  decay_epochs: 0.9
  decay: cosine
  rate: 2.0e-3
  backbone_rate: 1.0e-3
  weight_decay: 0.05
  batch_size: 12
  lora: null
  prototypes: {count: 50, sample_frames: 20000, pca: 24, max_iterations: 20}
  mask: {ratio: 0.5, block: 0.08}
  augment: &none {shift: 0, mixup: 0, filter_db: 0, warp: 0}  # the crops are augmented already
finetune:
  self_training: true
  batch: {strong: 4, synth: 4, weak: 1, unlabeled: 6, maestro: 2}
  head: {epochs: 0}
  full:
    epochs: 4
    steps_per_epoch: 250
    warmup_epochs: 0.25
    decay_epochs: 3.75
    decay: cosine
    rate: 2.0e-3
    classifier_rate: 2.0e-3
    backbone_rate: 2.0e-3
    weight_decay: 0.05
    consistency: 0
  classifier_bias: -4
  ema: 0.98
  weak_weight: 0.1
  weak_from_strong: false
  augment: *none
  validate_every: 4
decode: {temperature: 2, overlap: 0.125}
selection: {score: map_and_psds1, threshold: 0.25, threshold_weight: 1, try_without_clip_score: true}
