"""What each phase of training draws: its dataset, and which of its rows go into which step."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch.utils.data import Dataset

from pmam_plugin.data.batch import Batch
from pmam_plugin.data.clips import Clips
from pmam_plugin.data.mixtures import WithMixtures
from pmam_plugin.data.sampling import BatchPlan
from pmam_plugin.files import fingerprint, read_versioned
from pmam_plugin.models.network import Trunk
from pmam_plugin.models.storage import DESCRIPTION, MODEL_FORMAT
from pmam_plugin.pipeline.context import MIXTURES, RunContext
from pmam_plugin.pipeline.stages import Stage
from pmam_plugin.training.pretraining_pools import pretraining_pools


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
        trunk: What will hear them.
        clips: The training clips, with the labels and stored arrays that the phase needs.
        sizes: In fine-tuning, the clips from each split in a step on each device. Pretraining follows its settings.
    """
    if "embeddings" in clips.arrays and not trunk.reads_mel:
        clips = replace(clips, reads_audio=False)
    mixed = _with_mixtures(run, clips)
    held_out: Sequence[int] = ()
    if sizes is None:
        pools, held_out = pretraining_pools(mixed.positions, run.config.pretrain)
    else:
        pools = [(_pool(mixed, split), size) for split, size in sizes.items()]
    seed = int(fingerprint(run.config.seed, stage_name), 16)
    return Feed(mixed, BatchPlan(pools, seed, run.cluster.rank, run.cluster.world), held_out)


def phase_inputs(run: RunContext) -> dict[str, object]:
    """For a phase's fingerprint: what decides its feed and its steps, besides the corpus and its own settings."""
    runtime = run.config.runtime.model_dump(include={"accumulate", "compile", "speedups"}, exclude_defaults=True)
    return {"mixtures": _with_mixtures(run, run.clips()).identity, "processes": run.cluster.world, **runtime}


def backbone_revision(start: Stage) -> int:
    """Of a phase that starts from that stage. Unlike in format 1, PaSST's last norm learns with its top blocks."""
    (description,) = start.folder.glob(f"*/{DESCRIPTION}")
    return int(read_versioned(description, MODEL_FORMAT)["settings"]["backbone"]["name"] == "passt")


def _pool(mixed: WithMixtures, split: str) -> list[int]:
    """The few clips in which long recordings' tags were found come up about as often as all other tagged clips."""
    pool = mixed.positions[split]
    witnesses = [position for position, tags in mixed.clips.witnesses.items() if tags.any()]
    if split != "weak" or not witnesses:
        return pool
    return pool + witnesses * (len(pool) // len(witnesses) - 1)


def _with_mixtures(run: RunContext, clips: Clips) -> WithMixtures:
    return WithMixtures(clips, run.config.mixtures, run.config.seed, run.embedded.get(MIXTURES))
