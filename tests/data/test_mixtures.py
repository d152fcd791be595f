from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
from conftest import GRID, clips_of, relisted

from pmam_plugin.config.run_settings import MixtureSettings
from pmam_plugin.data.clip_arrays import ShardedArrays
from pmam_plugin.data.mixtures import WithMixtures

PITCHES = {"high": 4000, "low": 500}
SETTINGS = MixtureSettings(per_clip={"strong": 10, "weak": 20}, speed=1.3, equaliser_db=3)


@pytest.fixture
def tones(tmp_path):
    """Two strongly and two weakly labelled clips, each with one tone."""
    time, rows = np.arange(GRID.samples) / 16_000, {"strong": [], "weak": []}
    for split, spans in {"strong": [(0.2, 1.0), (1.2, 1.8)], "weak": [(0, 0.2), (1.8, 2)]}.items():
        (tmp_path / split).mkdir()
        for (label, pitch), (onset, offset) in zip(PITCHES.items(), spans, strict=True):
            tone = 0.5 * np.sin(2 * np.pi * pitch * time) * ((time >= onset) & (time < offset))
            soundfile.write(tmp_path / split / f"{label}.wav", tone, 16_000)
            rows[split].append(f"{label}.wav\t" + f"{onset}\t{offset}\t" * (split == "strong") + f"{label}\n")
    (tmp_path / "strong.tsv").write_text("filename\tonset\toffset\tevent_label\n" + "".join(rows["strong"]))
    (tmp_path / "weak.tsv").write_text("filename\tevent_labels\n" + "".join(rows["weak"]))
    splits = "strong_folder: strong, strong_tsv: strong.tsv, weak_folder: weak, weak_tsv: weak.tsv"
    (tmp_path / "data.yaml").write_text(f"data: {{{splits}, audio_max_len: 2}}")
    return clips_of(tmp_path / "data.yaml")


def tones_in(audio):
    """`[B,T,2]`: whether each frame holds a high tone, and a low one."""
    power = torch.fft.rfft(audio.unflatten(1, (GRID.frames, -1)) * torch.hann_window(GRID.hop)).abs().square()
    bands = torch.stack([power[..., 100:].amax(2), power[..., :40].amax(2)], 2)
    return bands > 5e-4 * bands.amax((1, 2), keepdim=True)


def test_a_mixtures_labels_follow_its_sounds(tones):
    mixed = WithMixtures(tones, SETTINGS, seed=1)
    batch = mixed[mixed.positions["strong"][2:]]
    labelled, sounding = batch.strong > 0, tones_in(batch.audio)
    edges = ((labelled != labelled.roll(1, 1)) | (labelled != labelled.roll(-1, 1))).any(2)
    edges[:, [0, -1]] = True
    assert torch.equal(labelled[~edges], sounding[~edges])
    assert labelled.all(2).any()
    assert len({int(frames) for frames in labelled[..., 0].sum(1)}) > 5
    assert torch.equal(batch.weak > 0, labelled.any(1))
    torch.testing.assert_close(batch.audio.abs().amax(1), torch.full((20,), 0.5), atol=0.01, rtol=0)


def test_weak_labels_stay_true_even_of_sounds_at_a_clips_ends(tones):
    mixed = WithMixtures(tones, SETTINGS, seed=1)
    batch = mixed[mixed.positions["weak"]]
    assert len(batch.audio) == 42
    assert torch.equal(batch.weak > 0, tones_in(batch.audio).sum(1) > 2)
    assert not batch.has_strong.any()


def test_a_mixture_depends_on_its_seed_and_position_alone_and_moves_pseudo_labels_like_real_ones(tones, tmp_path):
    pseudo = ShardedArrays(tmp_path, "pseudo")
    pseudo.write([tones[range(4)].strong], 4)
    plain = WithMixtures(tones, SETTINGS, 1)[[0, 5, 9]]
    labelled = WithMixtures(tones.with_arrays(pseudo=pseudo), SETTINGS, 1)[[9, 0, 5]]
    assert torch.equal(plain.audio, labelled.audio[[1, 2, 0]])
    assert torch.equal(plain.audio[:1], tones[[0]].audio)
    assert torch.equal(labelled.pseudo, labelled.strong)
    assert torch.equal(WithMixtures(replace(tones, reads_audio=False), SETTINGS, 1)[[0, 5, 9]].strong, plain.strong)
    assert not torch.equal(WithMixtures(tones, SETTINGS, 2)[[5]].audio, plain.audio[1:2])


def test_a_mixture_knows_a_class_to_be_absent_only_where_both_parts_were_judged(tones, tmp_path):
    clips = relisted(tones, "strong", unjudged=((1, 2),))
    unjudged = ShardedArrays(tmp_path, "pseudo")  # pseudo labels move with the sound, so they can mark the stretch
    unjudged.write([(torch.arange(50) >= 25).float().expand(4, 2, 50).mT], 4)
    mixed = WithMixtures(clips.with_arrays(pseudo=unjudged), SETTINGS, seed=1)
    batch = mixed[mixed.positions["strong"]]
    assert torch.equal(batch.judged > 0, (batch.pseudo == 0) | (batch.strong > 0))
    assert 0.2 < batch.judged.mean() < 0.8
