"""Runs and score folders, checked to be comparable, scored alike and grouped into systems."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pmam_plugin.config.common import flattened
from pmam_plugin.errors import InputError, some_of
from pmam_plugin.evaluation.metrics.bootstrap import Resampled, draw_resamples, resampled_metrics
from pmam_plugin.evaluation.metrics.psds import MAX_FALSE_POSITIVES_AN_HOUR, PSDS2
from pmam_plugin.evaluation.metrics.summary import Metrics, average_precisions, psds
from pmam_plugin.evaluation.postprocess import Filter, postprocess
from pmam_plugin.evaluation.reference import DURATIONS, LABELS, Reference
from pmam_plugin.evaluation.score_files import read_score_folder
from pmam_plugin.evaluation.scores import TIME_DECIMALS, Scores
from pmam_plugin.evaluation.validation import match_clips, respelled, timed_by
from pmam_plugin.files import RESULTS, RUN_FORMAT, fingerprint, read_versioned
from pmam_plugin.labels.class_names import ClassNames
from pmam_plugin.report.stock_runs import FILTERED_SCORES, RAW_SCORES, StockRun
from pmam_plugin.terminal import progress

RATES = np.linspace(0, MAX_FALSE_POSITIVES_AN_HOUR, 401)
NOT_TRAINING = {"test", "report"}
BY_CLASS_SETTINGS = ("fixed", "candidates")


class Measured(NamedTuple):
    """One run under one post-processor."""

    event_map: float
    psds1: float
    psds2: float
    mpauc: float | None  # on MAESTRO
    ap_by_class: dict[str, float]
    psds1_by_class: dict[str, float]
    curve: np.ndarray  # the PSD-ROC at RATES
    resampled: Resampled


@dataclass(frozen=True)
class Run:
    """One of our runs, a folder of the stock trainer's, or a folder of scores."""

    path: Path
    results: dict[str, Any]  # empty unless it is one of our runs
    settings: dict[str, Any]  # whatever shapes the result, but for the seed; empty if that is not known
    methods: dict[str, Measured]

    @property
    def training_minutes(self) -> float | None:
        """The sum of the stages before the test."""
        if "config" not in self.results:
            return None
        return sum(seconds for stage, seconds in self.results["timings"].items() if stage not in NOT_TRAINING) / 60


class System(NamedTuple):
    """Runs that differ only in their seeds."""

    name: str
    runs: list[Run]

    def measured(self, method: str) -> list[Measured]:
        """Of the runs that have that post-processor."""
        return [run.methods[method] for run in self.runs if method in run.methods]


class Comparison(NamedTuple):
    """Systems that were scored alike."""

    systems: list[System]
    reference: Reference
    notes: list[str]  # what a reader must know


class _ScoredFolder(NamedTuple):
    """A path that was given, and what kind of folder it is."""

    path: Path
    results: dict[str, Any]
    stock: StockRun | None


def load_systems(
    paths: Sequence[Path],
    labels: Path | None = None,
    durations: Path | None = None,
    *,
    dcase: bool = False,
    split: str = "test",
) -> Comparison:
    """With `dcase`, clips without events are left out, as the stock baseline leaves them out of its score files."""
    unique = {path.resolve(): path for path in paths}.values()
    sources = [_ScoredFolder(path, _results_of(path, split), StockRun.at(path)) for path in unique]
    stock_runs = [source.stock for source in sources if source.stock]
    if stock_runs and split != "test":
        raise InputError(f"{stock_runs[0].path}: the stock trainer scores only the split test, not {split}.")
    dcase = dcase or bool(stock_runs)
    reference = _common_reference(_references(sources, labels, durations, split), dcase)
    draws = draw_resamples(len(reference.events))
    maestro = {source.path: _maestro_metrics(source) for source in sources}
    notes = _notes(stock_runs, dcase)
    if len({found["coverage"]["reference"] for by_method in maestro.values() for found in by_method.values()}) > 1:
        notes.append("mpAUC is left out, as the systems were scored on different MAESTRO clips or labels.")
        maestro = {path: {} for path in maestro}

    groups: dict[object, list[Run]] = {}
    for source in progress(sources, "scoring"):
        methods = {}
        for method, scores in _scores_by_method(source, reference, split):
            reference = timed_by(reference, scores, labels or source.path, durations or source.path)
            methods[method] = _measure(scores, reference, draws, maestro[source.path].get(method, {}).get("mpauc"))
        run = Run(source.path, source.results, _settings_of(source), methods)
        groups.setdefault(fingerprint(run.settings) if run.settings else run.path, []).append(run)
    return Comparison(_named(list(groups.values())), reference, notes)


def _notes(stock_runs: Sequence[StockRun], dcase: bool) -> list[str]:
    notes = ["Clips without events are left out, as the stock trainer leaves them out."] if dcase else []
    if stock_runs:
        filtered = any(not (run.path / RAW_SCORES).is_dir() for run in stock_runs)
        basis = ", on the median-filtered scores that it keeps" if filtered else ""
        notes.append(f"The stock trainer's runs get cSEBB at its defaults, not tuned{basis}.")
    return notes


def _results_of(path: Path, split: str) -> dict[str, Any]:
    if not (path / "stages").is_dir() and not (path / RESULTS).exists():
        return {}
    results = read_versioned(path / RESULTS, RUN_FORMAT) if (path / RESULTS).exists() else {}
    if split not in results:
        raise InputError(f"{path}: has no test scores. The run is not finished, or its data has no split '{split}'.")
    return results


