"""The polyphonic sound detection score (Bilen et al., ICASSP 2020), over every threshold (Ebbers et al., 2022)."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pmam_plugin.evaluation.metrics.counting.curves import Detections
from pmam_plugin.evaluation.metrics.counting.timeline import Timeline, Tolerance

MAX_FALSE_POSITIVES_AN_HOUR = 100.0


class Scenario(NamedTuple):
    """The parameters of a PSDS, under sed_scores_eval's names."""

    dtc_threshold: float
    gtc_threshold: float
    cttc_threshold: float | None = None
    alpha_ct: float = 0.0
    alpha_st: float = 1.0

    @property
    def tolerance(self) -> Tolerance:
        """What decides hits and false alarms."""
        return Tolerance(self.dtc_threshold, self.gtc_threshold)


PSDS1 = Scenario(0.7, 0.7)
PSDS2 = Scenario(0.1, 0.1, cttc_threshold=0.3, alpha_ct=0.5)


class Roc(NamedTuple):
    """A staircase from the origin on: `true_positives[i]` holds from `false_positives[i]` to the next."""

    false_positives: np.ndarray
    true_positives: np.ndarray

    @classmethod
    def best_of(cls, false_positives: np.ndarray, true_positives: np.ndarray) -> "Roc":
        """From operating points in any order, of which those that another beats are dropped."""
        order = np.argsort(false_positives)
        best = np.maximum.accumulate(true_positives[order])
        rising = np.diff(best, prepend=0) > 0
        return cls(np.append(0, false_positives[order][rising]), np.append(0, best[rising]))

    def at(self, false_positives: np.ndarray) -> np.ndarray:
        """The true positive rate at each of these false positive rates."""
        return self.true_positives[np.searchsorted(self.false_positives, false_positives, side="right") - 1]

    def area(self, limit: float = MAX_FALSE_POSITIVES_AN_HOUR) -> float:
        """The mean true positive rate up to this false positive rate."""
        widths = np.diff(self.false_positives.clip(max=limit), append=limit)
        return float(widths @ self.true_positives / limit)


class Psds(NamedTuple):
    """The score, each class's own, and the PSD-ROC."""

    value: float
    by_class: dict[str, float]
    roc: Roc


def most_false_alarms(timeline: Timeline) -> int:
    """A level with more than this many is off the curve."""
    return int(MAX_FALSE_POSITIVES_AN_HOUR * timeline.seconds / 3600) + 1


def class_roc(timeline: Timeline, name: str, found: Detections, scenario: Scenario) -> Roc:
    """One class's recall against its effective false positives an hour."""
    counts = timeline.count(name, found, scenario.tolerance)
    curve = counts.curve()
    on_the_curve = (curve.false_alarms <= most_false_alarms(timeline)) & (curve.hits > 0)
    per_second = curve.false_alarms[on_the_curve] / timeline.seconds_for(name)
    if scenario.cttc_threshold and len(timeline.truth) > 1:
        rates = _cross_trigger_rates(timeline, name, counts.wrong, curve.levels[on_the_curve], scenario.cttc_threshold)
        per_second += scenario.alpha_ct * rates
    return Roc.best_of(per_second * 3600, curve.hits[on_the_curve] / len(counts.truth))


def combine(rocs: Mapping[str, Roc], scenario: Scenario) -> Psds:
    """The classes' mean recall, less `alpha_st` times its standard deviation."""
    rates = np.unique(np.concatenate([roc.false_positives for roc in rocs.values()]))
    mean = sum(roc.at(rates) for roc in rocs.values()) / len(rocs)
    variance = sum((roc.at(rates) - mean) ** 2 for roc in rocs.values()) / len(rocs)
    effective = Roc(rates, np.maximum(mean - scenario.alpha_st * np.sqrt(variance), 0))
    return Psds(effective.area(), {name: roc.area() for name, roc in rocs.items()}, effective)


def _cross_trigger_rates(
    timeline: Timeline, name: str, wrong: Detections, levels: np.ndarray, share: float
) -> np.ndarray:
    """At each of the falling `levels`: the false alarms on another class per second of it, averaged over those."""
    detected_at_some_level = np.searchsorted(-levels, -wrong.levels) < np.searchsorted(-levels, -wrong.floors)
    wrong = wrong[detected_at_some_level]
    others = len(timeline.truth) - 1
    by_class = 1 / (others * timeline.class_seconds)
    by_class[list(timeline.truth).index(name)] = 0
    triggers = timeline.covering(wrong.spans, share)
    weights = np.bincount(triggers.spans, by_class[triggers.classes], len(wrong.spans))
    return wrong.steps(weights).at(levels).clip(0)
