# Their model 3: no CNN, trained in two stages.
extends: crnn
model: {cnn: null, recurrent_layers: 3, recurrent_width: 512}
finetune: {two_stage: true}
decode: {clip_score: minimum}
