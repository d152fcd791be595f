"""The stages that need no labels: feature statistics, then rounds of prototypes and masked prediction."""

import logging
import math
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset
from torch.utils.tensorboard import SummaryWriter

from pmam_plugin.corpus.splits import TRAINING_SPLITS
from pmam_plugin.data.batch import Batch
from pmam_plugin.data.clip_arrays import ShardedArrays, WithArrays
from pmam_plugin.files import TRUNK
from pmam_plugin.hardware import autocast, full_precision
from pmam_plugin.models.pmam import Layer, PmamTrunk
from pmam_plugin.models.storage import load_trunk, save_model, save_weights
from pmam_plugin.pipeline.context import RunContext
from pmam_plugin.pipeline.stages.embeddings import store_arrays
from pmam_plugin.pipeline.store.leakage import DataUse, data_use
from pmam_plugin.pipeline.store.stage import Facts, Stage
from pmam_plugin.pipeline.training_data import backbone_revision, phase_inputs, training_feed
from pmam_plugin.prototypes.clustering import PROTOTYPE_MODELS, Prototypes
from pmam_plugin.prototypes.diagnosis import count_alive
from pmam_plugin.training.loop import fit
from pmam_plugin.training.losses import OBJECTIVES
from pmam_plugin.training.masked_prediction import MaskedPrediction, MaskedReconstruction
from pmam_plugin.training.phase import Phase

log = logging.getLogger(__name__)

PROTOTYPES = "prototypes.safetensors"
STATISTICS_CLIPS = 512
SAMPLED_SHARE = 0.1  # of a clip's frames; neighbours are nearly alike, so more would add little
COUNTED_AT_A_TIME = 64  # clips


class Round(NamedTuple):
    """A set of prototypes, and the stage whose trunk gave the frames that they were fitted to."""

    number: int
    trunk: Stage
    prototypes: Stage


class Pretrained(NamedTuple):
    """The stage that holds the pretrained trunk, the audio that it has used, and the rounds that led to it."""

    trunk: Stage
    data_use: Sequence[DataUse]
    rounds: Sequence[Round] = ()


def pretrain(run: RunContext, initial: Stage) -> Pretrained:
    """Every stage of pretraining, from the stage that holds the initial trunk."""
    trunk = initial
    if run.config.model.feature_norm == "position":
        trunk = run.stage("statistics", {"trunk": trunk.id, **_common_inputs(run)}, partial(_fit_norm, run, trunk))
    settings = run.config.pretrain
    untrained = trunk
    rounds = []
    for number in range(1, settings.iterations + 1):
        if settings.target == "frames":
            trunk = _masked_stage(run, trunk, None, number)
            continue
        prototypes = _prototypes_stage(run, trunk, number)
        rounds.append(Round(number, trunk, prototypes))
        trunk = _masked_stage(run, untrained if settings.later_rounds == "afresh" else trunk, prototypes, number)
    uses = [] if trunk is initial else [data_use(run, "unlabelled", TRAINING_SPLITS)]
    return Pretrained(trunk, uses, rounds)


def frames_of_round(run: RunContext, trunk: PmamTrunk, number: int, batch: Batch) -> Tensor:
    """`[B,T,D]`: what that round clusters."""
    with autocast(run.cluster.precision, batch.audio.device):
        return trunk.frames_at(_clustered_layer(run, number), batch).float()


def _clustered_layer(run: RunContext, number: int) -> Layer:
    if number == 1:
        return "backbone"
    return "pooled" if run.config.pretrain.later_rounds == "afresh" else "encoder"


def pseudo_labels(prototypes: Prototypes, frames: Tensor, valid: Tensor) -> Tensor:
    """`[B,T,K]`: each frame's posterior over the prototypes, and zeros on padding."""
    with full_precision(frames):
        return prototypes.posterior(frames) * valid[..., None]


