from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
from conftest import clips_of, edited_data, quick_config, quick_crnn

from pmam_plugin import Detector, pipeline
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.data.clip_arrays import ShardedArrays
from pmam_plugin.data.mixtures import WithMixtures
from pmam_plugin.errors import InputError
from pmam_plugin.models.backbones.tiny import Tiny
from pmam_plugin.models.storage import load_trunk
from pmam_plugin.pipeline.context import RunContext
from pmam_plugin.pipeline.stages.score import score_split
from pmam_plugin.pipeline.store.stage import RunFolder
from pmam_plugin.training.cluster.processes import Cluster
from pmam_plugin.training.phase import Phase

SMALL = [
    "model={embed_once: true, feature_norm: position, cnn: null, tagging_branch: false}",
    "mixtures.per_clip={strong: 2, weak: 1, unlabeled: 1}",
    "finetune={self_training: true, head: {epochs: 0}}",
]


def test_a_run_embeds_each_clip_and_mixture_once_and_validates_as_it_predicts(data_file, tmp_path, monkeypatch):
    forward, embedded = Tiny.forward, []
    monkeypatch.setattr(Tiny, "forward", lambda backbone, mel: (embedded.append(len(mel)), forward(backbone, mel))[1])
    data, config = edited_data(data_file, tmp_path / "data.yaml", without=["test"]), quick_config(*SMALL)
    results = pipeline.run(config, data, tmp_path / "run")
    assert sum(embedded) == 28 + 9 + 30 + 1  # training, validation, mixtures, and the clip that MACs are counted on
    assert list(results["timings"])[-4:] == ["labeller-full", "pseudo-strong", "finetune-full", "detector"]

    mixed = WithMixtures(clips_of(data), config.mixtures, config.seed)
    stored = ShardedArrays(next(tmp_path.glob("run/stages/mixture-embeddings-*")), "embeddings").read([7])
    torch.testing.assert_close(stored, load_trunk(tmp_path / "run/model").embed(mixed[[35]].audio), atol=0.02, rtol=0)

    detector = Detector.load(tmp_path / "run", "cpu", "fp32")
    folder = RunFolder(tmp_path, Cluster(config.runtime), config.seed)
    live = RunContext.open(config, folder, load_corpus(data), detector.members[0].model.trunk)
    stored = ShardedArrays(next(tmp_path.glob("run/stages/synth_val-embeddings-*")), "embeddings")
    once = replace(live, embedded={("synth_val",): stored})
    values = [np.stack([s.values for s in score_split(run, detector, "synth_val").values()]) for run in (live, once)]
    np.testing.assert_allclose(*values, atol=0.1 * values[0].std(0).mean())

    fewer = pipeline.run(quick_config(*SMALL, "mixtures.per_clip.strong=1"), data, tmp_path / "run")
    kept = {stage.rpartition("-")[0] for stage in set(fewer["stages"]) & set(results["stages"])}
    assert kept == {"initial", "embeddings", "synth_val-embeddings", "statistics", "prototypes-1"}


@pytest.mark.parametrize("more", [[], ["finetune.two_stage=true"]])
def test_a_backbone_that_learns_hears_mixtures_too(data_file, tmp_path, monkeypatch, more):
    step, with_mixtures = Phase.training_step, set()
    originals = clips_of(data_file)[range(28)].audio

    def noted_step(phase, batch):
        distances = torch.cdist(batch.audio, originals, p=float("inf")).amin(1)
        if (distances > 0.01).any() and batch.audio.any(1).all() and batch.embeddings is None:
            with_mixtures.add(next(tmp_path.glob("stages/*.partial")).name.rpartition("-")[0])
        return step(phase, batch)

    monkeypatch.setattr(Phase, "training_step", noted_step)
    data = edited_data(data_file, tmp_path / "data.yaml", without=["synth_val", "test"])
    pipeline.run(quick_config(*SMALL[1:], "pretrain.iterations=1", *more), data, tmp_path)
    assert with_mixtures - {"tagger-full"} == {"pretrain-1", "labeller-full", "finetune-full"}


def test_stored_embeddings_cannot_be_mixed(data_file, tmp_path):
    with pytest.raises(InputError, match="no stored embeddings"):
        pipeline.run(quick_crnn("bigru", "model.backbone.name=stored", SMALL[1]), data_file, tmp_path)


@pytest.mark.parametrize("target", ["prototypes", "frames"])
def test_embedding_once_spares_the_backbone_and_scores_as_the_saved_model_does(
    target, data_file, tmp_path, monkeypatch
):
    forward, heard = Tiny.forward, []
    monkeypatch.setattr(Tiny, "forward", lambda backbone, mel: (heard.append(len(mel)), forward(backbone, mel))[1])
    config = quick_config("model={embed_once: true, feature_norm: position}", f"pretrain.target={target}")
    pipeline.run(config, data_file, tmp_path, pretrain_only=True)
    assert sum(heard) == 28 + 9  # the training and validation clips
    pipeline.run(config, data_file, tmp_path)
    before, after = (
        load_trunk(path).backbone.state_dict()
        for path in (*tmp_path.glob("stages/initial-*/trunk"), tmp_path / "model")
    )
    torch.testing.assert_close(before, after, atol=0, rtol=0)

    trunk, clip = load_trunk(tmp_path / "model"), data_file.parent / "strong/strong_00002.wav"
    stored = ShardedArrays(next(tmp_path.glob("stages/embeddings-*")), "embeddings").read(range(28))
    torch.testing.assert_close(
        stored[2], trunk.embed(torch.from_numpy(soundfile.read(clip)[0])[None])[0], atol=0.02, rtol=0
    )
    assert trunk.align(stored).mean(0).abs().max() < 1e-3
