"""Validating a model, tuning its post-processing, and scoring the test splits."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from pmam_plugin.config import Config
from pmam_plugin.config.decoding_settings import DecodeSettings
from pmam_plugin.config.migration import CONFIG_FORMAT
from pmam_plugin.corpus.corpus import Corpus
from pmam_plugin.corpus.splits import TRAINING_SPLITS, kind_of
from pmam_plugin.evaluation.assessment import assess
from pmam_plugin.evaluation.metrics.challenge import stock_metrics
from pmam_plugin.evaluation.metrics.maestro import maestro_metrics
from pmam_plugin.evaluation.metrics.summary import event_map, file_metrics, psds, score_metrics
from pmam_plugin.evaluation.postprocess import POSTPROCESSORS, Filter, Postprocessing
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.score_files import write_score_folder
from pmam_plugin.evaluation.scores import Scores, average
from pmam_plugin.evaluation.selection import Criterion
from pmam_plugin.evaluation.tuning import (
    candidates_by_class,
    choose_weights,
    tune_filters,
    tune_thresholds,
    untuned_filters,
)
from pmam_plugin.files import MODEL
from pmam_plugin.models.macs import count_macs
from pmam_plugin.models.storage import load_model
from pmam_plugin.pipeline.context import RunContext
from pmam_plugin.pipeline.store.publish import Outcome
from pmam_plugin.pipeline.store.stage import Facts, Stage
from pmam_plugin.prediction import Detector, Scorer
from pmam_plugin.prediction.detector import ClassBand
from pmam_plugin.prediction.streams import filter_recordings

log = logging.getLogger(__name__)
Item = TypeVar("Item")

SCORES = "scores"
REFERENCE = "reference"
TUNING_SPLIT = "synth_val"
TUNING = "tuning.json"  # in a model's folder: the settings that its post-processing was chosen with
REVISION = 2  # of the stages that tune and test


class _Tuned(NamedTuple):
    postprocessing: Postprocessing
    figures: dict[str, float]  # on validation; empty without it

    @property
    def score(self) -> float:
        return self.figures.get("score", 0)


class Trained(NamedTuple):
    """The stage that holds a fine-tuned network, and how its output is decoded."""

    stage: Stage
    decode: DecodeSettings


class _Candidate(NamedTuple):
    detector: Detector
    by_member: Sequence[Mapping[str, Scores]]  # raw, on validation; empty without it


def score_split(run: RunContext, detector: Detector, split: str) -> dict[str, Scores]:
    """Raw scores for a whole split, by clip. The processes share the work, and each gets all of the result."""
    return _combined(_scores_by_member(run, detector, split), detector.weights)


def _scores_by_member(run: RunContext, detector: Detector, split: str) -> list[dict[str, Scores]]:
    whole = run.corpus.splits[split]
    run = replace(run, corpus=replace(run.corpus, splits={split: whole}))  # another sample rate converts no more
    by_member = []
    for member in detector.members:
        scores = run.cluster.in_order(_score_share(run.suited_to(member.model.trunk), member, split))
        by_member.append(dict(zip((recording.id for recording in whole.recordings), scores, strict=True)))
    return by_member


def _combined(by_member: Sequence[Mapping[str, Scores]], weights: Sequence[float] | None) -> dict[str, Scores]:
    return {clip: average([scores[clip] for scores in by_member], weights) for clip in sorted(by_member[0])}


def _score_share(run: RunContext, scorer: Scorer, split: str) -> list[Scores]:
    cluster, recordings = run.cluster, run.corpus.splits[split].recordings
    scorer = replace(
        scorer, model=cluster.place(scorer.model), precision=cluster.precision, batch_size=cluster.inference_batch
    )
    rows = cluster.share_of(range(len(recordings)))
    streams = (run.audio[recordings[row].path].blocks() for row in cluster.progress(rows, f"scoring {split}"))
    stored = run.whole_embeddings(split)
    embeddings = (stored.read([row])[0].numpy() for row in rows) if stored else None
    return list(scorer.score_streams(streams, embeddings))


def deferred_validation_score(run: RunContext, detector: Detector) -> Callable[[], float]:
    """Run the detector now, and return a function that works out its score with no network and no other process.

    That is the selection score on synth_val after each class's first filter, plus mpAUC if some of MAESTRO is held out.
    """
    raw = {name: score_split(run, detector, name) for name in run.corpus.validation_splits}
    return partial(_validation_metric, run, raw)


def _validation_metric(run: RunContext, raw: Mapping[str, Mapping[str, Scores]]) -> float:
    total = 0.0
    for name, raw_scores in raw.items():
        scores = filter_recordings(raw_scores, _validation_filters(run))
        reference = Reference.of_split(run.corpus.splits[name])
        if kind_of(name).is_maestro:
            total += maestro_metrics(scores, reference).get("mpauc", 0)
        else:
            total += _criterion(run).score(scores, reference)
    return total


def validation_inputs(run: RunContext) -> Facts:
    """What the validation score depends on besides the model and the data. It is empty for the published selection."""
    filters = _validation_filters(run)
    if _criterion(run).psds1_alone and all(chosen == Filter.checked("median") for chosen in filters.values()):
        return {}
    code = POSTPROCESSORS.plugin_code(*(chosen.method for chosen in filters.values()))
    return {"selection": _criterion(run).name, "validation_filters": filters, **code}


def _criterion(run: RunContext) -> Criterion:
    return Criterion.of(run.config.selection, run.corpus.classes)


def _validation_filters(run: RunContext) -> dict[str, Filter]:
    method = "median" if "median" in run.config.postprocess else next(iter(run.config.postprocess))
    settings = run.config.postprocess[method]
    if _criterion(run).psds1_alone:  # DESED's classes share one filter, whatever lengths the test gives them
        settings = settings.model_copy(update={"fixed": {}})
    return untuned_filters(method, settings, run.corpus.classes, run.corpus.maestro_only)


def score_models(run: RunContext, models: Sequence[Trained], bands: Mapping[str, ClassBand]) -> Outcome:
    """Tune the post-processing of the networks that fine-tuning selected, and test them as one detector."""

    def load() -> Detector:
        return Detector([Scorer(load_model(stage.folder / MODEL), decode) for stage, decode in models], bands=bands)

    if len(models) > 1:  # what was embedded came from the first one's backbone
        run = replace(run, embedded={})
    source = [(stage.id, decode.model_dump()) for stage, decode in models]
    selected = models[0].stage.facts
    return tune_and_test(run, source, load, selected["model"]) | Outcome(results={"selected": selected})


def tune_and_test(run: RunContext, source: object, load: Callable[[], Detector], role: str = "teacher") -> Outcome:
    """Tune a detector's post-processing, and test it.

    Args:
        run: The run.
        source: Identifies the detector that `load` gives, in values that JSON can hold.
        load: Is called only if the tuning has not been done yet.
        role: teacher or student, for the names of the stock recipe's figures.
    """
    test_splits = list(run.corpus.with_role("test"))
    tested = any(_can_be_assessed(run.corpus, name) for name in test_splits)
    inputs = {
        "model": source,
        "postprocess": [(method, settings.model_dump()) for method, settings in run.config.postprocess.items()],
        "selection": run.config.selection.model_dump(),
        "tested": tested,
        **POSTPROCESSORS.plugin_code(*run.config.postprocess),
    }
    tuned = run.stage("detector", inputs, partial(_tune_detector, run, load, tested), REVISION)
    model = tuned.folder / MODEL
    outcome = Outcome({MODEL: model}, tuned.facts, {f"{MODEL}/{TUNING}": _tuning_settings(run.config)})
    if not test_splits:
        return outcome
    inputs = {"detector": tuned.id, "data": run.labelled_fingerprint(test_splits)}
    return scored(run.stage("test", inputs, partial(_test_detector, run, model, test_splits, role), REVISION)) | outcome


def scored(stage: Stage) -> Outcome:
    """The folders that `score_splits` wrote in a stage, and its metrics."""
    folders = {name: stage.folder / name for name in (SCORES, REFERENCE) if (stage.folder / name).exists()}
    return Outcome(folders, stage.facts)


def _tuning_settings(config: Config) -> Facts:
    return {"format": CONFIG_FORMAT, **config.model_dump(mode="json", include={"postprocess", "selection"})}


def _tune_detector(run: RunContext, load: Callable[[], Detector], tested: bool, folder: Path) -> Facts:
    detector = replace(load(), channel=run.corpus.channel)
    candidates = [_Candidate(detector, [])]
    if TUNING_SPLIT in run.corpus.validation_splits:
        detectors = [detector]
        if run.config.selection.try_without_clip_score:
            detectors.insert(0, _without_clip_score(detector))
        candidates = [_Candidate(one, _scores_by_member(run, one, TUNING_SPLIT)) for one in detectors]
    return run.cluster.on_main(partial(_tune_and_save, run, candidates, tested, folder))


def _without_clip_score(detector: Detector) -> Detector:
    ignoring = {"clip_score": "ignore"}
    members = [replace(member, decode=member.decode.model_copy(update=ignoring)) for member in detector.members]
    return replace(detector, members=members)


def _weighed(run: RunContext, candidate: _Candidate) -> tuple[Detector, dict[str, Scores]]:
    """The detector with its members' weights and without those that get none, and its raw validation scores."""
    detector, by_member = candidate
    kind = run.config.selection.ensemble
    if len(detector.members) == 1 or kind == "mean" or (kind == "auto" and _criterion(run).psds1_alone):
        return detector, _combined(by_member, None) if by_member else {}
    if not by_member:
        return replace(detector, weights=[1 / len(detector.members)] * len(detector.members)), {}

    def judge(weights: Sequence[float]) -> float:
        return _validation_metric(run, {TUNING_SPLIT: _combined(*_with_weight(by_member, weights))})

    weights = choose_weights(len(by_member), judge)
    log.info("  The networks' scores are multiplied with the powers %s.", ", ".join(f"{one:.2f}" for one in weights))
    members, kept = _with_weight(detector.members, weights)
    return replace(detector, members=members, weights=kept), _combined(*_with_weight(by_member, weights))


