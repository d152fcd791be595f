"""One class's precision and threshold from a sample, by logistic regression on the logit of the confidence.

Wood and Kahl (Journal of Ornithology, 2024) describe this use for BirdNET. The posterior is taken on a grid, so that
a few answers that are all right give a wide interval instead of an infinite slope.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit, logit

BINS = 10
DRAWS = 2000
# The log-odds of being right at the answers' mean confidence, and their rise for each standard deviation.
INTERCEPTS, SLOPES = (grid.ravel() for grid in np.meshgrid(np.linspace(-10, 10, 161), np.linspace(-4, 12, 129)))
LOG_PRIOR = -0.5 * ((INTERCEPTS / 2.5) ** 2 + ((SLOPES - 1) / 2.5) ** 2)
CERTAINTY = 0.9  # that a threshold reaches its target
FEWEST_ANSWERS = 5  # of detections that reach a threshold


class Estimate(NamedTuple):
    """A share, with its 95 % interval."""

    value: float
    low: float
    high: float


def choose_sample(confidences: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Positions in random order: half as the detections come, and half evenly over the range of confidences."""
    if not len(confidences):
        return np.zeros(0, int)
    bins = np.digitize(confidences, np.linspace(confidences.min(), confidences.max(), BINS + 1)[1:-1])
    evenly = 1 / np.bincount(bins)[bins]
    chances = (1 / len(confidences) + evenly / evenly.sum()) / 2
    return rng.permutation(rng.choice(len(confidences), min(count, len(confidences)), replace=False, p=chances))


class Calibration:
    """What the answers tell about all detections of a class.

    Args:
        answered: The confidences `[A]` of those that were answered yes or no.
        right: `[A]`, true for yes.
        others: The confidences of the rest.
    """

    def __init__(self, answered: np.ndarray, right: np.ndarray, others: np.ndarray) -> None:
        self._answered = answered
        self._right = right
        self.levels = np.unique(np.concatenate([answered, others]))
        self._others = np.bincount(self.levels.searchsorted(others), minlength=len(self.levels))
        self._all = self._others + np.bincount(self.levels.searchsorted(answered), minlength=len(self.levels))
        logits = logit(self.levels.clip(1e-4, 1 - 1e-4))
        sampled = self.levels.searchsorted(answered)
        scaled = (logits - logits[sampled].mean()) / max(logits[sampled].std(), 0.1)
        odds = INTERCEPTS[:, None] + SLOPES[:, None] * scaled[sampled]
        log_posterior = LOG_PRIOR + log_expit(np.where(right, odds, -odds)).sum(1)
        posterior = np.exp(log_posterior - log_posterior.max())
        drawn = np.random.default_rng(0).choice(len(posterior), DRAWS, p=posterior / posterior.sum())
        self.chances = expit(INTERCEPTS[drawn, None] + SLOPES[drawn, None] * scaled)
        """Of being right, `[DRAWS,levels]` for the confidences that occur."""

    def precision(self, threshold: float = 0) -> Estimate:
        """Of these very detections, from that confidence up. So it is exact once all of them are answered."""
        kept = self.levels >= threshold
        others_right = np.random.default_rng(0).binomial(self._others[kept], self.chances[:, kept]).sum(1)
        shares = (self._right[self._answered >= threshold].sum() + others_right) / self._all[kept].sum()
        low, high = np.quantile(shares, [0.025, 0.975], method="inverted_cdf")
        return Estimate(float(shares.mean()), float(low), float(high))

    def threshold(self, target: float, certainty: float = CERTAINTY) -> float | None:
        """The lowest confidence from which further detections should reach that precision, if there is one."""
        expected = (self.chances * self._all)[:, ::-1].cumsum(1) / self._all[::-1].cumsum()
        reaches = (expected[:, ::-1] >= target).mean(0) >= certainty
        supported = len(self._answered) - np.sort(self._answered).searchsorted(self.levels) >= FEWEST_ANSWERS
        found = self.levels[reaches & supported]
        return float(found[0]) if len(found) else None
