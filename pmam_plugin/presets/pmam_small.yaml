# The paper's method on the first two layers of whisper-tiny, sized for a laptop's CPU.
model:
  backbone: {name: whisper, weights: openai/whisper-tiny, options: {layers: 2}}
  embed_once: true
  feature_norm: position
  feature_dropout: 0.3
  cnn: null
  width: 128
  frame_length: 0.04
  context: {blocks: 2, heads: 4, mlp_ratio: 2, convolution_frames: 9}
pretrain:
  epochs: 3
  warmup_epochs: 0.3
  decay_epochs: 2
  rate: 2.0e-3
  batch_size: 8
  prototypes: {sample_frames: 30000, pca: 48}
  mask: {ratio: 0.5, block: 0.2}
finetune:
  batch: {strong: 1, synth: 4, weak: 2, unlabeled: 3, maestro: 2}
  head: {epochs: 1, steps_per_epoch: 60, rate: 1.0e-2, consistency: 0}
  full:
    epochs: 12
    steps_per_epoch: 50
    decay_epochs: 8
    rate: 1.0e-3
    classifier_rate: 2.0e-3
    consistency: 4
    ramp_epochs: 6
  ema: 0.99
  tagging_weight: 0
  augment: {mixup: 0.7, mixup_beta: [0.5, 0.5]}
  validate_every: 6
decode: {temperature: 3, clip_score: ignore}