def _with_weight(items: Sequence[Item], weights: Sequence[float]) -> tuple[list[Item], list[float]]:
    return list(itertools.compress(items, weights)), list(filter(None, weights))


def _tune_methods(run: RunContext, raw: Mapping[str, Scores]) -> dict[str, _Tuned]:
    """The default method comes first. It is the last one listed, unless another validates clearly better."""
    methods = list(run.config.postprocess)[::-1]
    tuned = {method: _tune(run, method, raw) for method in run.cluster.progress(methods, "tuning post-processing")}
    default = methods[_criterion(run).choose([tuned[method].score for method in methods])]
    return {default: tuned[default]} | tuned


def _tune_and_save(run: RunContext, candidates: Sequence[_Candidate], tested: bool, folder: Path) -> Facts:
    weighed = [_weighed(run, candidate) for candidate in candidates]
    by_candidate = [_tune_methods(run, raw) for _, raw in weighed]
    chosen = _criterion(run).choose([next(iter(tuned.values())).score for tuned in by_candidate])
    detector, raw = weighed[chosen]
    tuned = by_candidate[chosen]
    detector = replace(detector, postprocessing={method: one.postprocessing for method, one in tuned.items()})
    members = detector.members
    detector.save(folder / MODEL)
    facts = {
        "default_method": next(iter(tuned)),
        "clip_score": members[0].decode.clip_score,
        "weights": detector.weights,
        "selection": _criterion(run).name,
        "validation": {method: one.figures for method, one in tuned.items() if one.figures},
        "parameters": sum(parameter.numel() for member in members for parameter in member.model.parameters()),
        "macs": sum(count_macs(member.model.cpu()) for member in members),
    }
    if raw and not tested:
        facts["assessment"] = _assess(run.corpus, detector, TUNING_SPLIT, raw)
    return facts


