# The challenge's 27 classes: DESED and MAESTRO, where the baseline's generate_dcase_task4_2024.py puts them.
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
  real_maestro_train_folder: ../../data/dcase/dataset/audio/maestro_real_train
  real_maestro_train_tsv: ../../data/dcase/dataset/metadata/maestro_real_train.tsv
  real_maestro_val_folder: ../../data/dcase/dataset/audio/maestro_real_validation
  real_maestro_val_tsv: ../../data/dcase/dataset/metadata/maestro_real_validation.tsv
  real_maestro_val_dur: ../../data/dcase/dataset/metadata/maestro_real_durations.tsv
  eval_folder: ../../data/dcase/dataset/audio/eval24  # read only by --eval_from_checkpoint
  audio_max_len: 10
