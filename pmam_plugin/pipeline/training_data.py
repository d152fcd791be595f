"""What each phase of training draws: its dataset, and which of its rows go into which step."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch.utils.data import Dataset

from pmam_plugin.data.batch import Batch
from pmam_plugin.data.clips import Clips
from pmam_plugin.data.crops import Crops, MelScale
from pmam_plugin.data.mixtures import WithMixtures
from pmam_plugin.data.sampling import BatchPlan
from pmam_plugin.files import fingerprint, read_versioned
from pmam_plugin.models.backbones import BACKBONES
from pmam_plugin.models.network import Trunk
from pmam_plugin.models.storage import DESCRIPTION, MODEL_FORMAT
from pmam_plugin.pipeline.context import MIXTURES, RunContext
from pmam_plugin.pipeline.store.stage import Stage
from pmam_plugin.training.masked_prediction import pretraining_pools

ALL = "all"  # the one pool that pretraining crops from


class Feed(NamedTuple):
    """What a phase trains on."""

    clips: Dataset[Batch]
    plan: BatchPlan
    held_out: Sequence[int] = ()  # positions that pretraining chooses its epoch on


def training_feed(
    run: RunContext, stage_name: str, trunk: Trunk, clips: Clips, sizes: Mapping[str, int] | None = None
) -> Feed:
    """The one place that decides what a phase draws.

    Args:
        run: The run.
        stage_name: It seeds the order of the batches.
        trunk: What will be trained on them.
        clips: The training clips, with the labels and stored arrays that the phase needs.
        sizes: In fine-tuning, the clips from each split in a step on each device. Pretraining follows its settings.
    """
    seed = int(fingerprint(run.config.seed, stage_name), 16)
    plan = partial(BatchPlan, seed=seed, rank=run.cluster.rank, world=run.cluster.world)
    if run.config.crops:
        crops = _crops(run, trunk, clips, sizes, seed)
        sizes = sizes or {ALL: run.config.pretrain.batch_size}
        return Feed(crops, plan([(crops.positions[name], size) for name, size in sizes.items()]))
    if "embeddings" in clips.arrays and not trunk.reads_mel:
        clips = replace(clips, reads_audio=False)
    mixed = _with_mixtures(run, clips)
    if sizes is None:
        drawn = pretraining_pools(mixed.positions, run.config.pretrain)
        return Feed(mixed, plan(drawn.pools), drawn.held_out)
    pools = _with_witnesses(mixed.positions, clips)
    return Feed(mixed, plan([(pools[split], size) for split, size in sizes.items()]))


def phase_inputs(run: RunContext) -> dict[str, object]:
    """For a phase's fingerprint: what decides its feed and its steps, besides the corpus and its own settings."""
    runtime = run.config.runtime.model_dump(include={"accumulate", "compile", "speedups"}, exclude_defaults=True)
    inputs = {"mixtures": _with_mixtures(run, run.clips()).identity, "processes": run.cluster.world, **runtime}
    return inputs | {"crops": run.settings["mixtures"]} if run.config.crops else inputs


def backbone_revision(start: Stage) -> int:
    """Of a phase that starts from that stage."""
    (description,) = start.folder.glob(f"*/{DESCRIPTION}")
    return BACKBONES[read_versioned(description, MODEL_FORMAT)["settings"]["backbone"]["name"]].revision


def _crops(run: RunContext, trunk: Trunk, clips: Clips, splits: Collection[str] | None, seed: int) -> Crops:
    """Around the events of those splits, or else from anywhere."""
    positions = _with_witnesses(clips.positions, clips)
    pools: Mapping[str, Sequence[int]] = (
        {name: positions[name] for name in splits} if splits else {ALL: range(len(clips))}
    )
    front_end = copy.deepcopy(trunk.front_end).cpu()
    mel = MelScale(front_end, front_end.per_db, front_end.centres.numpy())
    return Crops(clips, pools, mel, run.config.mixtures, seed, seeks_events=splits is not None)


def _with_witnesses(pools: dict[str, list[int]], clips: Clips) -> dict[str, list[int]]:
    """The few clips in which long recordings' tags were found come up about as often as all other tagged clips."""
    witnesses = [position for position, tags in clips.witnesses.items() if tags.any()]
    if not witnesses:
        return pools
    return pools | {"weak": pools["weak"] + witnesses * (len(pools["weak"]) // len(witnesses) - 1)}


def _with_mixtures(run: RunContext, clips: Clips) -> WithMixtures:
    return WithMixtures(clips, run.config.mixtures, run.config.seed, run.embedded.get(MIXTURES))
