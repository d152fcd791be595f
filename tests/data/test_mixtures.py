"""Mixtures, and the self-training that learns from them."""

from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
from conftest import GRID, clips_of, edited_data, quick_config, quick_crnn

from pmam_plugin import Detector, pipeline
from pmam_plugin.config.run_settings import MixtureSettings
from pmam_plugin.corpus.reading import load_corpus
from pmam_plugin.data.clip_arrays import WithStored, read_rows, write_shard
from pmam_plugin.data.mixtures import WithMixtures
from pmam_plugin.data.relabelling import SelfLabelled
from pmam_plugin.errors import InputError
from pmam_plugin.models.backbones.tiny import Tiny
from pmam_plugin.models.storage import load_trunk
from pmam_plugin.pipeline.loaded_corpus import LoadedCorpus
from pmam_plugin.training.processes import Cluster

PITCHES = {"high": 4000, "low": 500}
SETTINGS = MixtureSettings(per_clip={"strong": 10, "weak": 20}, speed=1.3, equaliser_db=3)
SMALL = [
    "model={embed_once: true, feature_norm: position, cnn: null, tagging_branch: false}",
    "mixtures.per_clip={strong: 2, weak: 1, unlabeled: 1}",
    "finetune={self_training: true, head: {epochs: 0}}",
]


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


def heard(audio):
    """`[B,T,2]`: whether each frame holds a high tone, and a low one."""
    power = torch.fft.rfft(audio.unflatten(1, (GRID.frames, -1)) * torch.hann_window(GRID.hop)).abs().square()
    bands = torch.stack([power[..., 100:].amax(2), power[..., :40].amax(2)], 2)
    return bands > 5e-4 * bands.amax((1, 2), keepdim=True)


def test_a_mixtures_labels_follow_its_sounds(tones):
    mixed = WithMixtures(tones, SETTINGS, seed=1)
    batch = mixed[mixed.positions["strong"][2:]]
    labelled, sounding = batch.strong > 0, heard(batch.audio)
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
    assert torch.equal(batch.weak > 0, heard(batch.audio).sum(1) > 2)
    assert not batch.has_strong.any()


def test_a_mixture_depends_on_its_seed_and_position_alone_and_moves_pseudo_labels_like_real_ones(tones, tmp_path):
    write_shard(tmp_path, "pseudo", 0, 1, 4, [tones[range(4)].strong])
    plain = WithMixtures(tones, SETTINGS, 1)[[0, 5, 9]]
    labelled = WithMixtures(tones, SETTINGS, 1, WithStored(tones, tmp_path, "pseudo"))[[9, 0, 5]]
    assert torch.equal(plain.audio, labelled.audio[[1, 2, 0]])
    assert torch.equal(plain.audio[:1], tones[[0]].audio)
    assert torch.equal(labelled.pseudo, labelled.strong)
    assert torch.equal(WithMixtures(tones, SETTINGS, 1, audible=False)[[0, 5, 9]].strong, plain.strong)
    assert not torch.equal(WithMixtures(tones, SETTINGS, 2)[[5]].audio, plain.audio[1:2])


def test_self_labels_leave_real_labels_alone_and_respect_weak_ones(data_file, tmp_path):
    clips = clips_of(data_file)
    real = clips[range(len(clips))]
    write_shard(tmp_path, "pseudo", 0, 1, len(clips), [torch.ones_like(real.strong)])
    guessed = SelfLabelled(clips, tmp_path)[range(len(clips))]
    assert guessed.has_strong.all()
    assert torch.equal(guessed.strong[real.has_strong], real.strong[real.has_strong])
    assert torch.equal(guessed.strong[clips.positions["weak"]].mean(1), real.weak[clips.positions["weak"]])
    assert guessed.strong[clips.positions["unlabeled"]].all()


def test_a_run_embeds_each_clip_and_mixture_once_and_validates_as_it_predicts(data_file, tmp_path, monkeypatch):
    forward, embedded = Tiny.forward, []
    monkeypatch.setattr(Tiny, "forward", lambda backbone, mel: (embedded.append(len(mel)), forward(backbone, mel))[1])
    data, config = edited_data(data_file, tmp_path / "data.yaml", without=["test"]), quick_config(*SMALL)
    results = pipeline.run(config, data, tmp_path / "run")
    assert sum(embedded) == 28 + 9 + 30 + 1  # training, validation, mixtures, and the clip that MACs are counted on
    assert list(results["timings"])[-4:] == ["labeller-full", "pseudo-strong", "finetune-full", "detector"]

    mixed = WithMixtures(clips_of(data), config.mixtures, config.seed)
    stored = read_rows(next(tmp_path.glob("run/stages/mixture-embeddings-*")), "embeddings", [7])
    torch.testing.assert_close(stored, load_trunk(tmp_path / "run/model").embed(mixed[[35]].audio), atol=0.02, rtol=0)

    detector = Detector.load(tmp_path / "run", "cpu", "fp32")
    live = LoadedCorpus.convert(load_corpus(data), Tiny(), Cluster(config.runtime), None)
    once = replace(live, embedded={("synth_val",): next(tmp_path.glob("run/stages/synth_val-embeddings-*"))})
    values = [np.stack([s.values for s in corpus.score(detector, "synth_val").values()]) for corpus in (live, once)]
    np.testing.assert_allclose(*values, atol=0.1 * values[0].std(0).mean())

    fewer = pipeline.run(quick_config(*SMALL, "mixtures.per_clip.strong=1"), data, tmp_path / "run")
    kept = {stage.rpartition("-")[0] for stage in set(fewer["stages"]) & set(results["stages"])}
    assert kept == {"initial", "embeddings", "synth_val-embeddings", "statistics", "prototypes-1"}


@pytest.mark.parametrize("more", [[], ["finetune.two_stage=true"]])
def test_a_backbone_that_learns_hears_mixtures_too(data_file, tmp_path, more):
    results = pipeline.run(quick_config(*SMALL[1:], "pretrain.iterations=1", *more), data_file, tmp_path)
    assert "pseudo-strong" in results["timings"]
    assert "mixture-embeddings" not in results["timings"]


def test_stored_embeddings_cannot_be_mixed(data_file, tmp_path):
    with pytest.raises(InputError, match="no stored embeddings"):
        pipeline.run(quick_crnn("bigru", "model.backbone.name=stored", SMALL[1]), data_file, tmp_path)
