"""A whole run: check the inputs, then do the stages that are not done yet."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import yaml

from pmam_plugin.config import Config
from pmam_plugin.config.migration import CONFIG_FORMAT
from pmam_plugin.corpus.copies import find_copies
from pmam_plugin.corpus.reading import load_corpus
from pmam_plugin.corpus.roles import TRAINING_SPLITS, VALIDATION_SPLITS
from pmam_plugin.corpus.summary import describe, describe_copies
from pmam_plugin.data.excerpting import cap_unlabelled
from pmam_plugin.files import write_text
from pmam_plugin.models.storage import load_model, load_trunk
from pmam_plugin.pipeline.checks import check_settings, check_trunk, labelled_splits
from pmam_plugin.pipeline.context import RunContext
from pmam_plugin.pipeline.deriving import Choice, Derived, derive_settings, describe_choices, warn_of_unheard_classes
from pmam_plugin.pipeline.finetuning import finetune
from pmam_plugin.pipeline.initial import initial_trunk
from pmam_plugin.pipeline.pretraining import Pretrained, pretrain
from pmam_plugin.pipeline.provenance import provenance
from pmam_plugin.pipeline.publishing import publish
from pmam_plugin.pipeline.reporting import REPORT, report
from pmam_plugin.pipeline.scoring import finish_detector
from pmam_plugin.pipeline.stages import CHOICES, CONFIG, MODEL, TRUNK, Facts, RunFolder, Stage
from pmam_plugin.pipeline.storing import embed_once
from pmam_plugin.prediction import Detector, Scorer
from pmam_plugin.training.processes import Cluster

log = logging.getLogger(__name__)


def run(config: Config, data_file: str | Path, out: str | Path, *, pretrain_only: bool = False) -> Facts:
    """Pretrain, fine-tune, tune the post-processing and score. The same call again continues where it stopped.

    Args:
        config: The settings, from `load_config`.
        data_file: A YAML file with the baseline's `data:` block.
        out: The run's folder.
        pretrain_only: Stop once `out/trunk` is there.

    Returns:
        What `out/results.json` holds.

    Example:
        >>> results = run(load_config("small"), "data.yaml", "run")
        >>> results["test"]["sebb"]["psds1"]
    """
    cluster = Cluster(config.runtime)
    corpus = cluster.on_main(partial(load_corpus, Path(data_file), config.classes))
    check_settings(config, corpus, Path(data_file))
    log.info("%s", describe(corpus))
    derived = cluster.on_main(partial(derive_settings, config, corpus))
    if derived.choices:
        log.info("%s", describe_choices(derived.choices))

    folder = RunFolder(Path(out), cluster, config.seed)
    with folder.claimed():
        initial = initial_trunk(folder, derived.config, derived.corpus.clip_seconds)
        context = _prepare(derived, folder, initial)
        return _train_and_publish(
            context, initial, derived.choices, finetunes=bool(labelled_splits(corpus)) and not pretrain_only
        )


def _prepare(derived: Derived, folder: RunFolder, initial: Stage) -> RunContext:
    """Convert the audio, leave copies of held-out clips out, and embed what the backbone is to hear only once."""
    config = derived.config
    trunk = load_trunk(initial.folder / TRUNK)
    check_trunk(config, trunk)
    if trunk.embedding_source != "files":
        warn_of_unheard_classes(derived.spectra, trunk.front_end.band)
    clip_seconds = trunk.grid.samples / trunk.grid.sample_rate
    corpus = cap_unlabelled(
        derived.corpus.limited(config.max_clips), config.max_unlabelled_hours, clip_seconds, config.seed
    )
    run = RunContext.open(config, folder, corpus, trunk)
    copies = run.cluster.on_main(partial(find_copies, corpus, run.audio))
    for note in describe_copies(copies):
        log.warning("%s", note)
    run = replace(run, corpus=corpus.without(copies))
    settings = yaml.safe_dump({"format": CONFIG_FORMAT, **config.model_dump(mode="json")}, sort_keys=False)
    run.cluster.on_main(partial(write_text, folder.path / CONFIG, settings))
    return embed_once(run, initial, trunk) if trunk.embedding_source == "backbone" else run


def _train_and_publish(run: RunContext, initial: Stage, choices: Sequence[Choice], *, finetunes: bool) -> Facts:
    pretrained = Pretrained(initial) if run.config.start_from else pretrain(run, initial)
    outputs = {TRUNK: pretrained.trunk.folder / TRUNK}
    results: Facts = {}
    if finetunes:
        model = finetune(run, pretrained.trunk)
        load = partial(_untuned_detector, run, model)
        scored, results = finish_detector(run, model.id, load, model.facts["model"])
        outputs |= scored
        results["selected"] = model.facts
    results["choices"] = [choice._asdict() for choice in choices]
    if run.config.report:
        page = report(run, pretrained.rounds, outputs.get(MODEL), results)
        outputs[REPORT] = page.folder / REPORT
        results |= page.facts
    results["training_data"] = run.labelled_fingerprint([*TRAINING_SPLITS, *VALIDATION_SPLITS])
    results |= provenance(run)
    results["config"] = run.config.model_dump(mode="json")
    notes = {f"{name}/{CHOICES}": results["choices"] for name in (MODEL, TRUNK) if choices and name in outputs}
    publish(run.folder, outputs, results, notes)
    return results


def _untuned_detector(run: RunContext, model: Stage) -> Detector:
    return Detector([Scorer(load_model(model.folder / MODEL), run.config.decode)])
