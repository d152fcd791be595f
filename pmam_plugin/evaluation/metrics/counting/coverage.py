"""Which classes' events a detection lies on, in time that does not grow with the number of classes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from pmam_plugin.evaluation.metrics.counting.spans import Spans, pairs_in_ranges, reaches

MOST_BUCKETS = 1 << 20


class Coverage(NamedTuple):
    """Pairs of a span and a class, and the seconds of the span that lie in the class's events."""

    spans: np.ndarray
    classes: np.ndarray
    seconds: np.ndarray


class CoverageIndex:
    """Finds the classes that cover at least `share` of a span.

    A span lies in a bucket of time that is at most four times as long. Few classes can fill enough of one bucket, and
    only those are tried. `truth` holds each class's events, and all events and spans end before `length`.
    """

    def __init__(self, truth: Sequence[Spans], length: float, share: float) -> None:
        self._length = length
        self._share = share
        self._class_count = len(truth)
        self._classes = np.repeat(np.arange(len(truth)), [len(events) for events in truth])
        self._events = Spans(*np.concatenate([(events.onsets, events.offsets) for events in truth], 1))
        self._end_to_end = self._shifted(self._events, self._classes)
        self._finest_step = max(self._events.lengths.mean(), length / MOST_BUCKETS)
        self._candidates: dict[int, csr_array] = {}

    def covering(self, spans: Spans) -> Coverage:
        """The pairs in which the class covers enough of the span."""
        scales = np.ceil(np.log2((spans.lengths / self._finest_step).clip(1))).astype(int)
        pairs = [np.zeros((2, 0), int)]
        for scale in np.unique(scales).tolist():
            rows = np.flatnonzero(scales == scale)
            buckets = (spans.onsets[rows] // (self._finest_step * 2**scale)).astype(int)
            places, classes = self._candidates_at(scale)[buckets].nonzero()
            pairs.append(np.stack([rows[places], classes]))
        rows, classes = np.concatenate(pairs, 1)
        seconds = self._end_to_end.seconds_in(self._shifted(spans[rows], classes))
        enough = reaches(seconds, self._share * spans.lengths[rows])
        return Coverage(rows[enough], classes[enough], seconds[enough])

    def _shifted(self, spans: Spans, classes: np.ndarray) -> Spans:
        """Each class gets a stretch of time of its own, so that one search serves them all."""
        return Spans(spans.onsets + classes * self._length, spans.offsets + classes * self._length)

    def _candidates_at(self, scale: int) -> csr_array:
        """`[buckets,classes]`, for spans of a half to one step. A bucket begins at each step and lasts two."""
        if scale not in self._candidates:
            step = self._finest_step * 2**scale
            first, last = ((times // step).astype(int) for times in (self._events.onsets, self._events.offsets))
            events, buckets = pairs_in_ranges((first - 1).clip(0), last + 1)
            ends = np.minimum(self._events.offsets[events], (buckets + 2) * step)
            inside = ends - np.maximum(self._events.onsets[events], buckets * step)
            shape = (int(self._length // step) + 1, self._class_count)
            seconds = csr_array((inside, (buckets, self._classes[events])), shape)
            shortest_span = step / 2 if scale else 0
            self._candidates[scale] = seconds > max(self._share * shortest_span - 1e-5, 0)
        return self._candidates[scale]
