"""Precision and recall of events: over all thresholds, at one, and the best one."""

from typing import NamedTuple

import numpy as np

from pmam_plugin.evaluation.metrics.counting.curves import Counts, falling_levels
from pmam_plugin.evaluation.metrics.counting.timeline import Tolerance

HALF_OVERLAP = Tolerance(0.5, 0.5)  # that of event mAP and of intersection F1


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
