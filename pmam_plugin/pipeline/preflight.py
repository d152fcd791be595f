"""Finding, before any training, what would otherwise stop a later stage."""

import logging
from pathlib import Path

from pmam_plugin.config import Config
from pmam_plugin.corpus.corpus import Corpus
from pmam_plugin.errors import InputError, some_of
from pmam_plugin.evaluation.tuning import check_postprocessing
from pmam_plugin.models.network import Trunk
from pmam_plugin.prediction import Detector
from pmam_plugin.prototypes.clustering import PROTOTYPE_MODELS
from pmam_plugin.training.losses import OBJECTIVES

log = logging.getLogger(__name__)


def labelled_splits(corpus: Corpus) -> list[str]:
    """The training splits that name a class."""
    return [name for name in corpus.with_role("training") if corpus.splits[name].classes]


def check_settings(config: Config, corpus: Corpus, data_file: Path) -> None:
    """That the settings name parts that exist, and leave something to do with this corpus."""
    _ = OBJECTIVES[config.pretrain.objective]
    _ = PROTOTYPE_MODELS[config.pretrain.prototypes.name]
    check_postprocessing(config.postprocess, corpus.classes)
    if not corpus.with_role("training"):
        raise InputError(f"{data_file}: names no training split (strong, synth, weak or unlabeled).")
    labelled = labelled_splits(corpus)
    if not labelled and (config.start_from or not config.pretrain.iterations):
        raise InputError(f"{data_file}: has no training labels, and pretraining is off, so there is nothing to do.")
    if labelled and not any(getattr(config.finetune.batch, name) for name in labelled):
        raise InputError(f"finetune.batch takes no clips from the labelled splits ({', '.join(labelled)}).")
    if config.finetune.self_training_from:
        _check_labeller(Path(config.finetune.self_training_from), corpus)
    if not labelled:
        log.warning("With no training labels, the run ends after pretraining.")
    elif not corpus.validation_splits:
        log.warning("With no synth_val events, the last epoch is kept and post-processing is not tuned.")


def _check_labeller(path: Path, corpus: Corpus) -> None:
    known = Detector.load(path, "cpu").classes
    if lacking := [name for name in corpus.classes if name not in known]:
        raise InputError(f"{path}: cannot label this corpus for self-training, as it does not know {some_of(lacking)}.")


def check_trunk(config: Config, trunk: Trunk) -> None:
    """That this trunk can be trained as the settings say."""
    if config.pretrain.cache_frozen and not trunk.has_frozen_tokens:
        raise InputError("pretrain.cache_frozen needs passt, ast or whisper, and model.embed_once=false.")
    if trunk.embedding_source == "files" and any(config.mixtures.per_clip.values()):
        raise InputError("mixtures are new audio, which has no stored embeddings. Name a backbone, or turn them off.")
    if config.crops and trunk.embedding_source:
        raise InputError(
            "crops are new audio, which has no stored embeddings. Set crops=false, or let the backbone run."
        )
