# DESED where the baseline's download script or `pmam download ../../data/dcase/dataset` puts it.
# These are DESED's ten classes, as in the PMAM paper. submission.yaml adds MAESTRO.
data:
  strong_folder: ../../data/dcase/dataset/audio/train/strong_label_real
  strong_tsv: ../../data/dcase/dataset/metadata/train/audioset_strong.tsv
  synth_folder: ../../data/dcase/dataset/dcase_synth/audio/train/synthetic21_train/soundscapes
  synth_tsv: ../../data/dcase/dataset/dcase_synth/metadata/train/synthetic21_train/soundscapes.tsv
  weak_folder: ../../data/dcase/dataset/audio/train/weak
  weak_tsv: ../../data/dcase/dataset/metadata/train/weak.tsv
  unlabeled_folder: ../../data/dcase/dataset/audio/train/unlabel_in_domain
  synth_val_folder: ../../data/dcase/dataset/dcase_synth/audio/validation/synthetic21_validation/soundscapes
  synth_val_tsv: ../../data/dcase/dataset/dcase_synth/metadata/validation/synthetic21_validation/soundscapes.tsv
  test_folder: ../../data/dcase/dataset/audio/validation/validation
  test_tsv: ../../data/dcase/dataset/metadata/validation/validation.tsv
  eval_folder: ../../data/dcase/dataset/audio/eval24  # read only by --eval_from_checkpoint
  audio_max_len: 10
