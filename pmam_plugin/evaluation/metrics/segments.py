"""Judging whole seconds instead of events."""

from typing import NamedTuple

import numpy as np

from pmam_plugin.evaluation.metrics.counting.spans import Spans, pairs_in_ranges
from pmam_plugin.evaluation.metrics.counting.timeline import Timeline
from pmam_plugin.evaluation.metrics.precision_recall import Tally
from pmam_plugin.evaluation.metrics.psds import Roc
from pmam_plugin.evaluation.scores import TIME_DECIMALS, Track

SEGMENT_LENGTH = 1.0  # seconds; a timeline's clips start on whole ones
MAX_FALSE_POSITIVE_RATE = 0.1  # of the partial AUC


class Segments(NamedTuple):
    """One class's highest score in each segment that it is in, and in each that it is known not to be in."""

    positives: np.ndarray
    negatives: np.ndarray

    @classmethod
    def of(cls, timeline: Timeline, name: str, joined: Track) -> "Segments":
        """From the class's scores on the timeline."""
        durations = np.array([timeline.reference.durations[clip] for clip in timeline.clips])
        starts = timeline.starts.astype(int)
        _, onsets = pairs_in_ranges(starts, starts + np.ceil(durations).astype(int))
        segments = Spans(onsets, onsets + SEGMENT_LENGTH)
        edges = joined.boundaries.round(TIME_DECIMALS)
        frames = Spans(edges.searchsorted(segments.onsets, "right") - 1, edges.searchsorted(segments.offsets))
        peaks = np.maximum.reduceat(np.append(joined.values, -np.inf), frames.edges)[::2]
        present = timeline.truth[name].overlaps(segments)
        return cls(peaks[present], peaks[~present & ~timeline.unjudged_for(name).overlaps(segments)])

    def tally(self, threshold: float) -> Tally:
        """Of the segments whose scores are above `threshold`."""
        return Tally(
            int(np.sum(self.positives > threshold)), int(np.sum(self.negatives > threshold)), len(self.positives)
        )

    def auc(self, limit: float = 1.0) -> float | None:
        """The mean recall up to this false positive rate. None if either kind of segment is lacking."""
        if not (len(self.positives) and len(self.negatives)):
            return None
        hits, detected = self._counts()
        return Roc.best_of((detected - hits) / len(self.negatives), hits / len(self.positives)).area(limit)

    def best_f1(self) -> float:
        """At the threshold that suits these very segments best."""
        hits, detected = self._counts()
        return float(np.max(2 * hits / (detected + len(self.positives)), initial=0))

    def average_precision(self) -> float:
        """The mean precision at which the positives are found, with no interpolation, as scikit-learn has it."""
        hits, detected = self._counts()
        return float(np.diff(hits, prepend=0) @ (hits / detected) / len(self.positives))

    def _counts(self) -> tuple[np.ndarray, np.ndarray]:
        """The positives and all segments that are detected, at each positive's score from the highest down."""
        levels = np.unique(self.positives[np.isfinite(self.positives)])[::-1]
        hits, false_alarms = (len(peaks) - np.sort(peaks).searchsorted(levels) for peaks in self)
        return hits, hits + false_alarms


def segment_tally(timeline: Timeline, name: str, detected: Spans) -> Tally:
    """Of the segments that a class's detections reach into."""
    present, found = _segments_in(timeline.truth[name]), _segments_in(detected)
    wrong = np.setdiff1d(found, present)
    unjudged = timeline.unjudged_for(name).overlaps(Spans(wrong, wrong + SEGMENT_LENGTH))
    return Tally(len(found) - len(wrong), int(np.sum(~unjudged)), len(present))


def _segments_in(spans: Spans) -> np.ndarray:
    """The onsets of the segments that share some time with a span."""
    return np.unique(pairs_in_ranges(np.floor(spans.onsets).astype(int), np.ceil(spans.offsets).astype(int))[1])
