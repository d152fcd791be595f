"""What a detector has learned, class by class and in plain words, with its confusions and its worst mistakes."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pmam_plugin.corpus.corpus import Recording
from pmam_plugin.errors import some_of
from pmam_plugin.evaluation.metrics.counting.spans import Spans
from pmam_plugin.evaluation.metrics.counting.timeline import Timeline
from pmam_plugin.evaluation.metrics.precision_recall import Tally, average_precision, overlap_counts
from pmam_plugin.evaluation.reference import Reference, hard_events
from pmam_plugin.evaluation.scores import Scores, Track
from pmam_plugin.labels.events import Event

FEW_EVENTS = 5  # of a class: with fewer, its figures are mostly luck
FEW_EVENTS_IN_ALL = 30
# Shares of the way from the AP of constant scores to 1.
NOT_LEARNED_UNDER, WEAK_UNDER = 0.1, 0.5
USABLE = 0.5  # the precision and the recall that a class needs at its threshold to count as learned
TOO_EASY = 0.9  # an AP of constant scores that leaves nothing to show
CONFUSED_SHARE = 0.3  # of a false alarm, that another class must cover to be taken as its cause
MISTAKES, MISTAKES_OF_A_KIND = 30, 3  # in all, and for each class

LEARNED, WEAK, NOT_LEARNED = "learned", "weak", "not learned"
TOO_FEW, UNTESTED, ALWAYS_THERE = "too few to tell", "not tested", "too easy to tell"


class ClassRow(NamedTuple):
    """One row of the table by class. What follows the APs is at the threshold, with events matched one to one."""

    training_events: int | None  # None where the training labels are not at hand
    training_tags: int | None
    events: int
    ap: float | None
    chance_ap: float | None  # that of constant scores
    detected: int
    precision: float | None
    recall: float | None
    false_alarms: int
    threshold: float
    verdict: str


class Mistake(NamedTuple):
    """A false alarm or a missed event."""

    kind: str
    label: str
    clip: str
    onset: float
    offset: float
    score: float  # the highest inside
    true_label: str | None = None  # of a false alarm that lies on another class


def assess(
    scores: Mapping[str, Scores],
    reference: Reference,
    thresholds: Mapping[str, float],
    training: Sequence[Recording] = (),
) -> dict[str, Any]:
    """`by_class`, `verdicts`, `confusions` and `mistakes`, as JSON can hold them.

    `scores` are post-processed. Each class in `thresholds` gets a row. `training` is what the detector was trained on.
    """
    timeline = Timeline.of(reference, scores)
    training_events = Counter(event.label for recording in training for event in hard_events(recording.events or ()))
    training_tags = Counter(tag for recording in training for tag in recording.tags or ())
    constant = [Track(np.array([0, scores[clip].end]), np.ones(1)) for clip in timeline.clips]
    rows = {}
    confusions = {}
    mistakes = {}
    for name, threshold in thresholds.items():
        counts = overlap_counts(timeline, name, timeline.tracks(name, scores))
        wrong = counts.wrong.above(threshold).spans
        detected = len(counts.right.above(threshold).spans) + len(wrong)
        matches = counts.matches(threshold)
        tally = Tally(matches, detected - matches, len(counts.truth))
        ap = chance_ap = None
        if tally.positives:
            ap = average_precision(counts)
            chance_ap = average_precision(overlap_counts(timeline, name, constant))
        rows[name] = ClassRow(
            training_events=training_events[name] if training else None,
            training_tags=training_tags[name] if training else None,
            events=tally.positives,
            ap=ap,
            chance_ap=chance_ap,
            detected=detected,
            precision=tally.precision,
            recall=tally.recall,
            false_alarms=len(wrong),
            threshold=threshold,
            verdict=_class_verdict(tally, ap, chance_ap),
        )
        false_alarms = _with_causes(_mistakes("false alarm", name, wrong, timeline, scores), wrong, timeline)
        false_alarms.sort(key=lambda one: -one.score)
        confusions[name] = dict(Counter(one.true_label for one in false_alarms if one.true_label).most_common())
        misses = _mistakes("missed", name, counts.truth[~counts.found(threshold)], timeline, scores)
        misses.sort(key=lambda one: one.score)
        mistakes[name] = _in_turn([false_alarms[:MISTAKES_OF_A_KIND], misses[:MISTAKES_OF_A_KIND]])
    worst_first = sorted(rows, key=lambda name: (not rows[name].events, rows[name].ap or 0))
    return {
        "by_class": {name: row._asdict() for name, row in rows.items()},
        "verdicts": _verdicts(rows),
        "confusions": {name: found for name, found in confusions.items() if found},
        "mistakes": [one._asdict() for one in _in_turn(mistakes[name] for name in worst_first)[:MISTAKES]],
    }


def _class_verdict(tally: Tally, ap: float | None, chance_ap: float | None) -> str:
    if ap is None or chance_ap is None:
        return UNTESTED
    if tally.positives < FEW_EVENTS:
        return TOO_FEW
    level = _level(ap, chance_ap)
    usable = min(tally.precision or 0, tally.recall or 0) >= USABLE
    return WEAK if level == LEARNED and not usable else level


def _level(ap: float, chance_ap: float) -> str:
    if chance_ap >= TOO_EASY:
        return ALWAYS_THERE
    progress = (ap - chance_ap) / (1 - chance_ap)
    if progress < NOT_LEARNED_UNDER:
        return NOT_LEARNED
    return WEAK if progress < WEAK_UNDER else LEARNED


def _verdicts(rows: Mapping[str, ClassRow]) -> list[str]:
    events = sum(row.events for row in rows.values())
    event_map, chance = np.array([(row.ap, row.chance_ap) for row in rows.values() if row.events]).mean(0)
    verdicts = []
    if events < FEW_EVENTS_IN_ALL:
        verdicts.append(f"With {events} events, the set is too small to tell how well the model has learned.")
    if events >= FEW_EVENTS and _level(event_map, chance) == NOT_LEARNED:
        verdicts.append(
            f"The model has not learned: its event mAP is {event_map:.2f}, and constant scores get {chance:.2f}."
        )
    sentences = {
        NOT_LEARNED: "Not learned: {}.",
        TOO_FEW: f"Too few events to tell (under {FEW_EVENTS}): {{}}.",
        ALWAYS_THERE: "Constant scores would find these too, so nothing can be told: {}.",
        UNTESTED: "Not tested, as they never occur: {}.",
    }
    for verdict, sentence in sentences.items():
        if names := [name for name, row in rows.items() if row.verdict == verdict]:
            verdicts.append(sentence.format(some_of(names, 10)))
    if silent := [name for name, row in rows.items() if row.verdict == WEAK and not row.recall]:
        verdicts.append(f"Scored better than chance, but never found at their thresholds: {some_of(silent, 10)}.")
    return verdicts


def _mistakes(kind: str, name: str, spans: Spans, timeline: Timeline, scores: Mapping[str, Scores]) -> list[Mistake]:
    clips = [timeline.clips[place] for place in timeline.clip_at(spans.onsets)]
    times = timeline.in_clips(spans).edges.reshape(-1, 2).tolist()
    return [
        Mistake(kind, name, clip, onset, offset, scores[clip].peak(Event(onset, offset, name)))
        for clip, (onset, offset) in zip(clips, times, strict=True)
    ]


def _with_causes(false_alarms: list[Mistake], spans: Spans, timeline: Timeline) -> list[Mistake]:
    """Each with the other class that covers most of its span."""
    classes = list(timeline.truth)
    covering = timeline.covering(spans, CONFUSED_SHARE)
    explained = list(false_alarms)
    for pair in np.argsort(covering.seconds):  # the last one stays
        place, cause = covering.spans[pair], classes[covering.classes[pair]]
        if cause != explained[place].label:
            explained[place] = explained[place]._replace(true_label=cause)
    return explained


def _in_turn(lists: Iterable[Sequence[Mistake]]) -> list[Mistake]:
    """The first of each list, then the second of each, and so on."""
    return [one for row in itertools.zip_longest(*lists) for one in row if one]
