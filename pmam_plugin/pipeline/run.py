"""A whole run: check the inputs, then do the stages that are not done yet."""

import importlib.metadata
import logging
import platform
from pathlib import Path

import yaml

from pmam_plugin.config import Config
from pmam_plugin.corpus.data_file import TRAINING_SPLITS
from pmam_plugin.corpus.reading import Corpus, load_corpus
from pmam_plugin.corpus.summary import describe
from pmam_plugin.errors import InputError
from pmam_plugin.evaluation.postprocess import Filter
from pmam_plugin.evaluation.tuning import candidate_filters
from pmam_plugin.files import content_fingerprint, write_text
from pmam_plugin.models.building import build_trunk
from pmam_plugin.models.storage import DESCRIPTION, load_model, load_trunk, save_model
from pmam_plugin.pipeline.finetuning import Finetuning
from pmam_plugin.pipeline.preparing import prepare_clips
from pmam_plugin.pipeline.pretraining import TRUNK, Pretraining
from pmam_plugin.pipeline.reporting import REPORT, report
from pmam_plugin.pipeline.scoring import MODEL, VALIDATION_SPLITS, finish_detector, validation_splits
from pmam_plugin.pipeline.stages import Facts, RunFolder, Stage
from pmam_plugin.prediction import Detector, Scorer
from pmam_plugin.prototypes.clustering import PROTOTYPE_MODELS
from pmam_plugin.training.losses import OBJECTIVES
from pmam_plugin.training.processes import Cluster
from pmam_plugin.version import __version__

log = logging.getLogger(__name__)


def run(config: Config, data_file: str | Path, out: str | Path, *, pretrain_only: bool = False) -> Facts:
    """Train and score in the folder `out`, and return what its results.json holds."""
    cluster = Cluster(config.runtime)
    corpus = cluster.on_main(lambda: load_corpus(Path(data_file), config.classes))
    _check_fit(config, corpus, Path(data_file))
    log.info("%s", describe(corpus))
    corpus = corpus.limited(config.max_clips)

    folder, settings = RunFolder(Path(out), cluster, config.seed), config.model_dump(mode="json")
    with folder.claimed():
        trunk = _initial_trunk(folder, config, corpus)
        data, clips = prepare_clips(folder, config, corpus, trunk)
        cluster.on_main(lambda: write_text(folder.path / "config.yaml", yaml.safe_dump(settings, sort_keys=False)))
        pretraining = Pretraining(folder, config, data, clips)
        if not config.start_from:
            trunk = pretraining(trunk)
        outputs: dict[str, Path] = {}
        results: Facts = {}
        if _labelled_splits(corpus) and not pretrain_only:
            model = Finetuning(folder, config, data, clips)(trunk)

            def load() -> Detector:
                return Detector([Scorer(load_model(model.folder / MODEL), config.decode)])

            outputs, results = finish_detector(folder, config, data, model.id, load, model.facts["model"])
            results["selected"] = model.facts
        outputs[TRUNK] = trunk.folder / TRUNK
        if config.report:
            page = report(pretraining, outputs.get(MODEL), results)
            outputs[REPORT], results = page.folder / REPORT, results | page.facts
        results["training_data"] = data.labelled_fingerprint([*TRAINING_SPLITS, *VALIDATION_SPLITS])
        results |= {**provenance(folder, data.corpus), "config": settings}
        folder.publish(outputs, results)
    return results


def _labelled_splits(corpus: Corpus) -> list[str]:
    return [name for name in TRAINING_SPLITS if name in corpus.splits and corpus.splits[name].classes]


def _check_fit(config: Config, corpus: Corpus, data_file: Path) -> None:
    """Find now what would otherwise stop a later stage."""
    _ = OBJECTIVES[config.pretrain.objective], PROTOTYPE_MODELS[config.pretrain.prototypes.name]
    for method, settings in config.postprocess.items():
        candidate_filters(method, settings.grid)
        for parameters in settings.fixed.values():
            Filter.checked(method, parameters)
    if not corpus.splits.keys() & set(TRAINING_SPLITS):
        raise InputError(f"{data_file}: names no training split (strong, synth, weak or unlabeled).")
    labelled = _labelled_splits(corpus)
    if not labelled and (config.start_from or not config.pretrain.iterations):
        raise InputError(f"{data_file}: has no training labels, and pretraining is off, so there is nothing to do.")
    if labelled and not any(getattr(config.finetune.batch, name) for name in labelled):
        raise InputError(f"finetune.batch takes no clips from the labelled splits ({', '.join(labelled)}).")
    if not labelled:
        log.warning("With no training labels, the run ends after pretraining.")
    elif not validation_splits(corpus):
        log.warning("With no synth_val events, the last epoch is kept and post-processing is not tuned.")


def _initial_trunk(folder: RunFolder, config: Config, corpus: Corpus) -> Stage:
    source = config.start_from / TRUNK if config.start_from else None
    if source and not (source / DESCRIPTION).exists():
        raise InputError(f"{config.start_from}: not a finished run; it has no {TRUNK} folder.")

    def save(target: Path) -> None:
        trunk = load_trunk(source) if source else build_trunk(config.model, corpus.clip_seconds)
        if trunk.clip_seconds != corpus.clip_seconds:
            raise InputError(f"{config.start_from}: was pretrained with audio_max_len {trunk.clip_seconds:g}.")
        save_model(trunk, target / TRUNK)

    settings = config.model.model_dump()
    for group in (settings["backbone"], settings["backbone"]["options"]):
        for key, value in group.items():
            if key.endswith("weights") and value and Path(value).exists():  # a file counts by its content
                group[key] = content_fingerprint(Path(value))
    inputs = {"model": content_fingerprint(source) if source else settings, "clip_seconds": float(corpus.clip_seconds)}
    return folder.stage("initial", inputs, lambda target: folder.cluster.on_main(lambda: save(target)))


def provenance(folder: RunFolder, corpus: Corpus) -> Facts:
    libraries = ("torch", "lightning", "numpy", "sed_scores_eval")
    return {
        "classes": list(corpus.classes),
        "coverage": {
            name: {"used": len(split.recordings), "listed": split.listed, "missing": list(split.missing)}
            for name, split in corpus.splits.items()
        },
        "prototypes": [stage.facts for stage in folder.finished if stage.name.startswith("prototypes")],
        "timings": {stage.name: round(stage.seconds, 1) for stage in folder.finished},
        "stages": [stage.id for stage in folder.finished],
        "hardware": {**folder.cluster.hardware, "precision": folder.cluster.precision},
        "versions": {
            "pmam_plugin": __version__,
            "python": platform.python_version(),
            **{name: importlib.metadata.version(name) for name in libraries},
        },
    }
