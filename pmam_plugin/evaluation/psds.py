"""The polyphonic sound detection score, at every threshold.

sed_scores_eval builds the curves and the score from counts of hits and false alarms. It would also do the counting,
threshold by threshold, at a cost that grows with the square of the frames. Here each distinct detection is judged
once instead, which gives the same counts.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pmam_plugin.evaluation.library import sed_scores_eval
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.scores import TIME_DECIMALS, Track

MAX_FALSE_POSITIVES_AN_HOUR = 100.0


class Scenario(NamedTuple):
    dtc_threshold: float
    gtc_threshold: float
    cttc_threshold: float | None = None
    alpha_ct: float = 0.0
    alpha_st: float = 1.0


PSDS1 = Scenario(0.7, 0.7)
PSDS2 = Scenario(0.1, 0.1, cttc_threshold=0.3, alpha_ct=0.5)


class Psds(NamedTuple):
    value: float
    by_class: dict[str, float]
    false_positives: np.ndarray  # the PSD-ROC
    true_positives: np.ndarray


class Counts(NamedTuple):
    """How one class's counts change as the threshold falls past each level, and in which clip."""

    levels: np.ndarray
    clips: np.ndarray
    hits: np.ndarray
    false_alarms: np.ndarray
    cross_triggers: dict[str, np.ndarray]


class _Detections(NamedTuple):
    """Every stretch that some threshold detects: it does so for thresholds from `floor` up to `level`."""

    onsets: np.ndarray
    offsets: np.ndarray
    levels: np.ndarray
    floors: np.ndarray


class Timeline:
    """The reference's clips laid end to end, so that a class is counted in one pass."""

    def __init__(self, reference: Reference, score_ends: Mapping[str, float]) -> None:
        self.reference, self.clips = reference, list(reference.events)
        ends = [max([score_ends[clip], *(event.offset for event in reference.events[clip])]) for clip in self.clips]
        self.starts = np.append(0, np.cumsum(np.ceil(ends) + 1))[:-1]
        spans: dict[str, list[tuple[float, float]]] = {name: [] for name in reference.classes}
        for clip, start in zip(self.clips, self.starts, strict=True):
            for event in reference.events[clip]:
                spans[event.label].append((start + event.onset, start + event.offset))
        self.truth = {name: np.array(sorted(found)) for name, found in spans.items()}
        self.allowed = int(MAX_FALSE_POSITIVES_AN_HOUR * reference.seconds / 3600) + 1  # false alarms, on the curve

    def count(self, name: str, tracks: Mapping[str, Track], scenario: Scenario, allowed: int | None = None) -> Counts:
        """Thresholds that are sure to give more than `allowed` false alarms may be left out."""
        lowest = self._lowest_useful(name, tracks, allowed or self.allowed)
        found = self._detections([tracks[clip] for clip in self.clips], lowest)
        right = self._covered(found, name, scenario.dtc_threshold)
        wrong = _Detections(*(column[~right] for column in found))
        hit_levels, hit_times, hits = _hits(
            _Detections(*(column[right] for column in found)), self.truth[name], scenario.gtc_threshold
        )
        levels = np.concatenate([hit_levels, wrong.levels, wrong.floors])
        reached = np.isfinite(levels)

        def changes(counted: np.ndarray) -> np.ndarray:
            return np.concatenate([np.zeros_like(hits), counted, -counted], dtype=np.int8)[reached]

        cross_triggers = {
            other: changes(self._covered(wrong, other, scenario.cttc_threshold).view(np.int8))
            for other in self.truth
            if other != name and scenario.cttc_threshold
        }
        times = np.concatenate([hit_times, wrong.onsets, wrong.onsets])[reached]
        return Counts(
            levels[reached],
            np.searchsorted(self.starts, times, side="right") - 1,
            np.append(hits, np.zeros(2 * len(wrong.levels), int))[reached],
            changes(np.ones(len(wrong.levels), np.int8)),
            cross_triggers,
        )

    def psds(self, counts: Mapping[str, Counts], scenario: Scenario) -> Psds:
        if len(counts) == 1:  # with no other class there is nothing to cross-trigger
            scenario = scenario._replace(cttc_threshold=None, alpha_ct=0.0)
        deltas = {}
        for name, c in counts.items():
            cross_triggers = {f"cts\\{other}": found for other, found in c.cross_triggers.items()}  # its nesting
            changes = {"tps": c.hits, "fps": c.false_alarms, **cross_triggers}
            deltas[name] = _on_the_curve(c.levels, changes, self.allowed)
        truth = [(onset, offset, name) for name in counts for onset, offset in self.truth[name].tolist()]
        value, by_class, (true_positives, false_positives), _ = sed_scores_eval.intersection_based.psds(
            None,
            {"all": truth},
            {"all": self.reference.seconds},
            deltas={"all": deltas},
            max_efpr=MAX_FALSE_POSITIVES_AN_HOUR,
            **scenario._asdict(),
        )
        return Psds(float(value), {name: float(v) for name, v in by_class.items()}, false_positives, true_positives)

    def _lowest_useful(self, name: str, tracks: Mapping[str, Track], allowed: int) -> float:
        """A clip without the class has a false alarm at every threshold under its peak."""
        others = (clip for clip, events in self.reference.events.items() if all(e.label != name for e in events))
        peaks = sorted((float(tracks[clip].values.max()) for clip in others), reverse=True)
        return peaks[allowed] if len(peaks) > allowed else -np.inf

    def _detections(self, tracks: Sequence[Track], lowest: float) -> _Detections:
        # A frame that no threshold reaches stands before each clip and after the last.
        edges = np.concatenate(
            [[-1.0], *(t.boundaries + s for t, s in zip(tracks, self.starts, strict=True)), [np.inf]]
        )
        scores = np.concatenate([[-np.inf], *(part for track in tracks for part in (track.values, [-np.inf]))])
        edges, scores = Track(edges, np.where(scores < lowest, -np.inf, scores)).compressed()
        before = _nearest_before(scores, np.greater)
        after = len(scores) - 1 - _nearest_before(scores[::-1], np.greater_equal)[::-1]
        first_at_its_level = scores[before] < scores
        before, after = before[first_at_its_level], after[first_at_its_level]
        floors = np.maximum(scores[before], scores[after])
        return _Detections(edges[before + 1], edges[after], scores[first_at_its_level], floors)

    def _covered(self, found: _Detections, name: str, share: float) -> np.ndarray:
        """Which detections lie in that class's events for at least `share` of their length."""
        edges = self.truth[name].ravel()
        truth = Track(edges, 1.0 - np.arange(len(edges) - 1) % 2)
        return _reaches(
            truth.integral(found.offsets) - truth.integral(found.onsets), share * (found.offsets - found.onsets)
        )