def load_pmam_trunk(stage: Stage) -> PmamTrunk:
    """The trunk that a stage of pretraining holds."""
    trunk = load_trunk(stage.folder / TRUNK)
    assert isinstance(trunk, PmamTrunk)
    return trunk


def _common_inputs(run: RunContext) -> dict[str, object]:
    return {"audio": run.audio_fingerprint(TRAINING_SPLITS), "precision": run.config.runtime.precision}


def _sample(positions: Sequence[int], count: int, seed: int) -> list[int]:
    return sorted(np.random.default_rng(seed).permutation(positions)[:count].tolist())


@torch.no_grad()
def _fit_norm(run: RunContext, previous: Stage, folder: Path) -> None:
    cluster = run.cluster
    trunk = load_trunk(previous.folder / TRUNK).to(cluster.device).eval()
    clips = run.clips()
    sample = _sample(range(len(clips)), STATISTICS_CLIPS, run.config.seed)
    with autocast(cluster.precision, cluster.device):
        trunk.fit_position_norm(run.batches(clips, sample, "statistics"), cluster.add_up)
    cluster.on_main(partial(save_model, trunk, folder / TRUNK))


def _prototypes_stage(run: RunContext, previous: Stage, number: int) -> Stage:
    inputs = {
        "trunk": previous.id,
        "settings": run.settings["pretrain"]["prototypes"],
        "processes": run.cluster.world,
        **PROTOTYPE_MODELS.plugin_code(run.config.pretrain.prototypes.name),
        **_common_inputs(run),
    }
    if _clustered_layer(run, number) == "pooled":
        inputs["layer"] = "pooled"
    stage = run.stage(f"prototypes-{number}", inputs, partial(_find_prototypes, run, previous, number))
    log.info("  %d of %d prototypes are alive", stage.facts["alive"], len(stage.facts["usage"]))
    return stage


@torch.no_grad()
def _find_prototypes(run: RunContext, previous: Stage, number: int, folder: Path) -> Facts:
    """Fit them to a sample of the frames, and store every training clip's pseudo labels."""
    cluster = run.cluster
    trunk = load_pmam_trunk(previous).to(cluster.device).eval()
    sample = _sample_frames(run, trunk, number)
    prototypes = cluster.on_main(partial(_fit_prototypes, run, sample, folder / PROTOTYPES)).to(cluster.device)

    def label(batch: Batch) -> Tensor:
        return pseudo_labels(prototypes, frames_of_round(run, trunk, number, batch), trunk.attended_frames(batch.valid))

    clips = run.clips()
    labels = ShardedArrays(folder, "pseudo")
    store_arrays(run, clips, range(len(clips)), labels, label)
    return cluster.on_main(partial(_measure_usage, labels, len(clips), number, run.folder.logs(folder)))


def _sample_frames(run: RunContext, trunk: PmamTrunk, number: int) -> Tensor:
    """At most `sample_frames` frames of the real recordings, or of the synthetic ones if there are no others."""
    wanted = run.config.pretrain.prototypes.sample_frames
    clips = run.clips()
    real = [position for position, clip in enumerate(clips.clips) if clip.split != "synth"]
    count = math.ceil(wanted / (SAMPLED_SHARE * run.grid.frames))
    positions = _sample(real or range(len(clips)), count, run.config.seed)
    per_clip = math.ceil(wanted / len(positions))
    own = []
    for batch in run.batches(clips, positions, "sampling frames"):
        for frames, attended in zip(
            frames_of_round(run, trunk, number, batch), trunk.attended_frames(batch.valid), strict=True
        ):
            own.append(frames[attended][torch.randperm(int(attended.sum()))[:per_clip]].cpu())
    sample = torch.cat([part for parts in run.cluster.gather(own) for part in parts])
    del own  # gigabytes, which the shuffle is about to copy again
    return sample[torch.randperm(len(sample))[:wanted]]


