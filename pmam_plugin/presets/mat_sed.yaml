# MAT-SED's network and objective (Cai et al., Interspeech 2024) under PMAM's schedule, so that the two compare.
extends: pmam
model: {cnn: null, width: 768, projection: if_needed, frequency_pooling: mean}
pretrain: {iterations: 1, target: frames, predictor_layers: 2, rate: 1.0e-4}
