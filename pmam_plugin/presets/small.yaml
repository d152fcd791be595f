# PMAM on the first two layers of whisper-tiny, sized for a laptop's CPU.
model:
  backbone: {name: whisper, weights: openai/whisper-tiny, options: {layers: 2}}
  feature_norm: position
  cnn:
    channels: [16, 32, 64, 64]
    pooling: [[2, 2], [2, 2], [1, 2], [1, 2]]
    activation: relu
    dropout: 0
  width: 128
  frame_length: 0.04
  context: {blocks: 2, heads: 4, mlp_ratio: 2}
pretrain:
  iterations: 1
  epochs: 5
  decay_epochs: 3
  warmup_epochs: 0.3
  rate: 2.0e-3
  batch_size: 12
  prototypes: {sample_frames: 50000, pca: 48}
  mask: {ratio: 0.5, block: 0.2}
  lora: {blocks: 0}
finetune:
  batch: {strong: 2, synth: 5, weak: 2, unlabeled: 3}
  head: {epochs: 1, steps_per_epoch: 50, rate: 5.0e-3, consistency: 0}
  full:
    {epochs: 12, steps_per_epoch: 50, decay_epochs: 6, ramp_epochs: 6, consistency: 2, rate: 1.0e-3,
     classifier_rate: 1.0e-3, backbone_rate: 0}
  ema: 0.99
  validate_every: 4
