"""Runs and score folders, checked to be comparable, scored alike and grouped into systems."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pmam_plugin.audio.finding import below_common_folder
from pmam_plugin.errors import InputError, some_of
from pmam_plugin.evaluation.metrics.bootstrap import draw_resamples, resampled_metrics, resampled_mpauc
from pmam_plugin.evaluation.metrics.psds import MAX_FALSE_POSITIVES_AN_HOUR, PSDS2
from pmam_plugin.evaluation.metrics.summary import average_precisions, psds
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.scores import TIME_DECIMALS, Scores
from pmam_plugin.evaluation.validation import timed_by
from pmam_plugin.files import fingerprint
from pmam_plugin.report.scored_folders import OwnRun, ScoredFolder, StockRun, scored_folder
from pmam_plugin.terminal import progress

RATES = np.linspace(0, MAX_FALSE_POSITIVES_AN_HOUR, 401)
NOT_TRAINING = {"test", "report"}


class Estimate(NamedTuple):
    """A metric on the test set, and on each resample of it if it has been resampled."""

    value: float
    resampled: np.ndarray | None = None


class Measured(NamedTuple):
    """One run under one post-processor."""

    metrics: dict[str, Estimate]
    """`event_map`, `psds1` and `psds2`, and with MAESTRO `mpauc` and `ranking`."""
    by_class: dict[str, dict[str, float]]
    """`ap` and `psds1`."""
    curve: np.ndarray
    """The PSD-ROC at `RATES`."""


class Run(NamedTuple):
    """A folder, and its figures by post-processor."""

    folder: ScoredFolder
    methods: dict[str, Measured]

    @property
    def training_minutes(self) -> float | None:
        """The sum of the stages before the test."""
        results = self.folder.results
        if "config" not in results:
            return None
        return sum(seconds for stage, seconds in results["timings"].items() if stage not in NOT_TRAINING) / 60

    def repeats(self, other: "Run") -> bool:
        """Whether both have the same seed and the same figures, as when one checkpoint is tested twice."""
        figures = [{name: one.by_class for name, one in run.methods.items()} for run in (self, other)]
        return self.folder.seed() == other.folder.seed() and figures[0] == figures[1]


class System(NamedTuple):
    """Runs that differ only in their seeds."""

    name: str
    runs: list[Run]

    def measured(self, method: str) -> list[Measured]:
        """Of the runs that have that post-processor."""
        return [run.methods[method] for run in self.runs if method in run.methods]

    def estimates(self, method: str, metric: str) -> list[Estimate]:
        """Of the runs that have that post-processor and that metric."""
        return [measured.metrics[metric] for measured in self.measured(method) if metric in measured.metrics]

    def mean(self, method: str, metric: str) -> Estimate | None:
        """Over those runs, on the test set and on each resample."""
        estimates = self.estimates(method, metric)
        if not estimates:
            return None
        resampled = [estimate.resampled for estimate in estimates if estimate.resampled is not None]
        value = float(np.mean([estimate.value for estimate in estimates]))
        return Estimate(value, np.mean(resampled, 0) if resampled else None)


class Comparison(NamedTuple):
    """Systems that were scored alike."""

    systems: list[System]
    reference: Reference
    notes: list[str]  # what a reader must know


def load_systems(
    paths: Sequence[Path],
    labels: Path | None = None,
    durations: Path | None = None,
    *,
    dcase: bool = False,
    split: str = "test",
) -> Comparison:
    """With `dcase`, clips without events are left out, as the stock baseline leaves them out of its score files."""
    folders = [scored_folder(path, split) for path in {path.resolve(): path for path in paths}.values()]
    stock_runs = [folder for folder in folders if isinstance(folder, StockRun)]
    dcase = dcase or bool(stock_runs)
    reference = _common_reference(_references(folders, labels, durations), dcase)
    draws = draw_resamples(len(reference.events))
    notes = ["Clips without events are left out, as the stock trainer leaves them out."] if dcase else []
    if stock_runs:
        basis = "" if all(run.has_raw_scores for run in stock_runs) else ", on the median-filtered scores that it keeps"
        notes.append(f"The stock trainer's runs get cSEBB at its defaults, not tuned{basis}.")
    mpaucs = _mpaucs(folders, notes)
    if any(mpaucs.values()) and not all(reference.events.values()):
        notes.append("The challenge's ranking score leaves out the clips without events, as --dcase does.")

    groups: dict[object, list[Run]] = {}
    for folder in progress(folders, "scoring"):
        run = Run(folder, {})
        for method, scores in folder.scores(reference):
            reference = timed_by(reference, scores, labels or folder.path, durations or folder.path)
            run.methods[method] = _measure(scores, reference, draws, mpaucs.get(folder, {}).get(method))
        settings = folder.settings()
        group = groups.setdefault(fingerprint(settings) if settings else folder.path, [])
        if first := next(filter(run.repeats, group), None):
            notes.append(f"{folder.path} is left out, as it has the seed and the figures of {first.folder.path}.")
        else:
            group.append(run)
    return Comparison(_named(list(groups.values())), reference, notes)


def _mpaucs(folders: Sequence[ScoredFolder], notes: list[str]) -> dict[ScoredFolder, dict[str, Estimate]]:
    """By folder and post-processor. What cannot be had is added to `notes`."""
    found = {
        folder: {method: metrics for method, metrics in folder.maestro_metrics().items() if "mpauc" in metrics}
        for folder in folders
    }
    used = {metrics["coverage"]["reference"] for by_method in found.values() for metrics in by_method.values()}
    if len(used) > 1:
        notes.append("mpAUC is left out, as the systems were scored on different MAESTRO clips or labels.")
        return {}
    references = (folder.maestro_reference() for folder in folders if found[folder])
    chunks = next((reference for reference in references if reference and reference.fingerprint() in used), None)
    if used and not chunks:
        notes.append("mpAUC has no intervals, as MAESTRO's labels are no longer where the runs' configs say.")
    estimates: dict[ScoredFolder, dict[str, Estimate]] = {folder: {} for folder in folders}
    for folder in folders:
        for method, metrics in found[folder].items():
            resampled = resampled_mpauc(folder.maestro_scores(method, chunks), chunks) if chunks else None
            estimates[folder][method] = Estimate(metrics["mpauc"], resampled)
    return estimates


def _references(folders: Sequence[ScoredFolder], labels: Path | None, durations: Path | None) -> dict[Path, Reference]:
    references = {labels: Reference.read(labels, durations)} if labels else {}
    for folder in folders:
        # A stock run only names its labels, so those that are given take their place.
        if (isinstance(folder, OwnRun) or not labels) and (reference := folder.reference()):
            references[folder.path] = reference
    if not references:
        raise InputError("Found no reference in these folders or in their configs. Name it with --reference.")
    return references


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


def _measure(scores: dict[str, Scores], reference: Reference, draws: np.ndarray, mpauc: Estimate | None) -> Measured:
    psds1 = psds(scores, reference)
    ap_by_class = average_precisions(scores, reference)
    resampled = resampled_metrics(scores, reference, draws)
    metrics = {
        "event_map": Estimate(float(np.mean(list(ap_by_class.values()))), resampled.event_map),
        "psds1": Estimate(psds1.value, resampled.psds1),
        "psds2": Estimate(psds(scores, reference, PSDS2).value),
    }
    if mpauc:
        sums = None if mpauc.resampled is None else resampled.psds1 + mpauc.resampled
        metrics |= {"mpauc": mpauc, "ranking": Estimate(psds1.value + mpauc.value, sums)}
    return Measured(metrics, {"ap": ap_by_class, "psds1": psds1.by_class}, psds1.roc.at(RATES))


def _named(groups: list[list[Run]]) -> list[System]:
    """After their folders, less what all paths share. pmam-1 and pmam-2, or pmam/seed1 and pmam/seed2, make pmam."""
    paths = [[run.folder.path.resolve() for run in runs] for runs in groups]
    in_order = iter(below_common_folder([path for group in paths for path in group]))
    relative = [[next(in_order) for _ in group] for group in paths]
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
