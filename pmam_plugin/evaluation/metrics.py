"""The challenge's metrics for frame scores and for event lists."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pmam_plugin.corpus.labels import Event, merge_overlaps
from pmam_plugin.evaluation.library import sed_scores_eval
from pmam_plugin.evaluation.psds import PSDS1, PSDS2, Psds, Scenario, Timeline
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.scores import Scores

COLLARS = {"onset_collar": 0.2, "offset_collar": 0.2, "offset_collar_rate": 0.2}
INTERSECTION = {"dtc_threshold": 0.5, "gtc_threshold": 0.5}
SEGMENT_LENGTH = 1.0
Metrics = dict[str, Any]


def timeline_of(scores: Mapping[str, Scores], reference: Reference) -> Timeline:
    return Timeline(reference, {clip: scores[clip].boundaries[-1] for clip in reference.events})


def psds(scores: Mapping[str, Scores], reference: Reference, scenario: Scenario = PSDS1) -> Psds:
    timeline = timeline_of(scores, reference)
    counts = {
        name: timeline.count(name, {clip: scores[clip].track(name) for clip in reference.events}, scenario)
        for name in reference.classes
    }
    return timeline.psds(counts, scenario)


def score_metrics(
    scores: Mapping[str, Scores], reference: Reference, tuned_thresholds: Mapping[str, float] | None = None
) -> Metrics:
    """Over the classes that occur in the reference: the others have no recall. F1 scores are at threshold 0.5."""
    metrics: Metrics = {"per_class": {name: {} for name in reference.classes}}
    for name, scenario in (("psds1", PSDS1), ("psds2", PSDS2)):
        result = psds(scores, reference, scenario)
        _record(metrics, name, {"macro_average": result.value, **result.by_class})
        metrics[f"{name}_dcase"] = psds(scores, reference.without_empty_clips(), scenario).value

    truth = reference.triples()
    durations = {clip: reference.durations[clip] for clip in truth}
    decisions = _decisions({clip: scores[clip].events(0.5) for clip in truth}, reference)
    _record(metrics, "collar_f1", sed_scores_eval.collar_based.fscore(decisions, truth, 0.5, **COLLARS)[0])
    _record(metrics, "intersection_f1", _intersection_f1(decisions, reference))
    by_segment = sed_scores_eval.segment_based.fscore(decisions, truth, durations, 0.5, segment_length=SEGMENT_LENGTH)
    _record(metrics, "segment_f1", by_segment[0])
    if tuned_thresholds:
        decisions = _decisions({clip: scores[clip].events(tuned_thresholds) for clip in truth}, reference)
        _record(metrics, "collar_f1_tuned", sed_scores_eval.collar_based.fscore(decisions, truth, 0.5, **COLLARS)[0])
    unscored = sorted(set(scores[next(iter(truth))].classes) - set(reference.classes))
    return _finish(metrics, reference, unscored)


def event_metrics(detections: Mapping[str, Sequence[Event]], reference: Reference) -> Metrics:
    """Collar and segment F1 by sed_eval. A clip that `detections` lacks is one where nothing was detected."""
    with warnings.catch_warnings(action="ignore"):
        from sed_eval.sound_event import EventBasedMetrics, SegmentBasedMetrics

    classes = reference.classes
    collar = EventBasedMetrics(
        classes, t_collar=COLLARS["onset_collar"], percentage_of_length=COLLARS["offset_collar_rate"]
    )
    segment = SegmentBasedMetrics(classes, time_resolution=SEGMENT_LENGTH)

    def rows(events: Sequence[Event]) -> list[dict[str, object]]:
        return [{"onset": e.onset, "offset": e.offset, "event_label": e.label} for e in events if e.label in classes]

    metrics: Metrics = {"per_class": {name: {} for name in classes}}
    for name, scorer in (("collar_f1", collar), ("segment_f1", segment)):
        for clip, truth in reference.events.items():
            scorer.evaluate(rows(truth), rows(detections.get(clip, ())))
        # sed_eval gives NaN for a class that was never detected, and leaves it out of its own average.
        by_class = {c: np.nan_to_num(scorer.class_wise_f_measure(c)["f_measure"]) for c in classes}
        micro = np.nan_to_num(scorer.overall_f_measure()["f_measure"])
        _record(metrics, name, {**by_class, "macro_average": np.mean([*by_class.values()]), "micro_average": micro})
    _record(metrics, "intersection_f1", _intersection_f1(_decisions(detections, reference), reference))
    unscored = sorted({event.label for events in detections.values() for event in events} - set(classes))
    return _finish(metrics, reference, unscored)


def _intersection_f1(decisions: Mapping[str, pd.DataFrame], reference: Reference) -> dict[str, float]:
    return sed_scores_eval.intersection_based.fscore(decisions, reference.triples(), 0.5, **INTERSECTION)[0]


def _decisions(detections: Mapping[str, Sequence[Event]], reference: Reference) -> dict[str, pd.DataFrame]:
    """Detections as scores of 0 and 1 with few rows, which sed_scores_eval gets through quickly."""
    classes = reference.classes
    tables = {}
    for clip in reference.events:
        events = merge_overlaps(event for event in detections.get(clip, ()) if event.label in classes)
        edges = np.unique([0, reference.durations.get(clip, 1), *(time for event in events for time in event[:2])])
        values = np.zeros((len(edges) - 1, len(classes)))
        for event in events:
            values[slice(*np.searchsorted(edges, event[:2])), classes.index(event.label)] = 1
        tables[clip] = Scores(edges, values, tuple(classes)).table()
    return tables


def _record(metrics: Metrics, name: str, values: Mapping[str, float]) -> None:
    metrics[name] = float(values["macro_average"])
    if "micro_average" in values:
        metrics[f"{name}_micro"] = float(values["micro_average"])
    for label, figures in metrics["per_class"].items():
        figures[name] = float(values[label])


def _finish(metrics: Metrics, reference: Reference, unscored: list[str]) -> Metrics:
    per_class = metrics.pop("per_class")
    return {**metrics, "coverage": reference.coverage(), "unscored_classes": unscored, "per_class": per_class}
