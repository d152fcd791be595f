data:
  strong_folder: ../audio
  strong_tsv: strong.tsv
  weak_folder: ../audio
  weak_tsv: weak.tsv
  unlabeled_folder: ../audio
  unlabeled_tsv: unlabeled.tsv
  synth_val_folder: ../audio
  synth_val_tsv: synth_val.tsv
  test_folder: ../audio
  test_tsv: test.tsv
