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
BOUT = 60.0  # seconds of a recording, whose detections of a class are taken to be right or wrong together
CERTAINTY = 0.9  # that a threshold reaches its target
FEWEST_BOUTS = 5  # with answers that reach a threshold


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
        bouts: `[A]`, equal for those in the same `BOUT` of a recording.
        others: The confidences of the rest.
    """

    def __init__(self, answered: np.ndarray, right: np.ndarray, bouts: np.ndarray, others: np.ndarray) -> None:
        self.levels = np.unique(np.concatenate([answered, others]))
        """The confidences that occur."""
        self._answered = answered
        self._right = right
        self._bouts = np.unique(bouts, return_inverse=True)[1]
        places = self.levels.searchsorted(answered)
        self._others = np.bincount(self.levels.searchsorted(others), minlength=len(self.levels))
        self._all = self._others + np.bincount(places, minlength=len(self.levels))
        logits = logit(self.levels.clip(1e-4, 1 - 1e-4))
        self._scaled = (logits - logits[places].mean()) / max(logits[places].std(), 0.1)
        odds = INTERCEPTS[:, None] + SLOPES[:, None] * self._scaled[places]
        self._log_likelihoods = log_expit(np.where(right, odds, -odds))

    def chances(self, weights: np.ndarray | float = 1.0) -> np.ndarray:
        """Of being right at each level, `[DRAWS,levels]` from the posterior, with those weights on the answers."""
        log_posterior = LOG_PRIOR + (self._log_likelihoods * weights).sum(1)
        posterior = np.exp(log_posterior - log_posterior.max())
        drawn = np.random.default_rng(0).choice(len(posterior), DRAWS, p=posterior / posterior.sum())
        return expit(INTERCEPTS[drawn, None] + SLOPES[drawn, None] * self._scaled)

    def precision(self, threshold: float = 0) -> Estimate:
        """Of these very detections, from that confidence up. So it is exact once all of them are answered."""
        kept = self.levels >= threshold
        others_right = np.random.default_rng(0).binomial(self._others[kept], self.chances()[:, kept]).sum(1)
        shares = (self._right[self._answered >= threshold].sum() + others_right) / self._all[kept].sum()
        low, high = np.quantile(shares, [0.025, 0.975], method="inverted_cdf")
        return Estimate(float(shares.mean()), float(low), float(high))

    def threshold(self, target: float, certainty: float = CERTAINTY) -> float | None:
        """The lowest confidence from which detections in other recordings should reach that precision, if any.

        Twenty calls of one bird say little about the next bird, so the answers of a bout weigh as much as one.
        """
        chances = self.chances(1 / np.bincount(self._bouts)[self._bouts])
        expected = (chances * self._all)[:, ::-1].cumsum(1) / self._all[::-1].cumsum()
        reaches = (expected[:, ::-1] >= target).mean(0) >= certainty
        lowest = self.levels[reaches.argmax()]
        is_supported = len(set(self._bouts[self._answered >= lowest])) >= FEWEST_BOUTS
        return float(lowest) if reaches.any() and is_supported else None
