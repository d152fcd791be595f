# What the CRNNs' small twins share: the same embeddings as `pmam_small`, and a short schedule.
model:
  backbone: {name: whisper, weights: openai/whisper-tiny, options: {layers: 2}}
  feature_norm: position
finetune:
  batch: {strong: 1, synth: 4, weak: 2, unlabeled: 3, maestro: 2}
  full:
    epochs: 16
    steps_per_epoch: 50
    warmup_epochs: 1
    decay_epochs: 10
    rate: 2.0e-3
    classifier_rate: 2.0e-3
    ramp_epochs: 8
  ema: 0.99
  validate_every: 8
postprocess: {median: {fixed: {}}}
