"""What each phase of training draws: its dataset, and which of its rows go into which step."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from torch.utils.data import Dataset

from pmam_plugin.data.batch import Batch
from pmam_plugin.data.clips import Clips
from pmam_plugin.data.mixtures import WithMixtures
from pmam_plugin.data.sampling import BatchPlan
from pmam_plugin.files import fingerprint
from pmam_plugin.models.network import Trunk
from pmam_plugin.pipeline.context import MIXTURES, RunContext


class Feed(NamedTuple):
    """What a phase trains on."""

    clips: Dataset[Batch]
    plan: BatchPlan


def training_feed(run: RunContext, stage_name: str, trunk: Trunk, clips: Clips, sizes: Mapping[str, int] | int) -> Feed:
    """The one place that decides what a phase draws.

    Args:
        run: The run.
        stage_name: It seeds the order of the batches.
        trunk: What will hear them.
        clips: The training clips, with the labels and stored arrays that the phase needs.
        sizes: Clips in a step on each device: by split, or one number to draw from all splits alike.
    """
    if "embeddings" in clips.arrays and trunk.settings.cnn is None:
        clips = replace(clips, reads_audio=False)
    mixed = _with_mixtures(run, clips)
    by_split = {"all": sizes} if isinstance(sizes, int) else sizes
    positions = {"all": range(len(mixed)), **mixed.positions}
    pools = [(positions[split], size) for split, size in by_split.items()]
    seed = int(fingerprint(run.config.seed, stage_name), 16)
    return Feed(mixed, BatchPlan(pools, seed, run.cluster.rank, run.cluster.world))


def phase_inputs(run: RunContext) -> dict[str, object]:
    """For a phase's fingerprint: what decides its feed and its steps, besides the corpus and its own settings."""
    runtime = run.config.runtime.model_dump(include={"accumulate", "compile", "speedups"}, exclude_defaults=True)
    return {"mixtures": _with_mixtures(run, run.clips()).identity, "processes": run.cluster.world, **runtime}


def _with_mixtures(run: RunContext, clips: Clips) -> WithMixtures:
    return WithMixtures(clips, run.config.mixtures, run.config.seed, run.embedded.get(MIXTURES))
