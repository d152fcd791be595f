"""Cutting recordings into the stretches that can be suggested, and sampling them when there are too many."""

import itertools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pmam_plugin.corpus.events import Stretch
from pmam_plugin.data.excerpting import one_from_each_part

STRETCHES_A_PASSAGE = 20
TIME_DECIMALS = 3


class Passage(NamedTuple):
    """Consecutive stretches of one recording, which are read and heard together."""

    path: Path
    edges: list[float]  # of the stretches, in seconds

    @property
    def stretches(self) -> list[Stretch]:
        """In the recording's own seconds."""
        return list(itertools.pairwise(self.edges))

    @property
    def seconds(self) -> float:
        """Its length."""
        return self.edges[-1] - self.edges[0]


def passages_of(path: Path, spans: Iterable[Stretch], longest: float) -> list[Passage]:
    """Cut each span of a recording into equal stretches of at most `longest` seconds."""
    passages = []
    for onset, offset in spans:
        count = max(math.ceil(round((offset - onset) / longest, TIME_DECIMALS)), 1)
        inner = np.linspace(onset, offset, count + 1)[1:-1].round(TIME_DECIMALS).tolist()
        edges = [onset, *inner, offset]
        for first in range(0, count, STRETCHES_A_PASSAGE):
            passages.append(Passage(path, edges[first : first + STRETCHES_A_PASSAGE + 1]))
    return passages


def at_most(passages: Sequence[Passage], hours: float, rng: np.random.Generator) -> list[Passage]:
    """About that many hours of them, from the whole season."""
    total = sum(passage.seconds for passage in passages)
    if total <= hours * 3600:
        return list(passages)
    parts = math.ceil(len(passages) * hours * 3600 / total)
    return [passages[number] for number in one_from_each_part(len(passages), parts, rng)]
