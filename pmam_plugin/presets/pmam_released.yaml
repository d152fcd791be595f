# The authors' released configuration, where it differs from their paper.
extends: pmam
model:
  cnn:
    channels: [16, 16, 32, 32, 64, 64, 128, 128, 256, 384]
    pooling: [[2, 2], [1, 1], [2, 2], [1, 1], [1, 2], [1, 2], [1, 2], [1, 2], [1, 2], [1, 1]]
  local_windows: {length: 5.12, teacher_step: 0.49, inference_step: 0.31, layout: released}
pretrain:
  batch_size: 24
  mask: {ratio: 0.81, random_share: 0.05, kept_share: 0.05}
  predictor_layers: 2
  rate: 1.5e-4
  head_rate: 2.0e-4
  backbone_rate: 5.0e-6
finetune:
  classifiers_include_pooling: true
  full: {rate: 1.5e-4, backbone_rate: 7.5e-6, top_blocks_factor: 2}
