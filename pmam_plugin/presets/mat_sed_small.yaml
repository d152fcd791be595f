# `small` with MAT-SED's objective and no CNN.
extends: small
model: {cnn: null}
pretrain: {target: frames, predictor_layers: 2}
