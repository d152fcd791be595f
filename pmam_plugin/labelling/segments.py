"""Cutting recordings into the segments that can be suggested, and sampling them when there are too many."""

import itertools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pmam_plugin.data.subsample import one_from_each_part
from pmam_plugin.labels.events import Stretch

SEGMENTS_AN_EXCERPT = 20
TIME_DECIMALS = 3


class Excerpt(NamedTuple):
    """Consecutive segments of one recording, which are read and embedded together."""

    path: Path
    edges: list[float]  # of the segments, in seconds

    @property
    def segments(self) -> list[Stretch]:
        """In the recording's own seconds."""
        return list(itertools.pairwise(self.edges))

    @property
    def seconds(self) -> float:
        """Its length."""
        return self.edges[-1] - self.edges[0]


def excerpts_of(path: Path, spans: Iterable[Stretch], longest: float) -> list[Excerpt]:
    """Cut each span of a recording into equal segments of at most `longest` seconds."""
    excerpts = []
    for onset, offset in spans:
        count = max(math.ceil(round((offset - onset) / longest, TIME_DECIMALS)), 1)
        inner = np.linspace(onset, offset, count + 1)[1:-1].round(TIME_DECIMALS).tolist()
        edges = [onset, *inner, offset]
        for first in range(0, count, SEGMENTS_AN_EXCERPT):
            excerpts.append(Excerpt(path, edges[first : first + SEGMENTS_AN_EXCERPT + 1]))
    return excerpts


def at_most(excerpts: Sequence[Excerpt], hours: float, rng: np.random.Generator) -> list[Excerpt]:
    """About that many hours of them, from the whole season."""
    total = sum(excerpt.seconds for excerpt in excerpts)
    if total <= hours * 3600:
        return list(excerpts)
    parts = math.ceil(len(excerpts) * hours * 3600 / total)
    return [excerpts[number] for number in one_from_each_part(len(excerpts), parts, rng)]
