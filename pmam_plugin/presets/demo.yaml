# A tiny model that is trained from scratch, for `pmam demo`.
model:
  backbone: {name: tiny}
  pooling_heads: 4
  cnn: {channels: [8, 16, 32], pooling: [[2, 2], [2, 2], [1, 2]], activation: relu, dropout: 0}
  width: 64
  frame_length: 0.04
  context: {blocks: 2, heads: 2}
pretrain:
  epochs: 5
  decay_epochs: 3
  rate: 2.0e-3
  backbone_rate: 1.0e-3
  batch_size: 16
  prototypes: {count: 16, sample_frames: 10000, pca: 16}
  mask: {ratio: 0.5, block: 0.2}
  augment: {filter_db: 4}
finetune:
  head: {epochs: 2, steps_per_epoch: 40, rate: 5.0e-3, ramp_epochs: 2}
  full:
    epochs: 10
    steps_per_epoch: 50
    decay_epochs: 6
    rate: 1.5e-3
    classifier_rate: 1.5e-3
    backbone_rate: 5.0e-4
    consistency: 2
    ramp_epochs: 5
  ema: 0.98
  augment: {filter_db: 4}
  validate_every: 2
runtime: {inference_batch: 32}
