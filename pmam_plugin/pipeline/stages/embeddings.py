"""The stages that store a frozen backbone's embeddings."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from torch.utils.data import Dataset

from pmam_plugin.corpus.splits import TRAINING_SPLITS
from pmam_plugin.data.batch import Batch
from pmam_plugin.data.clip_arrays import ShardedArrays
from pmam_plugin.data.mixtures import WithMixtures
from pmam_plugin.files import TRUNK
from pmam_plugin.models.network import Trunk
from pmam_plugin.models.storage import load_trunk
from pmam_plugin.pipeline.context import MIXTURES, RunContext
from pmam_plugin.pipeline.store.stage import Stage
from pmam_plugin.training.inference import store_arrays


def embed_once(run: RunContext, initial: Stage) -> RunContext:
    """The context with a frozen backbone's output for every training clip, validation clip and mixture."""
    trunk = load_trunk(initial.folder / TRUNK)
    if trunk.embedding_source != "backbone":
        return run
    groups = {"embeddings": TRAINING_SPLITS} | {f"{name}-embeddings": (name,) for name in run.corpus.validation_splits}
    common = [run.config.runtime.precision, run.cluster.world]
    stages: dict[tuple[str, ...], Stage] = {}
    for name, splits in groups.items():
        clips = run.clips(splits)
        inputs: list[object] = [initial.id, run.audio_fingerprint(splits), *common]
        stages[splits] = run.stage(name, inputs, partial(_embed, run, trunk, clips, range(len(clips))))
    mixed = WithMixtures(run.clips(), run.config.mixtures, run.config.seed)
    if mixed.identity:
        inputs = [initial.id, run.audio_fingerprint(TRAINING_SPLITS), *common, mixed.identity]
        work = partial(_embed, run, trunk, mixed, range(len(mixed.clips), len(mixed)))
        stages[MIXTURES] = run.stage("mixture-embeddings", inputs, work)
    return replace(run, embedded={key: ShardedArrays(stage.folder, "embeddings") for key, stage in stages.items()})


def _embed(run: RunContext, trunk: Trunk, clips: Dataset[Batch], positions: range, folder: Path) -> None:
    trunk.to(run.cluster.device).eval()
    store_arrays(
        run.cluster, clips, positions, ShardedArrays(folder, "embeddings"), lambda batch: trunk.embed(batch.audio)
    )
