"""The metrics of frame scores and of event lists."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pmam_plugin.evaluation.metrics.counting.curves import Detections
from pmam_plugin.evaluation.metrics.counting.spans import Spans
from pmam_plugin.evaluation.metrics.counting.timeline import Timeline
from pmam_plugin.evaluation.metrics.precision_recall import (
    HALF_OVERLAP,
    Tally,
    average_precision,
    collar_tally,
    overlap_counts,
)
from pmam_plugin.evaluation.metrics.psds import PSDS1, PSDS2, Psds, Roc, Scenario, class_roc, combine, most_false_alarms
from pmam_plugin.evaluation.metrics.segments import MAX_FALSE_POSITIVE_RATE, Segments, segment_tally
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.scores import Scores
from pmam_plugin.labels.events import Event, merge_overlaps

THRESHOLD = 0.5  # of the challenge's F1 scores
SCENARIOS = {"psds1": PSDS1, "psds2": PSDS2}
Metrics = dict[str, Any]


def psds(scores: Mapping[str, Scores], reference: Reference, scenario: Scenario = PSDS1) -> Psds:
    """The polyphonic sound detection score of `scores`, which are by clip."""
    timeline = Timeline.of(reference, scores)
    rocs = {}
    for name in timeline.truth:
        found = timeline.detections(name, timeline.tracks(name, scores), most_false_alarms(timeline))
        rocs[name] = class_roc(timeline, name, found, scenario)
    return combine(rocs, scenario)


def average_precisions(scores: Mapping[str, Scores], reference: Reference) -> dict[str, float]:
    """By class, the area under the precision-recall curve of events, at DTC and GTC 0.5."""
    timeline = Timeline.of(reference, scores)
    return {
        name: average_precision(overlap_counts(timeline, name, timeline.tracks(name, scores)))
        for name in timeline.truth
    }


def event_map(scores: Mapping[str, Scores], reference: Reference) -> float:
    """The mean of the classes' average precisions."""
    return float(np.mean(list(average_precisions(scores, reference).values())))


def score_metrics(
    scores: Mapping[str, Scores], reference: Reference, tuned_thresholds: Mapping[str, float] | None = None
) -> Metrics:
    """Every metric of frame scores, over the classes that occur in the reference: the others have no recall.

    `tuned_thresholds` are for `collar_f1_tuned`. The other F1 scores are at 0.5.
    """
    timeline = Timeline.of(reference, scores)
    per_class: Metrics = {}
    rocs: dict[str, dict[str, Roc]] = defaultdict(dict)
    tallies: dict[str, dict[str, Tally]] = defaultdict(dict)
    for name in timeline.truth:
        joined = timeline.joined(name, timeline.tracks(name, scores))
        found = Detections.in_track(joined)
        counts = timeline.count(name, found, HALF_OVERLAP)
        per_class[name] = {"ap": average_precision(counts)}
        for metric, scenario in SCENARIOS.items():
            rocs[metric][name] = class_roc(timeline, name, found, scenario)
            per_class[name][metric] = rocs[metric][name].area()
        tallies["collar_f1"][name] = collar_tally(timeline, name, found.above(THRESHOLD).spans)
        tallies["intersection_f1"][name] = Tally.at(counts, THRESHOLD)
        tallies["segment_f1"][name] = Segments.of(timeline, name, joined).tally(THRESHOLD)
        if tuned_thresholds:
            tallies["collar_f1_tuned"][name] = collar_tally(timeline, name, found.above(tuned_thresholds[name]).spans)

    metrics: Metrics = {"event_map": float(np.mean([figures["ap"] for figures in per_class.values()]))}
    with_events = reference.without_empty_clips()
    all_have_events = len(with_events.events) == len(reference.events)
    for metric, scenario in SCENARIOS.items():
        on_all_clips = combine(rocs[metric], scenario)
        on_clips_with_events = on_all_clips if all_have_events else psds(scores, with_events, scenario)
        metrics[metric] = on_all_clips.value
        metrics[f"{metric}_dcase"] = on_clips_with_events.value
        metrics[f"{metric}_macro"] = float(np.mean(list(on_clips_with_events.by_class.values())))
    unscored = set(scores[timeline.clips[0]].classes) - timeline.truth.keys()
    return metrics | _with_f1_scores(tallies, per_class, reference, unscored)


