"""From a corpus to training clips: converted, mixed, and embedded if the backbone is to hear them only once."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch.utils.data import Dataset

from pmam_plugin.config import Config
from pmam_plugin.corpus.data_file import TRAINING_SPLITS
from pmam_plugin.corpus.reading import Corpus
from pmam_plugin.data.batch import Batch
from pmam_plugin.data.mixtures import WithMixtures
from pmam_plugin.errors import InputError
from pmam_plugin.models.backbones.vit import BlockStack
from pmam_plugin.models.storage import load_trunk
from pmam_plugin.pipeline.loaded_corpus import LoadedCorpus
from pmam_plugin.pipeline.pretraining import TRUNK
from pmam_plugin.pipeline.scoring import validation_splits
from pmam_plugin.pipeline.stages import RunFolder, Stage


def prepare_clips(
    folder: RunFolder, config: Config, corpus: Corpus, initial: Stage
) -> tuple[LoadedCorpus, WithMixtures]:
    trunk, cluster = load_trunk(initial.folder / TRUNK), folder.cluster
    if config.pretrain.cache_frozen and (trunk.embeds or not isinstance(trunk.backbone, BlockStack)):
        raise InputError("pretrain.cache_frozen needs passt, ast or whisper, and model.embed_once=false.")
    if trunk.backbone.reads_files and any(config.mixtures.per_clip.values()):
        raise InputError("mixtures are new audio, which has no stored embeddings. Name a backbone, or turn them off.")
    data = LoadedCorpus.convert(corpus, trunk.backbone, cluster, config.embeddings).without_copies()

    if not trunk.embeds or trunk.backbone.reads_files:
        return data, WithMixtures(data.clips(trunk.grid), config.mixtures, config.seed)

    def embed(name: str, splits: Sequence[str], clips: Dataset[Batch], positions: range, *more_inputs: object) -> Path:
        def work(target: Path) -> None:
            trunk.to(cluster.device).eval()
            data.store(clips, positions, target, "embeddings", lambda batch: trunk.embed(batch.audio))

        inputs = [initial.id, data.audio_fingerprint(splits), config.runtime.precision, cluster.world, *more_inputs]
        return folder.stage(name, inputs, work).folder

    groups = {"embeddings": TRAINING_SPLITS} | {f"{name}-embeddings": (name,) for name in validation_splits(corpus)}
    for name, splits in groups.items():
        plain = data.clips(trunk.grid, splits)
        data = replace(data, embedded={**data.embedded, splits: embed(name, splits, plain, range(len(plain)))})
    clips = WithMixtures(data.clips(trunk.grid), config.mixtures, config.seed)
    if not clips.identity:
        return data, clips
    embedded = embed("mixture-embeddings", TRAINING_SPLITS, clips, range(len(clips.clips), len(clips)), clips.identity)
    return data, replace(clips, embedded=embedded, audible=trunk.settings.cnn is not None)