def _fit_prototypes(run: RunContext, sample: Tensor, path: Path) -> Prototypes:
    prototypes = Prototypes(run.config.pretrain.prototypes, sample.shape[1]).to(run.cluster.device)
    prototypes.fit(sample.to(run.cluster.device))
    save_weights(prototypes, path)
    return prototypes.cpu()


def _measure_usage(labels: ShardedArrays, clips: int, number: int, logs: Path) -> Facts:
    """Each prototype's share of the frames. A collapse is an error."""
    groups = torch.arange(clips).split(COUNTED_AT_A_TIME)
    held = torch.stack([labels.read(group.tolist()).sum((0, 1)) for group in groups]).double().sum(0)
    usage = torch.nn.functional.normalize(held, p=1, dim=0).tolist()
    alive = count_alive(usage)
    with SummaryWriter(logs) as writer:
        writer.add_scalar("prototypes/alive", alive, number)
    return {"alive": alive, "usage": usage}


def _masked_stage(run: RunContext, previous: Stage, prototypes: Stage | None, number: int) -> Stage:
    name = f"pretrain-{number}"
    settings = run.settings["pretrain"]
    inputs = {
        "start": (prototypes or previous).id,
        "settings": {key: value for key, value in settings.items() if key not in ("iterations", "prototypes")},
        **OBJECTIVES.plugin_code(run.config.pretrain.objective),
        **phase_inputs(run),
        **_common_inputs(run),
    }
    # A run that lacks the memory to fine-tune keeps its pretraining when it is given more parts to a batch.
    earlier = dict(inputs)
    inputs.pop("accumulate", None)
    work = partial(_train_masked, run, name, previous, prototypes)
    return run.stage(name, inputs, work, backbone_revision(previous), earlier)


def _train_masked(run: RunContext, name: str, previous: Stage, prototypes: Stage | None, folder: Path) -> None:
    settings = run.config.pretrain
    trunk = load_pmam_trunk(previous)
    labelled = run.clips().with_arrays(pseudo=ShardedArrays(prototypes.folder, "pseudo")) if prototypes else run.clips()
    feed = training_feed(run, name, trunk, labelled)
    with frozen_blocks_once(run, trunk, feed.clips, folder) as clips:
        phase: Phase
        if prototypes:
            with torch.random.fork_rng([]):  # building another package's prototype model may draw numbers
                means = Prototypes.load(prototypes.folder / PROTOTYPES, settings.prototypes).means.detach()
            phase = MaskedPrediction(trunk, means, settings, clips, feed.plan, feed.held_out)
        else:
            phase = MaskedReconstruction(trunk, settings, clips, feed.plan, feed.held_out)
        fit(phase, run.cluster, label=name, folder=folder, logs=run.folder.logs(folder))
    run.cluster.on_main(partial(save_model, trunk, folder / TRUNK))


@contextmanager
def frozen_blocks_once(
    run: RunContext, trunk: PmamTrunk, clips: Dataset[Batch], folder: Path
) -> Iterator[Dataset[Batch]]:
    """The clips, with the output of the blocks that LoRA leaves alone if `pretrain.cache_frozen` asks for it.

    That output stays in `folder` until the block has succeeded.
    """
    settings, cluster = run.config.pretrain, run.cluster
    if not (settings.cache_frozen and settings.lora):
        yield clips
        return
    assert isinstance(clips, Sized)
    adapted_blocks = settings.lora.blocks
    tokens = ShardedArrays(folder, "tokens")
    complete = folder / "tokens.complete"
    trunk.to(cluster.device).eval()
    if not cluster.on_main(complete.exists):
        store_arrays(
            run, clips, range(len(clips)), tokens, lambda batch: trunk.frozen_tokens(batch.audio, adapted_blocks)
        )
        cluster.on_main(complete.touch)
    yield WithArrays(clips, {"tokens": tokens})
    cluster.on_main(complete.unlink)
    cluster.on_main(tokens.delete)