def _tune(run: RunContext, method: str, raw: Mapping[str, Scores]) -> _Tuned:
    corpus, settings = run.corpus, run.config.postprocess[method]
    selection = run.config.selection
    thresholds = dict.fromkeys(corpus.classes, selection.threshold)
    if not raw:
        filters = untuned_filters(method, settings, corpus.classes, corpus.maestro_only)
        return _Tuned(Postprocessing(filters, thresholds), {})
    reference = Reference.of_split(corpus.splits[TUNING_SPLIT])
    candidates = candidates_by_class(method, settings, corpus.classes, corpus.maestro_only)
    filters = tune_filters(candidates, raw, reference, _criterion(run))
    scores = filter_recordings(raw, filters)
    figures = {
        "score": _criterion(run).score(scores, reference),
        "event_map": event_map(scores, reference),
        "psds1": psds(scores, reference).value,
    }
    thresholds |= tune_thresholds(scores, reference, selection.threshold, selection.threshold_weight)
    return _Tuned(Postprocessing(filters, thresholds), figures)


def _test_detector(run: RunContext, model: Path, splits: Sequence[str], role: str, folder: Path) -> Facts:
    return score_splits(run, Detector.load(model, run.cluster.device), splits, folder, role)


def score_splits(
    run: RunContext, detector: Detector, splits: Sequence[str], folder: Path, role: str = "teacher"
) -> Facts:
    """Write the scores and their reference under `folder`, and return the metrics by split and method."""
    raw = {name: score_split(run, detector, name) for name in run.present(splits)}
    return run.cluster.on_main(partial(_measure, run.corpus, detector, raw, folder, role))


