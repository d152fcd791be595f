"""Metrics on resampled test sets. Systems that share the resamples can be compared pair by pair."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from pmam_plugin.evaluation.metrics.counting.curves import Counts, Steps
from pmam_plugin.evaluation.metrics.counting.timeline import Timeline
from pmam_plugin.evaluation.metrics.maestro import recordings_of
from pmam_plugin.evaluation.metrics.precision_recall import HALF_OVERLAP, precision_area
from pmam_plugin.evaluation.metrics.psds import MAX_FALSE_POSITIVES_AN_HOUR, PSDS1
from pmam_plugin.evaluation.metrics.segments import MAX_FALSE_POSITIVE_RATE, Segments
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.scores import Scores, Track
from pmam_plugin.evaluation.validation import respelled

RESAMPLES = 1000
COUNTS_AT_A_TIME = 1 << 20  # levels times resamples, which bounds the temporaries


class Resampled(NamedTuple):
    """One value of each metric for each resample."""

    psds1: np.ndarray
    event_map: np.ndarray


class _Totals(NamedTuple):
    """One class's counts `[rows,levels]` in some of the resamples."""

    rows: np.ndarray
    hits: np.ndarray
    false_alarms: np.ndarray


class _RunningMoments:
    """The mean and spread over classes by Welford's method, so that only one class is held at a time."""

    def __init__(self, resamples: int, width: int) -> None:
        self.classes = np.zeros((resamples, 1))
        self.mean = np.zeros((resamples, width))
        self._squares = np.zeros((resamples, width))

    def add(self, totals: np.ndarray, events: np.ndarray) -> None:
        """Take a class's `totals[resamples,width]` per event. It is left out of resamples that lack its events."""
        drawn = events[:, None] > 0
        values = totals / events[:, None].clip(1)
        self.classes += drawn
        deviation = (values - self.mean) * drawn
        self.mean += deviation / self.classes.clip(1)
        self._squares += deviation * (values - self.mean)

    def standard_deviation(self) -> np.ndarray:
        return np.sqrt(self._squares.clip(0) / self.classes.clip(1))


def draw_resamples(clips: int, count: int = RESAMPLES, seed: int = 0) -> np.ndarray:
    """How often each clip is drawn, `[count,clips]`."""
    return np.random.default_rng(seed).multinomial(clips, np.full(clips, 1 / clips), count)


def resampled_metrics(scores: Mapping[str, Scores], reference: Reference, draws: np.ndarray) -> Resampled:
    """One value for each row of `draws[resamples,clips]`, whose columns follow the reference's clips."""
    timeline = Timeline.of(reference, scores)
    seconds = draws @ [reference.judged_seconds(clip) for clip in timeline.clips]
    allowed = seconds.clip(1e-6) / 3600 * MAX_FALSE_POSITIVES_AN_HOUR
    most = int(allowed.max())
    recalls = _RunningMoments(len(draws), most + 1)
    precisions = _RunningMoments(len(draws), 1)
    for name, truth in timeline.truth.items():
        found = timeline.detections(name, timeline.tracks(name, scores))
        events = draws @ np.bincount(timeline.clip_at(truth.onsets), minlength=len(timeline.clips))
        hits = _best_hits(timeline, timeline.count(name, found, PSDS1.tolerance), draws, most)
        # A class that was looked for in less audio is allowed fewer false alarms at the same rate.
        allowances = np.arange(most + 1) * (timeline.seconds_for(name) / timeline.seconds)
        recalls.add(hits[:, allowances.astype(int)], events)
        precisions.add(_precision_areas(timeline, timeline.count(name, found, HALF_OVERLAP), draws)[:, None], events)
    effective = (recalls.mean - PSDS1.alpha_st * recalls.standard_deviation()).clip(0)
    widths = (allowed[:, None] - np.arange(most + 1)).clip(0, 1)
    return Resampled((effective * widths).sum(1) / allowed, precisions.mean[:, 0])


def _best_hits(timeline: Timeline, counts: Counts, draws: np.ndarray, most: int) -> np.ndarray:
    """`[resamples,most+1]`: the most hits that any level gives with at most that many false alarms."""
    curve = counts.curve()
    # No resample can use a level that has several times too many false alarms on the clips as they are.
    levels = curve.levels[(curve.false_alarms <= 4 * most + 50) & (curve.hits > 0)]
    best = np.zeros((len(draws), most + 2), int)  # the last column takes the levels with too many
    for totals in _totals(timeline, counts, levels, draws):
        places = totals.rows[:, None] * (most + 2) + totals.false_alarms.clip(max=most + 1)
        np.maximum.at(best.ravel(), places.ravel(), totals.hits.ravel())
    return np.maximum.accumulate(best[:, :-1], 1)


