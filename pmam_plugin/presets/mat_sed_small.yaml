# `pmam_small` with MAT-SED's objective.
extends: pmam_small
pretrain: {iterations: 1, epochs: 6, decay_epochs: 4, target: frames, predictor_layers: 2}
