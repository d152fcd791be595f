# `pmam` with what won on the ESC-10 corpus. NOT YET MEASURED ON DESED.
# There the mixtures make an epoch three times as long, so a third of the epochs gives each phase the paper's steps.
extends: pmam
mixtures:
  per_clip: {strong: 3, synth: 3, weak: 2, unlabeled: 1}
pretrain: {epochs: 10, decay_epochs: 6.7}
finetune:
  self_training: true
  head: {epochs: 5, ramp_epochs: 2.7}
  full: {epochs: 10, warmup_epochs: 0.3, decay_epochs: 5, ramp_epochs: 5}
decode: {temperature: 3, clip_score: ignore}
postprocess:
  sebb: {grid: {step_filter_length: [0.48, 0.32, 0.72], merge_rel: [2, 1.5, 1.75, 2.4]}}