def usable_levels(levels: np.ndarray, false_alarms: np.ndarray, allowed: int) -> tuple[np.ndarray, np.ndarray]:
    """The changes in falling order, and the places in it where a level ends with no more false alarms than allowed."""
    order = np.argsort(-levels)
    last_of_its_level = np.diff(levels[order], append=-np.inf) != 0
    return order, np.flatnonzero(last_of_its_level & (np.cumsum(false_alarms[order]) <= allowed))


def _on_the_curve(
    levels: np.ndarray, changes: Mapping[str, np.ndarray], allowed: int
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Most levels have too many false alarms to count. Each passes its changes on to the next one that may."""
    order, kept = usable_levels(levels, changes["fps"], allowed)
    if not len(kept):  # the library needs a level even then
        return np.zeros(1), dict.fromkeys(changes, np.zeros(1))
    order = order[: kept[-1] + 1]
    summed = {name: np.diff(np.cumsum(found[order])[kept], prepend=0) for name, found in changes.items()}
    return levels[order[kept]], summed


def _reaches(seconds: np.ndarray, needed: np.ndarray) -> np.ndarray:
    return seconds.round(TIME_DECIMALS) >= needed.round(TIME_DECIMALS)


def _nearest_before(scores: np.ndarray, skip: np.ufunc) -> np.ndarray:
    """For each frame, the nearest earlier one for which `skip(earlier, own)` is false."""
    nearest = np.maximum(np.arange(len(scores)) - 1, 0)
    searching = np.flatnonzero(np.isfinite(scores))
    while len(searching := searching[skip(scores[nearest[searching]], scores[searching])]):
        nearest[searching] = nearest[nearest[searching]]
    return nearest


def _hits(found: _Detections, truth: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Levels and times at which a true event becomes covered (+1) or stops being so (-1)."""
    first = np.searchsorted(truth[:, 1], found.onsets, side="right")
    touched = np.searchsorted(truth[:, 0], found.offsets) - first
    detection = np.repeat(np.arange(len(first)), touched)
    event = np.repeat(first - (np.cumsum(touched) - touched), touched) + np.arange(len(detection))
    overlap = np.minimum(found.offsets[detection], truth[event, 1]) - np.maximum(
        found.onsets[detection], truth[event, 0]
    )

    events, levels = np.tile(event, 2), np.append(found.levels[detection], found.floors[detection])
    order = np.lexsort((-levels, events))
    events, levels = events[order], levels[order]
    covered = np.cumsum(np.append(overlap, -overlap)[order])  # each event's changes add up to zero
    settled = np.ones(len(events), bool)
    settled[:-1] = (events[1:] != events[:-1]) | (levels[1:] != levels[:-1])
    onsets, offsets = truth[events[settled]].T
    hit = _reaches(covered[settled], share * (offsets - onsets))
    return levels[settled], onsets, np.diff(hit.astype(int), prepend=0)
