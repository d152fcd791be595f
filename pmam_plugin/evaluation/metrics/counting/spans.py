"""Stretches of time, as arrays."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching

from pmam_plugin.evaluation.scores import TIME_DECIMALS, Track


@dataclass(frozen=True, eq=False)
class Spans:
    """Onsets and offsets in seconds. The methods that search in them need them sorted and disjoint."""

    onsets: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, pairs: Iterable[tuple[float, float]]) -> "Spans":
        """From (onset, offset) pairs in any order."""
        onsets, offsets = np.array(sorted(pairs), float).reshape(-1, 2).T
        return cls(onsets, offsets)

    def __len__(self) -> int:
        return len(self.onsets)

    def __getitem__(self, chosen: np.ndarray) -> "Spans":
        return Spans(self.onsets[chosen], self.offsets[chosen])

    @property
    def lengths(self) -> np.ndarray:
        """Each one's, in seconds."""
        return self.offsets - self.onsets

    @property
    def edges(self) -> np.ndarray:
        """Onsets and offsets in turn."""
        return np.column_stack([self.onsets, self.offsets]).ravel()

    def contains(self, times: np.ndarray) -> np.ndarray:
        """Which times lie in a span. Its onset does, and its offset does not."""
        return np.searchsorted(self.edges, times, side="right") % 2 == 1

    def overlaps(self, others: "Spans") -> np.ndarray:
        """Which of `others` share some time with a span."""
        return np.searchsorted(self.onsets, others.offsets) > np.searchsorted(self.offsets, others.onsets, side="right")

    def overlapping(self, others: "Spans") -> tuple[np.ndarray, np.ndarray]:
        """The places in `others` and in the spans of all pairs that share some time."""
        first = np.searchsorted(self.offsets, others.onsets, side="right")
        return pairs_in_ranges(first, np.searchsorted(self.onsets, others.offsets))

    def seconds_in(self, others: "Spans") -> np.ndarray:
        """How much of each of `others` the spans cover."""
        if not len(self):
            return np.zeros(len(others))
        inside = Track(self.edges, 1.0 - np.arange(2 * len(self) - 1) % 2)
        return inside.integral(others.offsets) - inside.integral(others.onsets)

    def cover(self, others: "Spans", share: float) -> np.ndarray:
        """Which of `others` the spans cover for at least `share` of their length."""
        return reaches(self.seconds_in(others), share * others.lengths)

    def without(self, others: "Spans") -> "Spans":
        """What is left of the spans when `others` are cut out."""
        edges = np.union1d(self.edges, others.edges)
        kept = self.contains(edges) & ~others.contains(edges)
        turns = edges[np.diff(kept, prepend=False)]
        return Spans(turns[::2], turns[1::2])


def reaches(seconds: np.ndarray | float, needed: np.ndarray | float) -> np.ndarray:
    """Compare times as sed_scores_eval does, to the microsecond."""
    return np.round(seconds, TIME_DECIMALS) >= np.round(needed, TIME_DECIMALS)


def pairs_in_ranges(first: np.ndarray, stop: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two arrays that pair each index i with every number from `first[i]` up to `stop[i]`."""
    sizes = stop - first
    owners = np.repeat(np.arange(len(first)), sizes)
    return owners, np.repeat(stop - np.cumsum(sizes), sizes) + np.arange(len(owners))


def paired_off(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Which rows get a column of their own, when as many of the given pairs as possible are taken one to one."""
    graph = csr_array((np.ones(len(rows)), (rows.astype(np.int32), columns.astype(np.int32))), shape)
    return maximum_bipartite_matching(graph, perm_type="column") >= 0
