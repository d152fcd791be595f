import torch
from conftest import clips_of

from pmam_plugin.data.clip_arrays import ShardedArrays
from pmam_plugin.data.relabelling import with_own_labels


def test_self_labels_leave_real_labels_alone_and_respect_weak_ones(data_file, tmp_path):
    clips = clips_of(data_file)
    real = clips[range(len(clips))]
    pseudo = ShardedArrays(tmp_path, "pseudo")
    pseudo.write([torch.ones_like(real.strong)], len(clips))
    guessed = clips.with_arrays(pseudo=pseudo).relabelled(with_own_labels)[range(len(clips))]
    assert guessed.has_strong.all()
    assert torch.equal(guessed.strong[real.has_strong], real.strong[real.has_strong])
    assert torch.equal(guessed.strong[clips.positions["weak"]].mean(1), real.weak[clips.positions["weak"]])
    assert guessed.strong[clips.positions["unlabeled"]].all()
