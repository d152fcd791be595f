"""The strategies that choose segments, and how they take turns."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

Strategy = Literal["doubtful", "unfamiliar", "coverage", "like"]
CROWDING = 4  # a segment is worth a fifth as much once a neighbour is taken, as it mostly repeats that one's sounds


@dataclass(frozen=True)
class Pool:
    """N segments, as K prototypes and a detector of C classes describe them. Without a detector, C is 0."""

    seconds: np.ndarray  # [N]
    neighbourhoods: np.ndarray  # [N]: one number for the segments from about the same time of one recording
    amounts: np.ndarray  # [N,K]: how many of a segment's embeddings each prototype holds
    peaks: np.ndarray  # [N,C]: each class's highest score
    labelled: np.ndarray  # [N]: whether it has been gone through already
    present: np.ndarray  # [N,C]: the classes that the labelled ones hold
    likeness: np.ndarray  # [N,E]: to each of E example sounds, if there are any


class Pick(NamedTuple):
    """A segment, the strategy that chose it, and the class or the example sound that it was chosen for."""

    number: int
    strategy: Strategy
    column: int | None


def choose(pool: Pool, seconds: float, strategies: Sequence[Strategy]) -> list[Pick]:
    """The strategies take turns until the next segment would be over the budget. There is always a first."""
    chooser = _Chooser(pool)
    picks: list[Pick] = []
    for strategy in itertools.islice(itertools.cycle(strategies), int((~pool.labelled).sum())):
        pick = chooser.take(strategy)
        seconds -= pool.seconds[pick.number]
        if round(seconds, 6) < 0 and picks:
            break
        picks.append(pick)
    return picks


class _Chooser:
    """Each segment that is taken counts as labelled, so that the next is unlike it."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.taken = pool.labelled.copy()
        self.examples = pool.present.copy()  # [N,C]: labelled with that class, or taken for it

    def take(self, strategy: Strategy) -> Pick:
        if strategy == "like":
            return self._take_most_alike()
        column = None
        if strategy == "coverage":
            worth = self._novelty(self.taken)
        else:
            column = int(self.examples.sum(0).argmin())
            peaks = self.pool.peaks[:, column]
            worth = peaks * (1 - peaks if strategy == "doubtful" else self._novelty(self.examples[:, column]))
        neighbourhoods = self.pool.neighbourhoods
        neighbours = np.bincount(neighbourhoods, self.taken)[neighbourhoods]
        number = int(np.where(self.taken, -1, worth / (1 + CROWDING * neighbours)).argmax())
        self.taken[number] = True
        if column is not None:
            self.examples[number, column] = True
        return Pick(number, strategy, column)

    def _take_most_alike(self) -> Pick:
        """Neighbours do not wait, as a sound's repeats are wanted too."""
        likeness = self.pool.likeness
        number = int(np.where(self.taken, -np.inf, likeness.max(1)).argmax())
        self.taken[number] = True
        return Pick(number, "like", int(likeness[number].argmax()))

    def _novelty(self, among: np.ndarray) -> np.ndarray:
        """How much each segment would add to those, in the sum over the prototypes of log(1 + embeddings).

        A prototype's first embeddings count most, and a rare prototype as much as a common one.
        """
        amounts = self.pool.amounts
        return np.log1p(amounts / (1 + amounts[among].sum(0))).sum(1)
