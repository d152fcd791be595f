"""All that comes before training: a run's inputs are read and checked, and its first network is built."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import yaml
from lightning.pytorch.loggers import Logger

from pmam_plugin.audio.cache import release_unused
from pmam_plugin.audio.identity import default_cache_dir
from pmam_plugin.config import Config
from pmam_plugin.config.loading import partner_of, read_yaml
from pmam_plugin.config.migration import CONFIG_FORMAT
from pmam_plugin.corpus.corpus import Corpus
from pmam_plugin.corpus.data_file import DataFile
from pmam_plugin.corpus.duplicates import find_copies
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.corpus.splits import TRAINING_SPLITS, VALIDATION_SPLITS
from pmam_plugin.corpus.summary import describe, describe_copies
from pmam_plugin.data.subsample import cap_unlabelled
from pmam_plugin.errors import InputError, some_of
from pmam_plugin.evaluation.tuning import check_postprocessing
from pmam_plugin.files import CONFIG, MODEL, TRUNK, write_text
from pmam_plugin.models.network import Trunk
from pmam_plugin.models.storage import load_trunk
from pmam_plugin.pipeline.auto_config.derive import Derived, derive_settings, warn_of_classes_out_of_band
from pmam_plugin.pipeline.context import RunContext
from pmam_plugin.pipeline.stages.initial import initial_trunk
from pmam_plugin.pipeline.stages.pretrain import Pretrained
from pmam_plugin.pipeline.store.leakage import (
    DATA_USE,
    DataUse,
    data_use_record,
    finetuning_uses,
    read_data_use,
    without_leaks,
)
from pmam_plugin.pipeline.store.publish import Outcome
from pmam_plugin.pipeline.store.reuse import Reuse
from pmam_plugin.pipeline.store.stage import CHOICES, Facts, RunFolder, Stage
from pmam_plugin.prediction.detector import ClassBand, Detector, model_folder
from pmam_plugin.prototypes.clustering import PROTOTYPE_MODELS
from pmam_plugin.training.cluster.processes import Cluster
from pmam_plugin.training.losses import FINETUNE_LOSSES, OBJECTIVES

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    """What a run starts from."""

    initial: Stage
    pretrained: Pretrained | None  # from `start_from`, or from before these recordings had their labels
    partner: tuple[RunContext, Stage] | None  # a second system, and its initial trunk
    reuse: Reuse
    labeller_use: list[DataUse]  # of the detector that `finetune.self_training_from` names
    leaks: Facts  # by held-out split, the clips that those earlier models have used
    choices: list[Facts]  # the settings that were derived from the data
    bands: dict[str, ClassBand]

    def records(self, run: RunContext, pretrained: Pretrained, *, finetunes: bool) -> Outcome:
        """The trunk, and the records of how it and the model came about."""
        uses = {TRUNK: list(pretrained.data_use)}
        if finetunes:
            uses[MODEL] = [*pretrained.data_use, *self.labeller_use, *finetuning_uses(run)]
            uses[MODEL] += finetuning_uses(self.partner[0]) if self.partner else []
        notes: Facts = {f"{name}/{DATA_USE}": data_use_record(listed) for name, listed in uses.items()}
        if self.choices:
            notes |= {f"{name}/{CHOICES}": self.choices for name in uses}
        results = {
            "choices": self.choices,
            "heard": self.leaks,
            "training_data": run.labelled_fingerprint([*TRAINING_SPLITS, *VALIDATION_SPLITS]),
            "config": run.config.model_dump(mode="json"),
        }
        return Outcome({TRUNK: pretrained.trunk.folder / TRUNK}, results, notes)


@contextmanager
def open_run(
    config: Config, data_file: Path, out: Path, logger: Logger | None = None
) -> Iterator[tuple[RunContext, Setup]]:
    """Find whatever would stop a later stage, and hold the run's folder while the block trains."""
    with Cluster(config.runtime, logger).working() as cluster:
        corpus = cluster.on_main(partial(load_corpus, data_file, config.classes))
        log.info("%s", describe(corpus))
        derived = cluster.on_main(partial(_derive, config, corpus, data_file))
        second = partner_of(config)
        second_derived = cluster.on_main(partial(_derive, second, corpus, data_file)) if second else None
        folder = RunFolder(out, cluster, config.seed)
        with folder.claimed():
            run, initial = _begin(derived, folder)
            partner = _begin(second_derived, folder.for_partner()) if second_derived else None
            choices = cluster.on_main(partial(_record_settings, derived, data_file, out / CONFIG))

            reuse = Reuse(run, initial, config, derived.corpus)
            pretrained = reuse.earlier_pretraining()
            labeller = config.finetune.self_training_from
            labeller_use = read_data_use(model_folder(Path(labeller))) if labeller else []
            earlier_use = [*(pretrained.data_use if pretrained else ()), *labeller_use]
            run, leaks = without_leaks(run, earlier_use)
            bands = {name: ClassBand(*spectrum[:3]) for name, spectrum in derived.spectra.items() if spectrum}
            yield run, Setup(initial, pretrained, partner, reuse, labeller_use, leaks, choices, bands)


