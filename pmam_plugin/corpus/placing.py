"""Giving each recording its role, so that more labels move none from one role to another."""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from pmam_plugin.corpus.roles import Role
from pmam_plugin.corpus.splitting import assign
from pmam_plugin.errors import InputError, some_of

Place = Role | Literal["spare"]
"""A spare recording is in no split until it has labels. As no model has heard it, it can then be held out."""


@dataclass(frozen=True)
class Placer:
    """Divides groups of recordings, each of which stays together. The other arguments are those of `assign`."""

    groups: Sequence[Sequence[Path]]
    validation: float
    test: float
    seed: int

    def without_labels(self) -> dict[Path, Place]:
        """The shares that will be held out are spare, and the rest train."""
        count = math.floor(round(len(self.groups) * (self.validation + self.test), 6))
        spare = set(np.random.default_rng(self.seed).permutation(len(self.groups))[:count].tolist())
        return self._by_path(["spare" if number in spare else "training" for number in range(len(self.groups))])

    def with_labels(self, classes_of: Mapping[Path, Set[str]], earlier: Mapping[Path, Place]) -> dict[Path, Place]:
        """Earlier roles stay. Only timed labels can be scored, so only new or spare groups with them are held out.

        Args:
            classes_of: The classes of each recording that has timed labels.
            earlier: The places so far. A recording that is not among them is new.
        """
        before = [self._earlier_place(group, earlier) for group in self.groups]
        timed = [number for number, group in enumerate(self.groups) if any(path in classes_of for path in group)]
        classes = [set().union(*(classes_of.get(path, ()) for path in self.groups[number])) for number in timed]
        settled = {at: place for at, number in enumerate(timed) if (place := before[number]) and place != "spare"}
        places: list[Place] = [place or "training" for place in before]
        for number, role in zip(timed, assign(classes, self.validation, self.test, self.seed, settled), strict=True):
            places[number] = role
        return self._by_path(places)

    def _earlier_place(self, group: Sequence[Path], earlier: Mapping[Path, Place]) -> Place | None:
        places = {earlier[path] for path in group if path in earlier}
        roles = places - {"spare"}
        if len(roles) > 1:
            raise InputError(
                f"{some_of(group)} belong together, but were in different splits. To divide the recordings afresh, "
                "choose a new folder."
            )
        if not roles and not (self.validation or self.test):
            return None
        return next(iter(roles or places), None)

    def _by_path(self, places: Sequence[Place]) -> dict[Path, Place]:
        return {path: place for group, place in zip(self.groups, places, strict=True) for path in group}
