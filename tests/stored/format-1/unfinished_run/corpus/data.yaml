data:
  audio_max_len: 1
  unlabeled_folder: unlabeled
  strong_folder: strong
  strong_tsv: strong.tsv
  synth_val_folder: synth_val
  synth_val_tsv: synth_val.tsv
  test_folder: test
  test_tsv: test.tsv
