# `pmam` on ATST-Frame that was trained on AudioSet's strong labels. NOT MEASURED, on DESED or on anything else.
extends: pmam
model:
  backbone: {name: atst, weights: ATST-F_strong_1, options: {layers: 10}}
  cnn: {pooling: [[2, 2], [2, 2], [1, 2], [1, 2], [1, 2], [1, 2], [1, 1]]}  # its mel has 64 bands
finetune:
  full: {backbone_rate: 5.0e-5, layer_decay: 0.8}