def labelled_splits(corpus: Corpus) -> list[str]:
    """The training splits that name a class."""
    return [name for name in corpus.with_role("training") if corpus.splits[name].classes]


def _derive(config: Config, corpus: Corpus, data_file: Path) -> Derived:
    _check_settings(config, corpus, data_file)
    return derive_settings(config, corpus)


def _begin(derived: Derived, folder: RunFolder) -> tuple[RunContext, Stage]:
    """Build the first trunk, convert the audio that it will take, and leave copies of held-out clips out."""
    config = derived.config
    initial = initial_trunk(folder, config, derived.corpus.clip_seconds)
    trunk = load_trunk(initial.folder / TRUNK)
    _check_trunk(config, trunk)
    if trunk.embedding_source != "files":
        warn_of_classes_out_of_band(derived.spectra, trunk.front_end.band)
    corpus = derived.corpus.limited(config.max_clips)
    clip_seconds = trunk.grid.samples / trunk.grid.sample_rate
    corpus = cap_unlabelled(corpus, config.max_unlabelled_hours, clip_seconds, config.seed)
    run = RunContext.open(config, folder, corpus, trunk)
    cache = config.runtime.cache_dir or default_cache_dir()
    run.cluster.on_main(partial(release_unused, cache, folder.path / folder.prefix, run.audio.values()))
    copies = run.cluster.on_main(partial(find_copies, run.corpus, run.audio))
    for note in describe_copies(copies):
        log.warning("%s", note)
    return replace(run, corpus=run.corpus.without(copies)), initial


def _record_settings(derived: Derived, data_file: Path, path: Path) -> list[Facts]:
    """Write what is enough to continue the run, its data included, and return the choices that led to its settings."""
    settings = derived.config.model_dump(mode="json")
    choices = [choice._asdict() for choice in derived.choices]
    earlier: Facts = {}
    with suppress(InputError):  # absent or damaged
        earlier = read_yaml(path)
    # A run that continues from this file finds everything given by hand.
    if all(earlier.get(key) == value for key, value in settings.items() if key != "runtime"):
        choices = earlier.get("choices", choices)
    content = {"format": CONFIG_FORMAT, **settings, **DataFile(data_file).portable(path.parent), "choices": choices}
    write_text(path, yaml.safe_dump(json.loads(json.dumps(content)), sort_keys=False))  # JSON has only plain numbers
    return choices


def _check_settings(config: Config, corpus: Corpus, data_file: Path) -> None:
    """That the settings name parts that exist, and leave something to do with this corpus."""
    _ = FINETUNE_LOSSES[config.finetune.loss]
    _ = OBJECTIVES[config.pretrain.objective]
    _ = PROTOTYPE_MODELS[config.pretrain.prototypes.name]
    check_postprocessing(config.postprocess, corpus.classes)
    if not corpus.with_role("training"):
        raise InputError(f"{data_file}: names no training split (strong, synth, weak or unlabeled).")
    labelled = labelled_splits(corpus)
    # A frozen backbone's features serve `suggest` as they are.
    is_frozen = config.model.architecture == "pmam" and config.model.embed_once
    if not labelled and (config.start_from or not (config.pretrain.iterations or is_frozen)):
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


def _check_trunk(config: Config, trunk: Trunk) -> None:
    """That this trunk can be trained as the settings say."""
    if config.pretrain.cache_frozen and not trunk.has_frozen_tokens:
        raise InputError("pretrain.cache_frozen needs passt, ast or whisper, and model.embed_once=false.")
    if trunk.embedding_source == "files" and any(config.mixtures.per_clip.values()):
        raise InputError("mixtures are new audio, which has no stored embeddings. Name a backbone, or turn them off.")
    if config.crops and trunk.embedding_source:
        raise InputError(
            "crops are new audio, which has no stored embeddings. Set crops=false, or let the backbone run."
        )
