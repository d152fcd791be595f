"""The stages that need no labels: feature statistics, then rounds of prototypes and masked prediction."""

import logging
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils.data import Dataset
from torch.utils.tensorboard import SummaryWriter

from pmam_plugin.corpus.splits import TRAINING_SPLITS
from pmam_plugin.data.batch import Batch
from pmam_plugin.data.clip_arrays import ShardedArrays, WithArrays
from pmam_plugin.files import TRUNK
from pmam_plugin.models.pmam import PmamTrunk
from pmam_plugin.models.storage import load_trunk, save_model, save_weights
from pmam_plugin.pipeline.context import RunContext
from pmam_plugin.pipeline.store.leakage import DataUse, data_use
from pmam_plugin.pipeline.store.stage import Facts, Stage
from pmam_plugin.pipeline.training_data import backbone_revision, phase_inputs, training_feed
from pmam_plugin.prototypes.clustering import PROTOTYPE_MODELS, Prototypes
from pmam_plugin.prototypes.diagnosis import count_alive, prototype_usage
from pmam_plugin.training.inference import fit_position_norm, store_arrays
from pmam_plugin.training.loop import fit
from pmam_plugin.training.losses import OBJECTIVES
from pmam_plugin.training.masked_prediction import MaskedPrediction, MaskedReconstruction, lora_layers
from pmam_plugin.training.phase import Phase
from pmam_plugin.training.pseudo_labels import PseudoLabeller, clustered_layer

log = logging.getLogger(__name__)

PROTOTYPES = "prototypes.safetensors"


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


def load_pmam_trunk(stage: Stage) -> PmamTrunk:
    """The trunk that a stage of pretraining holds."""
    trunk = load_trunk(stage.folder / TRUNK)
    assert isinstance(trunk, PmamTrunk)
    return trunk


def _common_inputs(run: RunContext) -> dict[str, object]:
    return {"audio": run.audio_fingerprint(TRAINING_SPLITS), "precision": run.config.runtime.precision}


def _fit_norm(run: RunContext, previous: Stage, folder: Path) -> None:
    trunk = load_trunk(previous.folder / TRUNK)
    clips = run.clips()
    fit_position_norm(run.cluster, trunk, clips, range(len(clips)), run.config.seed)
    run.cluster.on_main(partial(save_model, trunk, folder / TRUNK))


def _prototypes_stage(run: RunContext, previous: Stage, number: int) -> Stage:
    inputs = {
        "trunk": previous.id,
        "settings": run.settings["pretrain"]["prototypes"],
        "processes": run.cluster.world,
        **PROTOTYPE_MODELS.plugin_code(run.config.pretrain.prototypes.name),
        **_common_inputs(run),
    }
    if clustered_layer(run.config.pretrain, number) == "pooled":
        inputs["layer"] = "pooled"
    stage = run.stage(f"prototypes-{number}", inputs, partial(_find_prototypes, run, previous, number))
    log.info("  %d of %d prototypes are alive", stage.facts["alive"], len(stage.facts["usage"]))
    return stage


def _find_prototypes(run: RunContext, previous: Stage, number: int, folder: Path) -> Facts:
    """Fit them to the real recordings, if there are any, and store every training clip's pseudo labels."""
    cluster = run.cluster
    clips = run.clips()
    positions = range(len(clips))
    real = [position for position in positions if clips.clips[position].split != "synth"]
    labeller = PseudoLabeller(load_pmam_trunk(previous), run.config.pretrain, number, cluster)
    prototypes = labeller.fit_prototypes(clips, real or positions, run.config.seed)
    cluster.on_main(partial(save_weights, prototypes, folder / PROTOTYPES))
    labels = ShardedArrays(folder, "pseudo")
    store_arrays(cluster, clips, positions, labels, partial(labeller.label, prototypes))
    return cluster.on_main(partial(_measure_usage, labels, len(clips), number, run.folder.logs(folder)))


def _measure_usage(labels: ShardedArrays, clips: int, number: int, logs: Path) -> Facts:
    """Each prototype's share of the frames. A collapse is an error."""
    usage = prototype_usage(labels, clips)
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
    if prototypes and _learns_without_lora(run, previous):
        inputs["backbone"] = "learns"
    # A run that lacks the memory to fine-tune keeps its pretraining when it is given more parts to a batch.
    earlier = dict(inputs)
    inputs.pop("accumulate", None)
    work = partial(_train_masked, run, name, previous, prototypes)
    return run.stage(name, inputs, work, backbone_revision(previous), earlier)


def _learns_without_lora(run: RunContext, start: Stage) -> bool:
    """Whether LoRA is asked for and finds nothing to adapt. Release 0.2.0 left such a backbone frozen."""
    lora = run.config.pretrain.lora
    if not (lora and lora.blocks):
        return False
    trunk = load_pmam_trunk(start)
    return not (trunk.embedding_source or lora_layers(trunk.backbone, lora.blocks))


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
            cluster, clips, range(len(clips)), tokens, lambda batch: trunk.frozen_tokens(batch.audio, adapted_blocks)
        )
        cluster.on_main(complete.touch)
    yield WithArrays(clips, {"tokens": tokens})
    cluster.on_main(complete.unlink)
    cluster.on_main(tokens.delete)
