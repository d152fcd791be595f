"""A reference's clips laid end to end, so that a class is judged in one pass."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pmam_plugin.evaluation.metrics.counting.coverage import Coverage, CoverageIndex
from pmam_plugin.evaluation.metrics.counting.curves import Counts, Detections
from pmam_plugin.evaluation.metrics.counting.spans import Spans
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.scores import TIME_DECIMALS, Scores, Track
from pmam_plugin.labels.events import Event

SLIVER = 0.5  # of a class's median event


class Tolerance(NamedTuple):
    """When a detection is right, and when a true event is hit."""

    dtc_threshold: float  # the share of a detection that must lie in true events
    gtc_threshold: float  # the share of a true event that right detections must cover


class Timeline:
    """Each clip starts on a whole second, and at least one second after the clip before it.

    Scores in a stretch that nobody judged are never detected, except within the class's own events.
    """

    def __init__(self, reference: Reference, output_ends: Mapping[str, float]) -> None:
        """`output_ends` says, by clip, how far the scores or detections reach."""
        self.reference = reference
        self.clips = list(reference.events)
        ends = [max(reference.end_of(clip), output_ends.get(clip, 0)) for clip in self.clips]
        edges = np.append(0, np.cumsum(np.ceil(ends) + 1))
        self.starts = edges[:-1]
        self.length = edges[-1]
        self.truth = self.by_class(reference.events)
        self.class_seconds = np.array([truth.lengths.sum() for truth in self.truth.values()])
        self._indexes: dict[float, CoverageIndex] = {}
        self.unjudged = Spans.of(
            (start + onset, start + offset)
            for clip, start, end in zip(self.clips, self.starts, ends, strict=True)
            for onset, offset in reference.unjudged_in(clip, end)
        )
        self._judged_for = self.by_class(reference.judged_for)

    @classmethod
    def of(cls, reference: Reference, scores: Mapping[str, Scores]) -> "Timeline":
        """With room for these scores, which are by clip."""
        return cls(reference, {clip: scores[clip].end for clip in reference.events})

    def by_class(self, events: Mapping[str, Sequence[Event]]) -> dict[str, Spans]:
        """Events by clip, as each class's spans on the timeline."""
        pairs = defaultdict(list)
        for clip, start in zip(self.clips, self.starts, strict=True):
            for event in events.get(clip, ()):
                pairs[event.label].append((start + event.onset, start + event.offset))
        return {name: Spans.of(pairs[name]) for name in sorted(pairs)}

    def in_clips(self, spans: Spans) -> Spans:
        """Spans on the timeline, each counted from the start of its own clip."""
        starts = self.starts[self.clip_at(spans.onsets)]
        return Spans((spans.onsets - starts).round(TIME_DECIMALS), (spans.offsets - starts).round(TIME_DECIMALS))

    def clip_at(self, times: np.ndarray) -> np.ndarray:
        """The place in `clips` of each time."""
        return np.searchsorted(self.starts, times, side="right") - 1

    def truth_of(self, name: str) -> Spans:
        """A class's true events, of which there may be none."""
        return self.truth.get(name, Spans.of([]))

    def unjudged_for(self, name: str) -> Spans:
        """Where nobody has looked for the class."""
        return self.unjudged.without(self._judged_for[name]) if name in self._judged_for else self.unjudged

    def unknown(self, name: str) -> Spans:
        """Where nobody has said whether the class is there."""
        return self.unjudged_for(name).without(self.truth_of(name))

    def tracks(self, name: str, scores: Mapping[str, Scores]) -> list[Track]:
        """One class's scores, in the order of `clips`."""
        return [scores[clip].track(name) for clip in self.clips]

    def joined(self, name: str, tracks: Sequence[Track]) -> Track:
        """The clips' tracks as one. It is minus infinity between them, and where the class is unknown."""
        gap = [-np.inf]
        shifted = (track.boundaries + start for track, start in zip(tracks, self.starts, strict=True))
        values = np.concatenate([gap, *(part for track in tracks for part in (track.values, gap))])
        whole = Track(np.concatenate([[-1.0], *shifted, [np.inf]]), values)
        if not len(self.unjudged):
            return whole
        unknown = self.unknown(name)
        edges = np.union1d(whole.boundaries, unknown.edges)
        return Track(edges, np.where(unknown.contains(edges[:-1]), -np.inf, whole.at(edges)))

    def detections(self, name: str, tracks: Sequence[Track], most_false_alarms: int | None = None) -> Detections:
        """What every level detects. Levels that are sure to give more than `most_false_alarms` may be left out."""
        whole = self.joined(name, tracks)
        if most_false_alarms is not None:
            whole.values[whole.values < self._lowest_level(name, tracks, most_false_alarms)] = -np.inf
        return Detections.in_track(whole)

    def count(self, name: str, found: Detections, tolerance: Tolerance) -> Counts:
        """Judge a class's detections."""
        truth = self.truth_of(name)
        right = truth.cover(found.spans, tolerance.dtc_threshold)
        wrong = found[~right]
        return Counts(truth, found[right], wrong[~self.slivers(name, wrong.spans)], tolerance.gtc_threshold)

    def slivers(self, name: str, spans: Spans) -> np.ndarray:
        """Which detections are only the edge of one in an unjudged stretch. They are no false alarms."""
        if not len(self.unjudged) or name not in self.truth:
            return np.zeros(len(spans), bool)
        edges = self.unknown(name).edges
        adjoining = np.isin(spans.onsets, edges) | np.isin(spans.offsets, edges)
        return adjoining & (spans.lengths < SLIVER * np.median(self.truth[name].lengths))

    def covering(self, spans: Spans, share: float) -> Coverage:
        """The classes, by their places in `truth`, whose events cover at least `share` of each span."""
        if share not in self._indexes:
            self._indexes[share] = CoverageIndex(list(self.truth.values()), self.length, share)
        return self._indexes[share].covering(spans)

    @cached_property
    def seconds(self) -> float:
        """How much was judged."""
        return self.reference.seconds

    def seconds_for(self, name: str) -> float:
        """How much was judged for a class."""
        return self.reference.seconds_for(name) if self._judged_for else self.seconds

    def _lowest_level(self, name: str, tracks: Sequence[Track], most_false_alarms: int) -> float:
        """A clip that is known to lack the class has a false alarm at every level up to its peak."""
        may_have_it = self.clip_at(np.append(self.truth_of(name).onsets, self.unjudged.onsets))
        lacking = np.setdiff1d(np.arange(len(tracks)), may_have_it)
        peaks = sorted((float(tracks[clip].values.max()) for clip in lacking), reverse=True)
        return peaks[most_false_alarms] if len(peaks) > most_false_alarms else -np.inf
