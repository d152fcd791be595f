"""Precision and recall of events: over all thresholds, at one, and the best one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pmam_plugin.evaluation.metrics.counting.curves import Counts, falling_levels
from pmam_plugin.evaluation.metrics.counting.spans import Spans, paired_off, pairs_in_ranges, reaches
from pmam_plugin.evaluation.metrics.counting.timeline import Timeline, Tolerance
from pmam_plugin.evaluation.scores import Track

HALF_OVERLAP = Tolerance(0.5, 0.5)  # that of event mAP and of intersection F1
COLLAR = 0.2  # seconds, for onsets and offsets
OFFSET_COLLAR_SHARE = 0.2  # of the true event's length, if that is more


class Tally(NamedTuple):
    """One class at one threshold."""

    hits: int
    false_alarms: int
    positives: int  # true events, or true segments

    @classmethod
    def at(cls, counts: Counts, threshold: float) -> "Tally":
        """Of the detections whose scores are above `threshold`."""
        return cls(int(counts.found(threshold).sum()), len(counts.wrong.above(threshold).spans), len(counts.truth))

    @property
    def precision(self) -> float | None:
        """None if nothing was detected."""
        return self.hits / (self.hits + self.false_alarms) if self.hits or self.false_alarms else None

    @property
    def recall(self) -> float | None:
        """None if there was nothing to detect."""
        return self.hits / self.positives if self.positives else None

    @property
    def f1(self) -> float:
        """The harmonic mean of precision and recall."""
        return 2 * self.hits / max(self.hits + self.false_alarms + self.positives, 1)


def collar_tally(timeline: Timeline, name: str, detected: Spans, *, rounded: bool = True) -> Tally:
    """Pair off as many of a class's detections and true events as lie within the collars of each other.

    Differences are `rounded` to the microsecond by sed_scores_eval. sed_eval takes them as floating point gives them,
    so that to it 1.1 s is outside the collar of 0.9 s.
    """
    truth = timeline.truth[name]
    nearby = 2 * COLLAR
    rows, events = pairs_in_ranges(
        np.searchsorted(truth.onsets, detected.onsets - nearby), np.searchsorted(truth.onsets, detected.onsets + nearby)
    )
    found, true = timeline.in_clips(detected[rows]), timeline.in_clips(truth[events])
    allows = reaches if rounded else np.greater_equal
    onset_fits = allows(COLLAR, np.abs(found.onsets - true.onsets))
    offset_fits = allows(np.maximum(COLLAR, OFFSET_COLLAR_SHARE * true.lengths), np.abs(found.offsets - true.offsets))
    fits = onset_fits & offset_fits
    matched = paired_off(rows[fits], events[fits], (len(detected), len(truth)))
    false_alarms = ~matched & ~timeline.slivers(name, detected)
    return Tally(int(matched.sum()), int(false_alarms.sum()), len(truth))


def overlap_counts(timeline: Timeline, name: str, tracks: Sequence[Track]) -> Counts:
    """A class's detections at every level, judged by `HALF_OVERLAP`."""
    return timeline.count(name, timeline.detections(name, tracks), HALF_OVERLAP)


def precision_area(hits: np.ndarray, false_alarms: np.ndarray) -> float:
    """The sum, over each number of hits from 1 on, of the best precision with at least that many."""
    best = np.zeros(int(hits.max(initial=0)) + 1)
    np.maximum.at(best, hits, hits / np.maximum(hits + false_alarms, 1))
    return float(np.maximum.accumulate(best[:0:-1]).sum())


def average_precision(counts: Counts) -> float:
    """The area under a class's interpolated precision-recall curve."""
    curve = counts.curve()
    return precision_area(curve.hits, curve.false_alarms) / len(counts.truth)


def best_threshold(counts: Counts) -> float | None:
    """The middle of the widest range of thresholds with the best F1; None if none hits anything.

    No collar in seconds suits both a syllable and a vacuum cleaner, so events are matched by overlap. A detection is
    credited with one event at most and an event with one detection, so that neither joining nor splitting them pays.
    """
    hits, right, wrong = counts.hits(), counts.right.steps(), counts.wrong.steps()
    levels = falling_levels(right, wrong)
    levels = levels[levels > 0]  # a threshold is at least 0, and a score must be above it
    right_detections = right.at(levels)
    matched = np.minimum(hits.at(levels), right_detections)
    f1 = 2 * matched / (len(counts.truth) + right_detections + wrong.at(levels))
    if not f1.any():
        return None
    turns = np.append(levels, 0)[np.diff(f1 == f1.max(), prepend=False, append=False)]
    highest, lowest = turns.reshape(-1, 2)[np.argmax(turns[::2] - turns[1::2])]
    middle = float(np.float32((highest + lowest) / 2))  # scores are compared with it in fp32
    return middle if lowest <= middle < highest else float(lowest)
