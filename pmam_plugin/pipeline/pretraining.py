"""The stages that need no labels: feature statistics, then rounds of prototypes and masked prediction."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from pmam_plugin.config import Config
from pmam_plugin.data.clips import Clips
from pmam_plugin.data.sampling import BatchPlan
from pmam_plugin.data.sources import TRAINING_SPLITS
from pmam_plugin.files import fingerprint
from pmam_plugin.hardware import autocast
from pmam_plugin.models.encoder import PositionNorm
from pmam_plugin.models.pmam import Trunk
from pmam_plugin.models.storage import load_trunk, save_model, save_weights
from pmam_plugin.pipeline.audio import LoadedCorpus
from pmam_plugin.pipeline.stages import Facts, RunFolder, Stage
from pmam_plugin.prototypes.clustering import Prototypes
from pmam_plugin.prototypes.pseudo_labels import PseudoLabelledClips, count_alive, write_pseudo_labels
from pmam_plugin.training.loop import fit
from pmam_plugin.training.masked_prediction import MaskedPrediction

log = logging.getLogger(__name__)

TRUNK, PROTOTYPES = "trunk", "prototypes.safetensors"
STATISTICS_CLIPS = 512
SAMPLED_SHARE = 0.1  # of a clip's frames; neighbours are nearly alike, so more would add little


class Pretraining:
    def __init__(self, run: RunFolder, config: Config, data: LoadedCorpus, clips: Clips) -> None:
        self.run, self.config, self.data, self.clips = run, config, data, clips
        self.cluster = run.cluster
        self.common = {"audio": data.audio_fingerprint(TRAINING_SPLITS), "precision": config.runtime.precision}

    def __call__(self, trunk: Stage) -> Stage:
        """From the stage that holds the initial trunk to the one that holds the pretrained trunk."""
        if self.config.model.feature_norm == "position":
            trunk = self._statistics(trunk)
        for number in range(1, self.config.pretrain.iterations + 1):
            prototypes = self._prototypes(trunk, number)
            log.info("  %d of %d prototypes are alive", prototypes.facts["alive"], len(prototypes.facts["usage"]))
            trunk = self._masked_prediction(trunk, prototypes, number)
        return trunk

    def _load(self, stage: Stage) -> Trunk:
        return load_trunk(stage.folder / TRUNK).to(self.cluster.device).eval()

    def _sample(self, positions: Sequence[int], count: int) -> list[int]:
        return sorted(np.random.default_rng(self.config.seed).permutation(positions)[:count].tolist())

    def _statistics(self, previous: Stage) -> Stage:
        @torch.no_grad()
        def work(folder: Path) -> None:
            trunk = self._load(previous)
            assert isinstance(trunk.encoder.norm, PositionNorm)
            batches = self.data.batches(
                self.clips, self._sample(range(len(self.clips)), STATISTICS_CLIPS), "statistics"
            )
            with autocast(self.cluster.precision, self.cluster.device):
                features = (trunk.backbone(trunk.backbone.front_end(batch.audio)) for batch in batches)
                trunk.encoder.norm.fit(features, self.cluster.add_up)
            self.cluster.on_main(lambda: save_model(trunk, folder / TRUNK))

        return self.run.stage("statistics", {"trunk": previous.id, **self.common}, work)

    def _prototypes(self, previous: Stage, number: int) -> Stage:
        settings, cluster = self.config.pretrain.prototypes, self.cluster

        @torch.no_grad()
        def work(folder: Path) -> Facts:
            trunk = self._load(previous)
            sample = self._sample_frames(trunk, number)

            def fit_prototypes() -> Prototypes:
                prototypes = Prototypes(settings, sample.shape[1]).to(cluster.device)
                prototypes.fit(sample.to(cluster.device))
                save_weights(prototypes, folder / PROTOTYPES)
                return prototypes.cpu()

            prototypes = cluster.on_main(fit_prototypes).to(cluster.device)
            everything = range(len(self.clips))
            posteriors = (
                prototypes.posterior(frames.flatten(0, 1)).unflatten(0, valid.shape) * valid[..., None]
                for frames, valid in self._frames(trunk, number, everything, "pseudo labels")
            )
            shape = (len(cluster.share_of(everything)), trunk.grid.frames, settings.count)
            held = cluster.add_up(write_pseudo_labels(folder, cluster.rank, shape, posteriors))
            usage = (held / held.sum()).tolist()
            facts = {"alive": count_alive(usage), "usage": usage}
            if cluster.is_main:
                with SummaryWriter(self.run.logs(folder)) as writer:
                    writer.add_scalar("prototypes/alive", facts["alive"], number)
            return facts

        inputs = {"trunk": previous.id, "settings": settings.model_dump(), "processes": cluster.world, **self.common}
        return self.run.stage(f"prototypes-{number}", inputs, work)

    def _frames(
        self, trunk: Trunk, number: int, positions: Sequence[int], label: str
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The first round clusters the backbone's features, and later rounds the whole encoder's."""
        encode = trunk.encoder.backbone_frames if number == 1 else trunk.encoder
        for batch in self.data.batches(self.clips, positions, label):
            with autocast(self.cluster.precision, self.cluster.device):
                frames = encode(trunk.backbone.front_end(batch.audio), batch.embeddings)
            yield frames.float(), batch.valid

    def _sample_frames(self, trunk: Trunk, number: int) -> Tensor:
        """At most `sample_frames` frames of the real recordings, or of the synthetic ones if there are no others."""
        wanted = self.config.pretrain.prototypes.sample_frames
        real = [position for position, clip in enumerate(self.clips.clips) if clip.split != "synth"]
        clips = self._sample(real or range(len(self.clips)), int(np.ceil(wanted / (SAMPLED_SHARE * trunk.grid.frames))))
        per_clip = -(-wanted // len(clips))
        own = [
            frames[valid][torch.randperm(int(valid.sum()))[:per_clip]].cpu()
            for batch in self._frames(trunk, number, clips, "sampling frames")
            for frames, valid in zip(*batch, strict=True)
        ]
        sample = torch.cat([part for parts in self.cluster.gather(own) for part in parts])
        return sample[torch.randperm(len(sample))[:wanted]]

    def _masked_prediction(self, previous: Stage, prototypes: Stage, number: int) -> Stage:
        settings, cluster, name = self.config.pretrain, self.cluster, f"pretrain-{number}"

        def work(folder: Path) -> None:
            trunk = load_trunk(previous.folder / TRUNK)
            means = load_file(prototypes.folder / PROTOTYPES)["model.means"]
            seed = int(fingerprint(self.config.seed, name), 16)
            plan = BatchPlan([(range(len(self.clips)), settings.batch_size)], seed, cluster.rank, cluster.world)
            phase = MaskedPrediction(trunk, means, settings, PseudoLabelledClips(self.clips, prototypes.folder), plan)
            fit(phase, cluster, label=name, folder=folder, logs=self.run.logs(folder))
            cluster.on_main(lambda: save_model(trunk, folder / TRUNK))

        inputs = {"prototypes": prototypes.id, "settings": settings.model_dump(exclude={"iterations", "prototypes"})}
        return self.run.stage(name, inputs, work)
