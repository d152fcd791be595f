"""Evaluating and post-processing what any system wrote to disk."""

import logging
from pathlib import Path

from pmam_plugin.corpus.labels import ClassNames, ids_of, read_strong
from pmam_plugin.errors import InputError, some_of
from pmam_plugin.evaluation.metrics import Metrics, event_metrics, score_metrics
from pmam_plugin.evaluation.postprocess import Filter, postprocess
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.scores import Scores, read_score_folder, write_score_folder
from pmam_plugin.files import replacing, require_empty

log = logging.getLogger(__name__)


def load_scored(
    folder: Path, labels: Path, durations: Path | None = None, *, allow_missing: bool = False
) -> tuple[dict[str, Scores], Reference]:
    """Score files and their reference, matched by clip and class. Without `durations`, clips end with their scores."""
    scores = read_score_folder(folder)
    reference = Reference.read(labels, durations, ClassNames(next(iter(scores.values())).classes))
    missing, extra = sorted(reference.events.keys() - scores.keys()), sorted(scores.keys() - reference.events.keys())
    mostly_there = 2 * len(missing) <= len(reference.events)
    if missing and not (allow_missing and mostly_there):
        raise InputError(
            f"{folder}: has no scores for {len(missing)} of the {len(reference.events)} clips in {labels}: "
            f"{some_of(missing)}."
            + (f" It has scores for other clips: {some_of(extra)}." if extra else "")
            + (" To score the rest, pass --allow-missing." if mostly_there else "")
        )
    if extra:
        log.warning("%d score files are not in %s and are left out: %s.", len(extra), labels, some_of(extra))
    ends = {clip: float(clip_scores.boundaries[-1]) for clip, clip_scores in scores.items()}
    reference = reference.only(scores.keys()).with_durations(ends)
    if not reference.classes:
        raise InputError(f"{labels}: the clips that have scores have no events.")
    return scores, reference


def evaluate_scores(
    folder: Path, labels: Path, durations: Path | None = None, *, allow_missing: bool = False
) -> Metrics:
    return score_metrics(*load_scored(folder, labels, durations, allow_missing=allow_missing))


def evaluate_events(events: Path, labels: Path, durations: Path | None = None) -> Metrics:
    names = ClassNames()
    reference = Reference.read(labels, durations, names)
    by_file = read_strong(events, names)
    detections = {
        clip: [e._replace(confidence=1.0) for e in by_file[name]] for clip, name in ids_of(by_file, events).items()
    }
    if extra := sorted(detections.keys() - reference.events.keys()):
        raise InputError(f"{events}: {len(extra)} of its clips are not in {labels}: {some_of(extra)}.")
    return event_metrics(detections, reference)


def postprocess_folder(folder: Path, out: Path, chosen: Filter) -> None:
    require_empty(out)
    scores = read_score_folder(folder)
    try:
        filtered = postprocess(scores, dict.fromkeys(next(iter(scores.values())).classes, chosen))
    except InputError as error:
        raise InputError(f"{folder}: {error}") from error
    with replacing(out.resolve()) as draft:
        write_score_folder(draft, filtered)
