# Their model 2: full-frequency dynamic convolutions, trained in two stages.
extends: crnn
model:
  cnn: {name: ffd, channels: [32, 64, 128, 256, 256, 256, 256]}
finetune: {two_stage: true}
decode: {clip_score: minimum}
