import torch
from conftest import clips_of, quick_config, relisted

from pmam_plugin.data.clip_arrays import ShardedArrays
from pmam_plugin.data.relabelling import with_own_labels
from pmam_plugin.training.mean_teacher import loss_weights


def test_self_labels_leave_real_labels_alone_and_respect_weak_ones(data_file, tmp_path):
    clips = clips_of(data_file)
    real = clips[range(len(clips))]
    pseudo = ShardedArrays(tmp_path, "pseudo")
    pseudo.write([torch.ones_like(real.strong)], len(clips))
    guessed = clips.with_arrays(pseudo=pseudo).relabelled(with_own_labels)[range(len(clips))]
    assert guessed.has_frame_targets.all()
    assert torch.equal(guessed.has_strong, real.has_strong)
    assert torch.equal(guessed.strong[real.has_strong], real.strong[real.has_strong])
    assert torch.equal(guessed.strong[clips.positions["weak"]].mean(1), real.weak[clips.positions["weak"]])
    assert guessed.strong[clips.positions["unlabeled"]].all()


def all_ones(clips, folder):
    pseudo = ShardedArrays(folder, "pseudo")
    pseudo.write([torch.ones_like(clips[range(len(clips))].strong)], len(clips))
    return clips.with_arrays(pseudo=pseudo).relabelled(with_own_labels)


def test_self_training_keeps_the_weak_loss_on_weakly_labelled_clips(data_file, tmp_path):
    clips = all_ones(clips_of(data_file), tmp_path)
    weights = loss_weights(clips[range(len(clips))], quick_config("finetune.weak_from_strong=false").finetune)
    assert weights.weak.any(1).nonzero().flatten().tolist() == clips.positions["weak"]
    assert weights.strong.flatten(1).any(1).all()


def test_self_labels_fill_in_what_was_not_judged_and_nothing_else(data_file, tmp_path):
    clips = relisted(clips_of(data_file), "strong", unjudged=((1, 2),))
    real, guessed = clips[clips.positions["strong"]], all_ones(clips, tmp_path)[clips.positions["strong"]]
    assert torch.equal(guessed.strong[:, :25], real.strong[:, :25])
    assert guessed.strong[:, 25:].all()
    assert guessed.weak.all()
    assert guessed.judged is None
