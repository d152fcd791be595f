"""The stages that need no labels: feature statistics, then rounds of prototypes and masked prediction."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.utils.data import Dataset
from torch.utils.tensorboard import SummaryWriter

from pmam_plugin.config import Config
from pmam_plugin.config.settings import PretrainSettings
from pmam_plugin.corpus.data_file import TRAINING_SPLITS
from pmam_plugin.data.batch import Batch
from pmam_plugin.data.clip_arrays import WithStored
from pmam_plugin.data.mixtures import WithMixtures
from pmam_plugin.data.sampling import BatchPlan
from pmam_plugin.files import fingerprint
from pmam_plugin.hardware import autocast, full_precision
from pmam_plugin.models.backbones.vit import BlockStack
from pmam_plugin.models.pmam import PmamTrunk
from pmam_plugin.models.storage import load_trunk, save_model, save_weights
from pmam_plugin.pipeline.loaded_corpus import LoadedCorpus
from pmam_plugin.pipeline.stages import Facts, RunFolder, Stage
from pmam_plugin.prototypes.clustering import Prototypes
from pmam_plugin.prototypes.diagnosis import count_alive
from pmam_plugin.training.loop import fit
from pmam_plugin.training.masked_prediction import MaskedPrediction, MaskedReconstruction
from pmam_plugin.training.phase import Phase

log = logging.getLogger(__name__)

TRUNK, PROTOTYPES = "trunk", "prototypes.safetensors"
STATISTICS_CLIPS = 512
SAMPLED_SHARE = 0.1  # of a clip's frames; neighbours are nearly alike, so more would add little


class Round(NamedTuple):
    """A set of prototypes, and the stage whose trunk gave the frames that they were fitted to."""

    number: int
    trunk: Stage
    prototypes: Stage


def clustered_frames(trunk: PmamTrunk, number: int, batch: Batch, precision: str) -> Tensor:
    """The first round clusters the backbone's features, and later rounds the whole encoder's."""
    encode = trunk.encoder.backbone_frames if number == 1 else trunk.encoder
    with autocast(precision, batch.audio.device):
        mel, batch = trunk.inputs(batch)
        return encode(mel, batch.embeddings).float()


def pseudo_labels(prototypes: Prototypes, frames: Tensor, valid: Tensor) -> Tensor:
    with full_precision(frames):
        return prototypes.posterior(frames.flatten(0, 1)).unflatten(0, valid.shape) * valid[..., None]


def load_pmam_trunk(stage: Stage) -> PmamTrunk:
    trunk = load_trunk(stage.folder / TRUNK)
    assert isinstance(trunk, PmamTrunk)
    return trunk


def frozen_blocks_once(
    trunk: PmamTrunk, settings: PretrainSettings, data: LoadedCorpus, clips: WithMixtures, folder: Path
) -> AbstractContextManager[Dataset[Batch]]:
    """The clips, with the output of the blocks that LoRA leaves alone if the settings ask for it."""
    backbone = trunk.backbone
    if not (settings.cache_frozen and settings.lora and isinstance(backbone, BlockStack)):
        return nullcontext(clips)
    blocks = backbone.frozen_blocks(settings.lora.blocks)
    trunk.to(data.cluster.device).eval()

    def tokens(batch: Batch) -> Tensor:
        return backbone.run(backbone.tokens(trunk.mel(batch.audio)), 0, blocks)

    return data.storing(clips, len(clips), folder, "tokens", tokens)


class Pretraining:
    def __init__(self, run: RunFolder, config: Config, data: LoadedCorpus, mixed: WithMixtures) -> None:
        self.run, self.config, self.data, self.mixed, self.clips = run, config, data, mixed, mixed.clips
        self.cluster = run.cluster
        self.common = {"audio": data.audio_fingerprint(TRAINING_SPLITS), "precision": config.runtime.precision}
        self.rounds: list[Round] = []

    def __call__(self, trunk: Stage) -> Stage:
        """From the stage that holds the initial trunk to the one that holds the pretrained trunk."""
        if self.config.model.feature_norm == "position":
            trunk = self._statistics(trunk)
        for number in range(1, self.config.pretrain.iterations + 1):
            prototypes = self._prototypes(trunk, number) if self.config.pretrain.target == "prototypes" else None
            if prototypes:
                log.info("  %d of %d prototypes are alive", prototypes.facts["alive"], len(prototypes.facts["usage"]))
                self.rounds.append(Round(number, trunk, prototypes))
            trunk = self._masked_training(trunk, prototypes, number)
        return trunk

    def _sample(self, positions: Sequence[int], count: int) -> list[int]:
        return sorted(np.random.default_rng(self.config.seed).permutation(positions)[:count].tolist())

    def _statistics(self, previous: Stage) -> Stage:
        @torch.no_grad()
        def work(folder: Path) -> None:
            trunk = load_trunk(previous.folder / TRUNK).to(self.cluster.device).eval()
            sample = self._sample(range(len(self.clips)), STATISTICS_CLIPS)
            with autocast(self.cluster.precision, self.cluster.device):
                trunk.fit_position_norm(self.data.batches(self.clips, sample, "statistics"), self.cluster.add_up)
            self.cluster.on_main(lambda: save_model(trunk, folder / TRUNK))

        return self.run.stage("statistics", {"trunk": previous.id, **self.common}, work)

    def _prototypes(self, previous: Stage, number: int) -> Stage:
        settings, cluster = self.config.pretrain.prototypes, self.cluster

        @torch.no_grad()
        def work(folder: Path) -> Facts:
            trunk = load_pmam_trunk(previous).to(cluster.device).eval()
            sample = self._sample_frames(trunk, number)

            def fit_prototypes() -> Prototypes:
                prototypes = Prototypes(settings, sample.shape[1]).to(cluster.device)
                prototypes.fit(sample.to(cluster.device))
                save_weights(prototypes, folder / PROTOTYPES)
                return prototypes.cpu()

            prototypes = cluster.on_main(fit_prototypes).to(cluster.device)
            held = torch.zeros(settings.count, dtype=torch.float64)

            def label(batch: Batch) -> Tensor:
                labels = pseudo_labels(
                    prototypes, clustered_frames(trunk, number, batch, cluster.precision), batch.valid
                )
                held.add_(labels.sum((0, 1)).cpu())
                return labels

            self.data.store(self.clips, range(len(self.clips)), folder, "pseudo", label)
            usage = torch.nn.functional.normalize(cluster.add_up(held), 1, 0).tolist()
            facts = {"alive": count_alive(usage), "usage": usage}
            if cluster.is_main:
                with SummaryWriter(self.run.logs(folder)) as writer:
                    writer.add_scalar("prototypes/alive", facts["alive"], number)
            return facts

        inputs = {"trunk": previous.id, "settings": settings.model_dump(), "processes": cluster.world, **self.common}
        return self.run.stage(f"prototypes-{number}", inputs, work)

    def _sample_frames(self, trunk: PmamTrunk, number: int) -> Tensor:
        """At most `sample_frames` frames of the real recordings, or of the synthetic ones if there are no others."""
        wanted = self.config.pretrain.prototypes.sample_frames
        real = [position for position, clip in enumerate(self.clips.clips) if clip.split != "synth"]
        clips = self._sample(real or range(len(self.clips)), int(np.ceil(wanted / (SAMPLED_SHARE * trunk.grid.frames))))
        per_clip = -(-wanted // len(clips))
        own = [
            frames[valid][torch.randperm(int(valid.sum()))[:per_clip]].cpu()
            for batch in self.data.batches(self.clips, clips, "sampling frames")
            for frames, valid in zip(
                clustered_frames(trunk, number, batch, self.cluster.precision), batch.valid, strict=True
            )
        ]
        sample = torch.cat([part for parts in self.cluster.gather(own) for part in parts])
        return sample[torch.randperm(len(sample))[:wanted]]

    def _masked_training(self, previous: Stage, prototypes: Stage | None, number: int) -> Stage:
        settings, cluster, name = self.config.pretrain, self.cluster, f"pretrain-{number}"

        def work(folder: Path) -> None:
            trunk, seed = load_pmam_trunk(previous), int(fingerprint(self.config.seed, name), 16)
            plan = BatchPlan([(range(len(self.mixed)), settings.batch_size)], seed, cluster.rank, cluster.world)
            labelled = WithStored(self.clips, prototypes.folder, "pseudo") if prototypes else None
            mixed = replace(self.mixed, labelled=labelled)
            with frozen_blocks_once(trunk, settings, self.data, mixed, folder) as clips:
                phase: Phase
                if prototypes:
                    means = load_file(prototypes.folder / PROTOTYPES)["model.means"]
                    phase = MaskedPrediction(trunk, means, settings, clips, plan)
                else:
                    phase = MaskedReconstruction(trunk, settings, clips, plan)
                fit(phase, cluster, label=name, folder=folder, logs=self.run.logs(folder))
            cluster.on_main(lambda: save_model(trunk, folder / TRUNK))

        inputs = {
            "start": (prototypes or previous).id,
            "settings": settings.model_dump(exclude={"iterations", "prototypes"}),
            "mixtures": self.mixed.identity,
            "processes": cluster.world,
            **self.common,
        }
        return self.run.stage(name, inputs, work)
