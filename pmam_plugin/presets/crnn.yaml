# Model 1 of Chen et al. (DCASE 2024). Where their report is silent, it has the baseline's values.
extends: baseline
model: {recurrent_width: 128}
finetune:
  batch: {maestro: 12, synth: 6, strong: 6, weak: 12, unlabeled: 20}
  full: {epochs: 200, decay_epochs: 100}
  augment: {shift: 1.44, filter_shape: linear, filter_db: 6, filter_bands: [3, 5], filter_min_bins: 6}
