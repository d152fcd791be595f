"""A whole run: check the inputs, then do the stages that are not done yet."""

import json
import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import yaml

from pmam_plugin.config import Config
from pmam_plugin.config.loading import read_yaml
from pmam_plugin.config.migration import CONFIG_FORMAT
from pmam_plugin.corpus.data_file import DataFile
from pmam_plugin.corpus.duplicates import find_copies
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.corpus.splits import TRAINING_SPLITS, VALIDATION_SPLITS
from pmam_plugin.corpus.summary import describe, describe_copies
from pmam_plugin.data.subsample import cap_unlabelled
from pmam_plugin.errors import InputError
from pmam_plugin.files import CONFIG, MODEL, TRUNK, write_text
from pmam_plugin.models.network import Trunk
from pmam_plugin.models.storage import load_model, load_trunk
from pmam_plugin.pipeline.auto_config.choices import describe_choices
from pmam_plugin.pipeline.auto_config.derive import Derived, derive_settings, warn_of_classes_out_of_band
from pmam_plugin.pipeline.context import RunContext
from pmam_plugin.pipeline.preflight import check_settings, check_trunk, labelled_splits
from pmam_plugin.pipeline.stages.embeddings import embed_once
from pmam_plugin.pipeline.stages.finetune import finetune
from pmam_plugin.pipeline.stages.initial import initial_trunk
from pmam_plugin.pipeline.stages.pretrain import Pretrained, pretrain
from pmam_plugin.pipeline.stages.report import REPORT, report
from pmam_plugin.pipeline.stages.score import finish_detector
from pmam_plugin.pipeline.store.leakage import (
    DATA_USE,
    DataUse,
    data_use,
    data_use_record,
    finetuning_uses,
    read_data_use,
    without_leaks,
)
from pmam_plugin.pipeline.store.publish import provenance, publish
from pmam_plugin.pipeline.store.reuse import Reuse
from pmam_plugin.pipeline.store.stage import CHOICES, Facts, RunFolder, Stage
from pmam_plugin.prediction import Detector, Scorer
from pmam_plugin.prediction.detector import model_folder
from pmam_plugin.training.cluster.processes import Cluster

log = logging.getLogger(__name__)


class _Inherited(NamedTuple):
    """What was heard by the models that fine-tuning builds on."""

    by_trunk: list[DataUse]
    by_labeller: list[DataUse]

    @classmethod
    def read(cls, config: Config, reused: Stage | None) -> "_Inherited":
        start = reused.folder if reused else config.start_from
        labeller = config.finetune.self_training_from
        return cls(
            read_data_use(start / TRUNK) if start else [],
            read_data_use(model_folder(Path(labeller))) if labeller else [],
        )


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
    with Cluster(config.runtime).working() as cluster:
        derived = cluster.on_main(partial(_read_and_derive, config, Path(data_file)))
        folder = RunFolder(Path(out), cluster, config.seed)
        with folder.claimed():
            initial = initial_trunk(folder, derived.config, derived.corpus.clip_seconds)
            trunk = load_trunk(initial.folder / TRUNK)
            context = _open(derived, folder, trunk)
            choices = cluster.on_main(partial(_record_settings, derived, Path(data_file), folder.path / CONFIG))
            reuse = Reuse(context, initial, config, derived.corpus)
            reused = reuse.earlier_trunk()
            ready = initial if config.start_from else reused
            inherited = _Inherited.read(config, reused)
            context, overlap = without_leaks(context, [*inherited.by_trunk, *inherited.by_labeller])
            finetunes = bool(labelled_splits(context.corpus)) and not pretrain_only
            if trunk.embedding_source == "backbone" and (finetunes or not ready):
                context = embed_once(context, initial, trunk)
            del trunk  # each stage loads its own
            results = {"choices": choices, "heard": overlap}
            pretrained = Pretrained(ready) if ready else pretrain(context, initial)
            if pretrained.trunk not in (initial, ready):
                heard = data_use(context, "unlabelled", TRAINING_SPLITS)
                reuse.remember(pretrained.trunk, heard)
                inherited = inherited._replace(by_trunk=[heard])
            return _finetune_and_publish(context, pretrained, inherited, results, finetunes=finetunes)


def _read_and_derive(config: Config, data_file: Path) -> Derived:
    corpus = load_corpus(data_file, config.classes)
    check_settings(config, corpus, data_file)
    log.info("%s", describe(corpus))
    derived = derive_settings(config, corpus)
    if derived.choices:
        log.info("%s", describe_choices(derived.choices))
    return derived


def _open(derived: Derived, folder: RunFolder, trunk: Trunk) -> RunContext:
    """Convert the audio that the run will use, and leave copies of held-out clips out."""
    config = derived.config
    check_trunk(config, trunk)
    if trunk.embedding_source != "files":
        warn_of_classes_out_of_band(derived.spectra, trunk.front_end.band)
    corpus = derived.corpus.limited(config.max_clips)
    clip_seconds = trunk.grid.samples / trunk.grid.sample_rate
    corpus = cap_unlabelled(corpus, config.max_unlabelled_hours, clip_seconds, config.seed)
    run = RunContext.open(config, folder, corpus, trunk)
    copies = run.cluster.on_main(partial(find_copies, run.corpus, run.audio))
    for note in describe_copies(copies):
        log.warning("%s", note)
    return replace(run, corpus=run.corpus.without(copies))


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
    content = {"format": CONFIG_FORMAT, **settings, **DataFile(data_file).portable(), "choices": choices}
    write_text(path, yaml.safe_dump(json.loads(json.dumps(content)), sort_keys=False))  # JSON has only plain numbers
    return choices


def _finetune_and_publish(
    run: RunContext, pretrained: Pretrained, inherited: _Inherited, results: Facts, *, finetunes: bool
) -> Facts:
    outputs = {TRUNK: pretrained.trunk.folder / TRUNK}
    heard = {TRUNK: inherited.by_trunk}
    if finetunes:
        model = finetune(run, pretrained.trunk)
        finished = finish_detector(run, model.id, partial(_untuned_detector, run, model), model.facts["model"])
        outputs |= finished.outputs
        results = finished.results | {"selected": model.facts} | results
        heard[MODEL] = [*inherited.by_trunk, *inherited.by_labeller, *finetuning_uses(run)]
    if run.config.report:
        page = report(run, pretrained.rounds, outputs.get(MODEL), results)
        outputs[REPORT] = page.folder / REPORT
        results = results | page.facts
    results = results | {
        "training_data": run.labelled_fingerprint([*TRAINING_SPLITS, *VALIDATION_SPLITS]),
        **provenance(run),
        "config": run.config.model_dump(mode="json"),
    }
    notes: Facts = {f"{name}/{DATA_USE}": data_use_record(hearings) for name, hearings in heard.items()}
    if results["choices"]:
        notes |= {f"{name}/{CHOICES}": results["choices"] for name in heard}
    publish(run.folder, outputs, results, notes)
    return results


def _untuned_detector(run: RunContext, model: Stage) -> Detector:
    return Detector([Scorer(load_model(model.folder / MODEL), run.config.decode)])
