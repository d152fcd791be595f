"""Evaluating and post-processing what any system wrote to disk."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from pmam_plugin.errors import InputError, some_of
from pmam_plugin.evaluation import audioset
from pmam_plugin.evaluation.metrics.maestro import is_maestro, maestro_metrics, recording_metrics, recordings_of
from pmam_plugin.evaluation.metrics.summary import Metrics, event_metrics, file_metrics, score_metrics, segment_metrics
from pmam_plugin.evaluation.postprocess import Filter, postprocess
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.score_files import read_score_folder, write_score_folder
from pmam_plugin.evaluation.scores import Scores
from pmam_plugin.evaluation.validation import check_detections, check_events, match_clips, respelled, timed_by
from pmam_plugin.files import replacing, require_empty
from pmam_plugin.labels.class_names import ClassNames
from pmam_plugin.labels.desed import ids_of, read_durations, read_timed

log = logging.getLogger(__name__)


def evaluate_scores(
    folder: str | Path,
    labels: str | Path,
    durations: str | Path | None = None,
    *,
    allow_missing: bool = False,
    class_names: str | Path | None = None,
) -> Metrics:
    """Every metric of a folder of score files.

    Args:
        folder: holds CLIP.tsv for each clip.
        labels: the reference, as strong labels.
        durations: a table of the clips' durations. Without it, clips end where their scores do.
        allow_missing: leave out clips that have no scores, if they are at most half.
        class_names: a table of the name that each label stands for, such as AudioSet's mid_to_display_name.tsv.
    """
    scores = read_score_folder(folder)
    scored = next(iter(scores.values())).classes
    names = audioset.read_class_names(Path(class_names)) if class_names else ClassNames.starting_with(scored, folder)
    classes = [names.resolve(name, folder) for name in scored]
    is_audioset = audioset.is_audioset(Path(labels))
    reference = Reference.read(Path(labels), None, names, audioset.COLUMNS if is_audioset else None)
    if is_audioset:
        reference = audioset.with_shared_classes(reference, classes, folder)
    if is_maestro(reference):
        reference = replace(reference, durations=read_durations(Path(durations)) if durations else {})
        if not scores.keys().isdisjoint(recordings_of(reference)):
            return recording_metrics(scores, reference, folder)
    elif durations:
        reference = reference.with_durations_in(Path(durations))
    aliases = audioset.segments_by_name(reference.events) if is_audioset else None
    scores = {clip: scores[name] for name, clip in match_clips(scores, reference.events, folder, aliases).items()}
    reference = _scored_part(reference, scores, folder, labels, allow_missing=allow_missing)
    scores = respelled(scores, reference.classes, folder)
    if is_audioset and not durations:  # its times are seconds, and a download may be shorter than what was labelled
        reference = reference.with_durations({clip: found.end for clip, found in scores.items()})
    else:
        reference = timed_by(reference, scores, labels, durations)
    metrics = score_metrics(scores, reference) | file_metrics(scores, reference)
    by_segment = maestro_metrics(scores, reference) if is_maestro(reference) else segment_metrics(scores, reference)
    for name, figures in by_segment.pop("per_class", {}).items():
        metrics["per_class"][name] |= figures
    return by_segment | metrics


def _scored_part(
    reference: Reference, scores: Mapping[str, Scores], folder: object, labels: object, *, allow_missing: bool
) -> Reference:
    missing = sorted(reference.events.keys() - scores.keys())
    extra = sorted(scores.keys() - reference.events.keys())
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
    reference = reference.only(scores.keys())
    if not reference.classes:
        raise InputError(f"{labels}: the clips that have scores have no events.")
    return reference


def evaluate_events(
    events: str | Path, labels: str | Path, durations: str | Path | None = None, class_names: str | Path | None = None
) -> Metrics:
    """The F1 scores of a table of detected events. The other arguments are as for `evaluate_scores`."""
    names = audioset.read_class_names(Path(class_names)) if class_names else ClassNames()
    is_audioset = audioset.is_audioset(Path(labels))
    columns = audioset.COLUMNS if is_audioset else None
    reference = Reference.read(Path(labels), Path(durations) if durations else None, names, columns)
    by_file = read_timed(Path(events), names, audioset.COLUMNS if audioset.is_audioset(Path(events)) else None)
    filenames = ids_of(by_file, events)
    aliases = audioset.segments_by_name(reference.events) if is_audioset else None
    detections = {
        clip: [event._replace(confidence=1.0) for event in by_file[filenames[name]].events]
        for name, clip in match_clips(filenames, reference.events, events, aliases).items()
    }
    if extra := sorted(detections.keys() - reference.events.keys()):
        raise InputError(f"{events}: {len(extra)} of its clips are not in {labels}: {some_of(extra)}.")
    if durations:
        check_events(reference.events, reference.durations, labels)
        # A system that pads clips to one length may detect in the padding.
        check_events(detections, dict.fromkeys(detections, max(reference.durations.values())), events)
    check_detections(detections, reference, events)
    return event_metrics(detections, reference)


def postprocess_folder(folder: str | Path, out: str | Path, chosen: Filter) -> None:
    """Write the score files of `folder` to the new folder `out`, with one filter on every class."""
    require_empty(Path(out))
    scores = read_score_folder(folder)
    try:
        filtered = postprocess(scores, dict.fromkeys(next(iter(scores.values())).classes, chosen))
    except InputError as error:
        raise InputError(f"{folder}: {error}") from error
    with replacing(Path(out).resolve()) as draft:
        write_score_folder(draft, filtered)
