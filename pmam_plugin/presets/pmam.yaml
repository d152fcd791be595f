# The paper's system. Where the paper states a value it is the default in config/. The rest is the authors' code's.
model:
  cnn: {momentum: 0.99}
  tagging_heads: 12
  context: {name: released_xl}
  padding: silence
pretrain:
  later_rounds: afresh
  split_shares: {strong: 1, weak: 1, unlabeled: 2, maestro: 1}
  held_out_clips: 256
  prototypes: {sample_frames: 600000}
  lora: {weight_decay: 1}
  tagging_target: presence
  augment: {mixup_beta: [0.2, 0.2], mixup_pairing: batch, warp: 0.03, warp_shape: full_sine, mel_edges: true}
finetune:
  head: {decay_epochs: 5, decay_strength: 1}
  full: {warmup_start: 0.1, ramp: logistic}
  training_mode: true
  weak_from_strong: false
  weak_consistency_target: tagging
  round_offsets_up: true
  augment: {mixup_pairing: groups, mixup_unlabelled: false, warp: 0.03, warp_shape: full_sine, mel_edges: true}
postprocess:
  median:
    fixed:
      Alarm_bell_ringing: &short {length: 0.32, even: 1}
      Cat: *short
      Dishes: *short
      Dog: *short
      Speech: *short
      Blender: &long {length: 1.28, even: 1}
      Electric_shaver_toothbrush: *long
      Frying: *long
      Running_water: *long
      Vacuum_cleaner: *long