def _precision_areas(timeline: Timeline, counts: Counts, draws: np.ndarray) -> np.ndarray:
    """Between two changes in the hits, only the level with the fewest false alarms on the real clips is tried."""
    curve = counts.curve()
    stretches = np.cumsum(np.isin(curve.levels, counts.hits().levels))
    order = np.lexsort((curve.false_alarms, stretches))
    levels = curve.levels[order[np.diff(stretches[order], prepend=-1) > 0]]
    return np.array(
        [
            precision_area(hits, false_alarms)
            for totals in _totals(timeline, counts, levels, draws)
            for hits, false_alarms in zip(totals.hits, totals.false_alarms, strict=True)
        ]
    )


def _totals(timeline: Timeline, counts: Counts, levels: np.ndarray, draws: np.ndarray) -> Iterator[_Totals]:
    hits = _changes_by_clip(timeline, counts.hits(), levels)
    false_alarms = _changes_by_clip(timeline, counts.wrong.steps(), levels)
    # Most levels only widen a detection, which changes no count.
    telling = np.flatnonzero((abs(hits) + abs(false_alarms)).sum(1))
    hits = hits[telling]
    false_alarms = false_alarms[telling]
    size = max(COUNTS_AT_A_TIME // max(len(telling), 1), 1)
    for first in range(0, len(draws), size):
        rows = np.arange(first, min(first + size, len(draws)))
        yield _Totals(rows, (hits @ draws[rows].T).cumsum(0).T, (false_alarms @ draws[rows].T).cumsum(0).T)


def _changes_by_clip(timeline: Timeline, steps: Steps, levels: np.ndarray) -> csr_array:
    """`[levels,clips]`: how the count changes from each of the falling levels' predecessor to it."""
    places = (np.searchsorted(-levels, -steps.levels), timeline.clip_at(steps.times))
    return csr_array((steps.changes, places), (len(levels) + 1, len(timeline.clips)))[:-1]


def resampled_mpauc(scores: Mapping[str, Scores], chunks: Reference, draws: np.ndarray | None = None) -> np.ndarray:
    """MAESTRO's mpAUC on resamples of its whole recordings, as the chunks of one overlap and sound alike.

    Args:
        scores: By recording.
        chunks: The labels, by chunk.
        draws: `[resamples,recordings]`, in the order of the recordings' names. By default they are independent of
            `draw_resamples`' own, so that the results can be added to those of another test set.

    Returns:
        A value for each resample. It is NaN if no class is both present and absent there.
    """
    events = dict(sorted(recordings_of(chunks).items()))
    draws = draw_resamples(len(events), seed=1) if draws is None else draws
    reference = Reference(events, {recording: scores[recording].end for recording in events}, len(events))
    scores = respelled(scores, reference.classes, "The system")
    timeline = Timeline.of(reference, scores)
    recording_numbers = Track(np.append(timeline.starts, timeline.length), np.arange(len(events), dtype=float))
    areas = []
    for name in timeline.truth:
        peaks = Segments.of(timeline, name, timeline.joined(name, timeline.tracks(name, scores)))
        areas.append(_partial_areas(peaks, Segments.of(timeline, name, recording_numbers), draws))
    return np.ma.masked_invalid(areas).mean(0).filled(np.nan)


def _partial_areas(peaks: Segments, recordings: Segments, draws: np.ndarray) -> np.ndarray:
    """One class's partial AUC in each resample, or NaN. `recordings` says where each of the segments is from."""
    levels = np.append(np.unique(peaks.positives)[::-1], -np.inf)  # the last one detects everything
    rates = []
    for values, origins in zip(peaks, recordings, strict=True):
        detected = np.zeros((draws.shape[1], len(levels)))
        np.add.at(detected, (origins.astype(int), np.searchsorted(-levels, -values)), 1)
        totals = draws @ detected.cumsum(1)
        with np.errstate(invalid="ignore"):
            rates.append(totals / totals[:, -1:])
    recalls, false_positive_rates = rates
    widths = np.diff(false_positive_rates.clip(max=MAX_FALSE_POSITIVE_RATE))
    return (widths * recalls[:, :-1]).sum(1) / MAX_FALSE_POSITIVE_RATE
