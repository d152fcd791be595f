# Where the authors' released configuration differs from their paper.
extends: pmam
model:
  cnn:
    channels: [16, 16, 32, 32, 64, 64, 128, 128, 256, 384]
    pooling: [[2, 2], [1, 1], [2, 2], [1, 1], [1, 2], [1, 1], [1, 2], [1, 2], [1, 2], [1, 2]]
  local_windows: {length: 5.12, teacher_step: 0.49, inference_step: 0.31}
pretrain:
  mask: {ratio: 0.8, random_share: 0.05, kept_share: 0.05}
  predictor_layers: 2
  rate: 1.5e-4
  backbone_rate: 5.0e-6
finetune:
  full: {rate: 1.5e-4, backbone_rate: 7.5e-6, top_blocks_factor: 2}
