"""Runs and score folders, checked to be comparable, scored alike and grouped into systems."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from pmam_plugin.corpus.labels import ClassNames
from pmam_plugin.errors import InputError, some_of
from pmam_plugin.evaluation.bootstrap import Resampled, draw_resamples, resampled_metrics
from pmam_plugin.evaluation.metrics import event_map, psds
from pmam_plugin.evaluation.psds import MAX_FALSE_POSITIVES_AN_HOUR, PSDS2
from pmam_plugin.evaluation.reference import DURATIONS, LABELS, Reference
from pmam_plugin.evaluation.scores import Scores, read_score_folder
from pmam_plugin.files import RESULTS, RUN_FORMAT, fingerprint, read_versioned

STOCK_SCORES = "metrics_test/teacher/scenario1/scores"  # under the stock baseline's version_N folder
RATES = np.linspace(0, MAX_FALSE_POSITIVES_AN_HOUR, 401)
NOT_TRAINING = {"test", "report"}


class Measured(NamedTuple):
    """One run under one post-processor."""

    event_map: float
    psds1: float
    psds2: float
    by_class: dict[str, float]
    curve: np.ndarray  # the PSD-ROC at RATES
    resampled: Resampled


@dataclass(frozen=True)
class Run:
    path: Path
    results: dict[str, Any]  # empty for a folder of scores
    methods: dict[str, Measured]

    @property
    def settings(self) -> dict[str, Any]:
        """Whatever shapes the result, but for the seed."""
        settings = dict(_flattened(self.results.get("config", {})))
        kept = {k: v for k, v in settings.items() if k not in ("seed", "report") and not k.startswith("runtime.")}
        return kept | ({"training data": self.results["training_data"]} if kept else {})

    @property
    def training_minutes(self) -> float | None:
        if "config" not in self.results:
            return None
        return sum(seconds for stage, seconds in self.results["timings"].items() if stage not in NOT_TRAINING) / 60


class System(NamedTuple):
    name: str
    runs: list[Run]

    def measured(self, method: str) -> list[Measured]:
        return [run.methods[method] for run in self.runs if method in run.methods]


def _flattened(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict) and key != "fixed":
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def load_systems(
    paths: Sequence[Path], labels: Path | None = None, durations: Path | None = None, *, dcase: bool = False
) -> tuple[list[System], Reference]:
    """With `dcase`, clips without events are left out, as the stock baseline leaves them out of its score files."""
    paths = list({path.resolve(): path for path in paths}.values())
    results = {path: _results_of(path) for path in paths}
    reference = _common_reference([path for path in paths if results[path]], labels, durations, dcase)
    draws = draw_resamples(len(reference.events))
    groups: dict[object, list[Run]] = {}
    for path in tqdm(paths, "scoring", leave=False):
        if results[path]:
            folders = {method: path / "scores" / method for method in results[path]["test"]}
        else:
            folders = {"median": path / STOCK_SCORES if (path / STOCK_SCORES).is_dir() else path}
        methods = {}
        for method, folder in folders.items():
            scores = _scores_for(folder, reference)
            reference = reference.with_durations({clip: found.end for clip, found in scores.items()})
            methods[method] = _measure(scores, reference, draws)
        run = Run(path, results[path], methods)
        groups.setdefault(fingerprint(run.settings) if run.settings else path, []).append(run)
    return _named(list(groups.values())), reference


def _results_of(path: Path) -> dict[str, Any]:
    if not (path / "stages").is_dir() and not (path / RESULTS).exists():
        return {}
    results = read_versioned(path / RESULTS, RUN_FORMAT) if (path / RESULTS).exists() else {}
    if "test" not in results:
        raise InputError(f"{path}: has no test scores. The run is not finished, or its data has no test split.")
    return results


def _common_reference(runs: Sequence[Path], labels: Path | None, durations: Path | None, dcase: bool) -> Reference:
    references = {labels: Reference.read(labels, durations)} if labels else {}
    references |= {run: Reference.read(run / "reference" / LABELS, run / "reference" / DURATIONS) for run in runs}
    if not references:
        raise InputError("Folders of scores have no reference of their own. Name it with --reference.")
    (first, common), *others = ((path, r.without_empty_clips() if dcase else r) for path, r in references.items())
    for path, other in others:
        if clips := sorted(common.events.keys() ^ other.events.keys()):
            raise InputError(
                f"{path} and {first} were scored on different clips, so they cannot be ranked: {some_of(clips)}."
            )
        common = common.with_durations(other.durations)
        clips = [
            clip
            for clip, events in common.events.items()
            if _rounded(events) != _rounded(other.events[clip])
            or abs(common.durations[clip] - other.durations[clip]) > 0.1
        ]
        if clips:
            raise InputError(
                f"{path} and {first} have different references, so they cannot be ranked: {some_of(clips)}."
            )
    return common


def _rounded(events: Sequence[Any]) -> list[tuple[float, float, str]]:
    return [(round(event.onset, 6), round(event.offset, 6), event.label) for event in events]


def _scores_for(folder: Path, reference: Reference) -> dict[str, Scores]:
    scores = read_score_folder(folder)
    if missing := sorted(reference.events.keys() - scores.keys()):
        eventless = not any(reference.events[clip] for clip in missing)
        raise InputError(
            f"{folder}: has no scores for {len(missing)} clips, so it cannot be ranked: {some_of(missing)}."
            + (" They have no events; --dcase leaves such clips out for every system." if eventless else "")
        )
    names = ClassNames(reference.classes)
    scores = {clip: replace(s, classes=tuple(names.known_as(c) or c for c in s.classes)) for clip, s in scores.items()}
    if unknown := sorted(set(reference.classes) - set(next(iter(scores.values())).classes)):
        raise InputError(f"{folder}: has no scores for the classes {some_of(unknown)}.")
    return scores


def _measure(scores: dict[str, Scores], reference: Reference, draws: np.ndarray) -> Measured:
    first = psds(scores, reference)
    resampled = resampled_metrics(scores, reference, draws)
    second = psds(scores, reference, PSDS2).value
    return Measured(event_map(scores, reference), first.value, second, first.by_class, first.roc.at(RATES), resampled)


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
    stems = {re.sub(r"(?i)([-_/ .]+(seed|s)?|seed)?[-_= ]*\d+$", "", name) for name in names}
    return stems.pop() if len(stems) == 1 < len(names) else ", ".join(names)