def file_metrics(raw: Mapping[str, Scores], reference: Reference) -> Metrics:
    """`file_map`, of which class is in which clip by its highest score. A class that is in every clip is left out."""
    timeline = Timeline.of(reference, raw)
    areas = []
    for name, truth in timeline.truth.items():
        joined = timeline.joined(name, timeline.tracks(name, raw))
        peaks = np.maximum.reduceat(joined.values, joined.boundaries.searchsorted(timeline.starts, "right") - 1)
        present = np.isin(np.arange(len(peaks)), timeline.clip_at(truth.onsets))
        absent = ~present & np.isfinite(peaks)  # a clip that was not judged at all has no peak
        if absent.any():
            areas.append(Segments(peaks[present], peaks[absent]).average_precision())
    return {"file_map": float(np.mean(areas))} if areas else {}


def segment_metrics(scores: Mapping[str, Scores], reference: Reference) -> Metrics:
    """The areas under the ROC of one-second segments. A class that is in every segment has none, and is left out."""
    timeline = Timeline.of(reference, scores)
    per_class: Metrics = {}
    for name in timeline.truth:
        segments = Segments.of(timeline, name, timeline.joined(name, timeline.tracks(name, scores)))
        if (area := segments.auc()) is not None:
            per_class[name] = {"pauc": segments.auc(MAX_FALSE_POSITIVE_RATE), "auc": area, "f1": segments.best_f1()}
    if not per_class:
        return {}
    means = {
        metric: float(np.mean([figures[figure] for figures in per_class.values()]))
        for metric, figure in (("mpauc", "pauc"), ("mauc", "auc"), ("segment_f1_best", "f1"))
    }
    return means | {"per_class": {name: {"pauc": figures["pauc"]} for name, figures in per_class.items()}}


def event_metrics(detections: Mapping[str, Sequence[Event]], reference: Reference) -> Metrics:
    """The F1 scores of events, by clip. A clip that `detections` lacks is one where nothing was detected.

    Collar and segment F1 are sed_eval's, which the challenge uses for event lists.
    """
    timeline = Timeline(
        reference, {clip: max(e.offset for e in events) for clip, events in detections.items() if events}
    )
    listed = timeline.by_class(detections)
    merged = timeline.by_class({clip: merge_overlaps(events) for clip, events in detections.items()})
    partly_judged = np.array([clip in reference.unjudged for clip in timeline.clips])
    tallies: dict[str, dict[str, Tally]] = defaultdict(dict)
    for name in timeline.truth:
        spans = merged.get(name, Spans.of([])).without(timeline.unknown(name))
        # Detections that overlap each other count one by one for the collars, unless they may have to be cut.
        whole = listed.get(name, Spans.of([]))
        whole = whole[~partly_judged[timeline.clip_at(whole.onsets)]]
        cut = spans[partly_judged[timeline.clip_at(spans.onsets)]]
        one_by_one = Spans(np.append(whole.onsets, cut.onsets), np.append(whole.offsets, cut.offsets))
        tallies["collar_f1"][name] = collar_tally(timeline, name, one_by_one, rounded=False)
        tallies["segment_f1"][name] = segment_tally(timeline, name, spans)
        counts = timeline.count(name, Detections(spans, np.ones(len(spans)), np.zeros(len(spans))), HALF_OVERLAP)
        tallies["intersection_f1"][name] = Tally.at(counts, THRESHOLD)
    per_class: Metrics = {name: {} for name in timeline.truth}
    return _with_f1_scores(tallies, per_class, reference, merged.keys() - timeline.truth.keys())


def _with_f1_scores(
    tallies: Mapping[str, Mapping[str, Tally]], per_class: Metrics, reference: Reference, unscored: set[str]
) -> Metrics:
    metrics: Metrics = {}
    for metric, by_class in tallies.items():
        metrics[metric] = float(np.mean([tally.f1 for tally in by_class.values()]))
        metrics[f"{metric}_micro"] = Tally(*np.sum(list(by_class.values()), 0).tolist()).f1
    per_class = {
        name: figures | {metric: by_class[name].f1 for metric, by_class in tallies.items()}
        for name, figures in per_class.items()
    }
    return metrics | {"coverage": reference.coverage(), "unscored_classes": sorted(unscored), "per_class": per_class}