def _settings_of(source: _ScoredFolder) -> dict[str, Any]:
    tree = source.stock.settings() if source.stock else source.results.get("config", {})
    settings = {
        key: value
        for key, value in flattened(tree, BY_CLASS_SETTINGS)
        if key not in ("seed", "report") and not key.startswith("runtime.") and value != {}
    }
    if settings and "training_data" in source.results:
        settings["training data"] = source.results["training_data"]
    return settings


def _maestro_metrics(source: _ScoredFolder) -> dict[str, Metrics]:
    """By post-processor."""
    if source.stock and (metrics := source.stock.maestro_metrics()):
        return {"median": metrics}
    return source.results.get("maestro_test", {})


def _references(
    sources: Sequence[_ScoredFolder], labels: Path | None, durations: Path | None, split: str
) -> dict[Path, Reference]:
    references = {labels: Reference.read(labels, durations)} if labels else {}
    for source in sources:
        if source.results:
            folder = _in_split(source.path / "reference", split)
            names = ClassNames()
            for name in source.results.get("classes", ()):  # one of them may be called Unknown
                names.resolve(name, source.path)
            references[source.path] = Reference.read(folder / LABELS, folder / DURATIONS, names)
        elif source.stock and not labels and (reference := source.stock.reference()):
            references[source.path] = reference
    if not references:
        raise InputError("Found no reference in these folders or in their configs. Name it with --reference.")
    return references


def _in_split(folder: Path, split: str) -> Path:
    return folder if split == "test" else folder / split


def _common_reference(references: Mapping[Path, Reference], dcase: bool) -> Reference:
    if dcase:
        references = {path: reference.without_empty_clips() for path, reference in references.items()}
    (first, common), *others = references.items()
    for path, other in others:
        if clips := sorted(common.events.keys() ^ other.events.keys()):
            raise InputError(
                f"{path} and {first} were scored on different clips, so they cannot be ranked: {some_of(clips)}."
            )
        common = common.with_durations(other.durations)
        other = other.with_durations(common.durations)
        if clips := [clip for clip in common.events if not _agree(common, other, clip)]:
            raise InputError(
                f"{path} and {first} have different references, so they cannot be ranked: {some_of(clips)}."
            )
    return common


def _agree(first: Reference, second: Reference, clip: str) -> bool:
    durations = first.durations.get(clip, 0), second.durations.get(clip, 0)
    end = min(durations) or None
    return abs(durations[0] - durations[1]) <= 0.1 and _labels(first, clip, end) == _labels(second, clip, end)


def _labels(reference: Reference, clip: str, end: float | None) -> list[tuple[float, float, str]]:
    labelled = [event[:3] for event in reference.events[clip]]
    labelled += [(*stretch, "") for stretch in reference.unjudged_in(clip, end)]
    return [(round(onset, TIME_DECIMALS), round(offset, TIME_DECIMALS), label) for onset, offset, label in labelled]


def _scores_by_method(
    source: _ScoredFolder, reference: Reference, split: str
) -> Iterator[tuple[str, dict[str, Scores]]]:
    if source.results:
        for method in source.results[split]:
            yield method, _scores_for(_in_split(source.path / "scores", split) / method, reference)
    elif source.stock:
        filtered = _scores_for(source.path / FILTERED_SCORES, reference)
        yield "median", filtered
        raw = _scores_for(source.path / RAW_SCORES, reference) if (source.path / RAW_SCORES).is_dir() else filtered
        yield "sebb", postprocess(raw, dict.fromkeys(reference.classes, Filter.checked("sebb")))
    else:
        yield "median", _scores_for(source.path, reference)


def _scores_for(folder: Path, reference: Reference) -> dict[str, Scores]:
    found = read_score_folder(folder)
    scores = {clip: found[name] for name, clip in match_clips(found, reference.events, folder).items()}
    if missing := sorted(reference.events.keys() - scores.keys()):
        eventless = not any(reference.events[clip] for clip in missing)
        raise InputError(
            f"{folder}: has no scores for {len(missing)} clips, so it cannot be ranked: {some_of(missing)}."
            + (" They have no events; --dcase leaves such clips out for every system." if eventless else "")
        )
    return respelled({clip: scores[clip] for clip in reference.events}, reference.classes, folder)


def _measure(scores: dict[str, Scores], reference: Reference, draws: np.ndarray, mpauc: float | None) -> Measured:
    psds1 = psds(scores, reference)
    ap_by_class = average_precisions(scores, reference)
    return Measured(
        event_map=float(np.mean(list(ap_by_class.values()))),
        psds1=psds1.value,
        psds2=psds(scores, reference, PSDS2).value,
        mpauc=mpauc,
        ap_by_class=ap_by_class,
        psds1_by_class=psds1.by_class,
        curve=psds1.roc.at(RATES),
        resampled=resampled_metrics(scores, reference, draws),
    )


def _named(groups: list[list[Run]]) -> list[System]:
    """After their folders, less what all paths share. pmam-1 and pmam-2, or pmam/seed1 and pmam/seed2, make pmam."""
    paths = [[run.path.resolve() for run in runs] for runs in groups]
    ancestor = os.path.commonpath([path.parent for group in paths for path in group])
    relative = [[path.relative_to(ancestor).as_posix() for path in group] for group in paths]
    shared = [_without_seed(names) for names in relative]
    return [
        System(name if name and shared.count(name) == 1 else ", ".join(names), runs)
        for name, names, runs in zip(shared, relative, groups, strict=True)
    ]


def _without_seed(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    stems = {re.sub(r"(^|/)version_\d+$", "", name) for name in names}  # the stock trainer numbers its folders
    if len(stems) > 1:
        stems = {re.sub(r"(?i)([-_/ .]+(seed|s)?|seed)?[-_= ]*\d+$", "", stem) for stem in stems}
    return stems.pop() if len(stems) == 1 else ", ".join(names)
