"""Hits and false alarms at every threshold.

sed_scores_eval counts them threshold by threshold, at a cost that grows with the square of the frames. Here each
distinct detection is judged once instead, which gives the same counts. A level is a score taken as a threshold: it
detects the frames that score at least as much.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pmam_plugin.evaluation.metrics.counting.spans import Spans, paired_off, reaches
from pmam_plugin.evaluation.scores import Track


class Steps(NamedTuple):
    """How a count changes as the level falls, and at which time on the timeline."""

    levels: np.ndarray
    times: np.ndarray
    changes: np.ndarray

    def at(self, levels: np.ndarray) -> np.ndarray:
        """The count at each of these levels."""
        order = np.argsort(-self.levels)
        totals = np.append(0, np.cumsum(self.changes[order]))
        return totals[np.searchsorted(-self.levels[order], -levels, side="right")]


@dataclass(frozen=True, eq=False)
class Detections:
    """Every stretch that some level detects. Each is detected by the levels above its `floor`, up to its `level`."""

    spans: Spans
    levels: np.ndarray
    floors: np.ndarray

    @classmethod
    def in_track(cls, track: Track) -> "Detections":
        """`track` begins and ends with a score of minus infinity, which no level detects."""
        edges, scores = track.compressed()
        before = _nearest_before(scores, np.greater)
        after = len(scores) - 1 - _nearest_before(scores[::-1], np.greater_equal)[::-1]
        first_at_its_level = scores[before] < scores
        before = before[first_at_its_level]
        after = after[first_at_its_level]
        floors = np.maximum(scores[before], scores[after])
        return cls(Spans(edges[before + 1], edges[after]), scores[first_at_its_level], floors)

    def __getitem__(self, chosen: np.ndarray) -> "Detections":
        return Detections(self.spans[chosen], self.levels[chosen], self.floors[chosen])

    def above(self, threshold: float) -> "Detections":
        """The stretches where the score is above `threshold`, in order of time."""
        found = self[(self.floors <= threshold) & (threshold < self.levels)]
        return found[np.argsort(found.spans.onsets)]

    def steps(self, weights: np.ndarray | None = None) -> Steps:
        """Their number at each level, or the sum of their `weights`."""
        weights = np.ones(len(self.levels), int) if weights is None else weights
        return Steps(np.append(self.levels, self.floors), np.tile(self.spans.onsets, 2), np.append(weights, -weights))


class Curve(NamedTuple):
    """One class's counts, from the highest level to the lowest."""

    levels: np.ndarray
    hits: np.ndarray
    false_alarms: np.ndarray


@dataclass(frozen=True, eq=False)
class Counts:
    """One class's detections, judged against its true events."""

    truth: Spans
    right: Detections  # those that lie in true events for a large enough share of their length
    wrong: Detections
    truth_share: float  # of a true event, that right detections must cover for a hit

    def hits(self) -> Steps:
        """The levels at which a true event becomes covered (+1) or stops being so (-1)."""
        truth, found = self.truth, self.right
        detections, events = truth.overlapping(found.spans)
        found = found[detections]
        ends = np.minimum(found.spans.offsets, truth.offsets[events])
        coverage = found.steps(ends - np.maximum(found.spans.onsets, truth.onsets[events]))

        events = np.tile(events, 2)
        order = np.lexsort((-coverage.levels, events))
        events = events[order]
        levels = coverage.levels[order]
        covered = np.cumsum(coverage.changes[order])  # each event's changes add up to zero
        settled = np.ones(len(events), bool)
        settled[:-1] = (events[1:] != events[:-1]) | (levels[1:] != levels[:-1])
        events = events[settled]
        hit = reaches(covered[settled], self.truth_share * truth.lengths[events]) & np.isfinite(levels[settled])
        changes = np.diff(hit.astype(int), prepend=0)
        changed = np.flatnonzero(changes)
        return Steps(levels[settled][changed], truth.onsets[events[changed]], changes[changed])

    def curve(self) -> Curve:
        """The counts at every level where a hit or a false alarm begins or ends."""
        hits, false_alarms = self.hits(), self.wrong.steps()
        levels = falling_levels(hits, false_alarms)
        return Curve(levels, hits.at(levels), false_alarms.at(levels))

    def found(self, threshold: float) -> np.ndarray:
        """Which true events are hit at this threshold."""
        return self.right.above(threshold).spans.cover(self.truth, self.truth_share)

    def matches(self, threshold: float) -> int:
        """How many right detections can each have a hit event of their own, at this threshold."""
        right, hit = self.right.above(threshold).spans, self.truth[self.found(threshold)]
        return int(paired_off(*hit.overlapping(right), (len(right), len(hit))).sum())


def falling_levels(*steps: Steps) -> np.ndarray:
    """The distinct levels at which any of these counts has a step, highest first."""
    levels = np.unique(np.concatenate([one.levels for one in steps]))[::-1]
    return levels[np.isfinite(levels)]


def _nearest_before(scores: np.ndarray, skip: np.ufunc) -> np.ndarray:
    """For each frame, the nearest earlier one for which `skip(earlier, own)` is false."""
    nearest = np.maximum(np.arange(len(scores)) - 1, 0)
    searching = np.flatnonzero(np.isfinite(scores))
    while len(searching):
        searching = searching[skip(scores[nearest[searching]], scores[searching])]
        nearest[searching] = nearest[nearest[searching]]
    return nearest
