# `small` with MAT-SED's objective.
extends: small
pretrain: {target: frames, predictor_layers: 2}