def _measure(
    corpus: Corpus, detector: Detector, raw: Mapping[str, dict[str, Scores]], folder: Path, role: str
) -> Facts:
    references = {name: Reference.of_split(corpus.splits[name]) for name in raw}
    for name, scores in raw.items():
        write_score_folder(_split_folder(folder / SCORES, name) / "raw", scores)
        if kind_of(name).labelling == "strong" and not kind_of(name).is_maestro:
            references[name].write(_split_folder(folder / REFERENCE, name))
    results: Facts = defaultdict(dict)
    for method, chosen in detector.postprocessing.items():
        processed = {name: filter_recordings(scores, chosen.filters) for name, scores in raw.items()}
        for name, scores in processed.items():
            write_score_folder(_split_folder(folder / SCORES, name) / method, scores)
            if kind_of(name).is_maestro:
                results[name][method] = maestro_metrics(scores, references[name])
            elif references[name].classes:
                results[name][method] = score_metrics(scores, references[name], chosen.thresholds)
                results[name][method] |= file_metrics(raw[name], references[name])
        if "test" in results and "maestro_test" in results:
            both = processed["test"] | processed["maestro_test"]
            results["stock"][method] = stock_metrics(both, references["test"], references["maestro_test"], role)
    if assessable := [name for name in raw if _can_be_assessed(corpus, name)]:
        results["assessment"] = _assess(corpus, detector, assessable[0], raw[assessable[0]])
    return dict(results)


def _split_folder(folder: Path, split: str) -> Path:
    return folder / {"test": "", "eval": "", "maestro_test": "maestro"}.get(split, split)


def _can_be_assessed(corpus: Corpus, split: str) -> bool:
    return not kind_of(split).is_maestro and bool(Reference.of_split(corpus.splits[split]).classes)


def _assess(corpus: Corpus, detector: Detector, split: str, raw: Mapping[str, Scores]) -> Facts:
    """Under the post-processing and thresholds that `predict` uses."""
    method = next(iter(detector.postprocessing))
    chosen = detector.chosen(method)
    thresholds = {name: chosen.thresholds[name] for name in corpus.classes if name not in corpus.maestro_only}
    training = [
        recording for name in TRAINING_SPLITS if name in corpus.splits for recording in corpus.splits[name].recordings
    ]
    scores = filter_recordings(raw, chosen.filters)
    assessment = assess(scores, Reference.of_split(corpus.splits[split]), thresholds, training)
    if split == TUNING_SPLIT:
        assessment["verdicts"].append("These are the clips that the model was chosen on, so the figures flatter it.")
    return {"split": split, "method": method, **assessment}
