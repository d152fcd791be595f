# The DCASE 2024 baseline: a CRNN on stored BEATs embeddings. The network's values are the defaults in config/model.py.
model: {architecture: crnn}
pretrain: {iterations: 0}
finetune:
  batch: {maestro: 12, synth: 6, strong: 6, weak: 12, unlabeled: 24}
  head: {epochs: 0}
  full:
    epochs: 300
    warmup: sigmoid
    warmup_epochs: 50
    decay: cosine
    decay_epochs: 200
    rate: 1.0e-3
    classifier_rate: 1.0e-3
    backbone_rate: 0
    weight_decay: 0
    max_gradient_norm: 5
    consistency: 2
    ramp_epochs: 50
  teacher_dropout: true
  weak_weight: 1
  weak_from_strong: false
  weak_consistency_weight: 1
  augment: {shift: 0, mixup_beta: [0.2, 0.2], mixup_domain: amplitude, mixup_unlabelled: false, filter_db: 0, warp: 0}
  validate_every: 10
decode: {temperature: 1, clip_score: ignore}
postprocess:
  median:
    fixed:
      Alarm_bell_ringing: {length: 0.192}
      Blender: {length: 0.576}
      Cat: {length: 0.576}
      Dishes: {length: 0.32}
      Dog: {length: 0.32}
      Electric_shaver_toothbrush: {length: 0.32}
      Frying: {length: 0.576}
      Running_water: {length: 0.448}
      Speech: {length: 0.704}
      Vacuum_cleaner: {length: 0.576}
      cutlery and dishes: {length: 0.448}
      furniture dragging: {length: 0.192}
      people talking: {length: 0.576}
      children voices: {length: 0.832}
      coffee machine: {length: 0.448}
      footsteps: {length: 0.064}
      large_vehicle: {length: 0.832}
      car: {length: 0.192}
      brakes_squeaking: {length: 0.832}
      cash register beeping: {length: 0.448}
      announcement: {length: 0.32}
      shopping cart: {length: 0.32}
      metro leaving: {length: 0.064}
      metro approaching: {length: 0.832}
      door opens/closes: {length: 1.088}
      wind_blowing: {length: 0.832}
      birds_singing: {length: 0.96}
