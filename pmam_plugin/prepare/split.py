"""Dividing recordings between training, validation and test, so that nothing leaks and every class is everywhere."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from pmam_plugin.corpus.splits import Role
from pmam_plugin.errors import InputError, some_of

Assignment = Role | Literal["spare"]
"""A spare recording is in no split until it has labels. As no model has heard it, it can then be held out."""


def related(paths: Iterable[Path], families: Iterable[Sequence[Path]]) -> list[list[Path]]:
    """All the paths in sorted groups, where families that share a member are in one group."""
    groups = DisjointSet(paths)
    for first, *others in families:
        for other in others:
            groups.merge(first, other)
    return sorted(sorted(group) for group in groups.subsets())


def check_shares(validation: float, test: float) -> None:
    """Refuse shares that cannot be held out."""
    if not (validation >= 0 and test >= 0 and validation + test < 1):
        raise InputError("The shares for validation and test cannot be negative, and must leave something to train on.")


def assign(
    classes: Sequence[Set[str]], validation: float, test: float, seed: int, settled: Mapping[int, Role] | None = None
) -> list[Role]:
    """Give each group a role, those with the rarest classes first. A class's first group always trains.

    Args:
        classes: Those of each group.
        validation: The share of each class's groups to hold out for validation.
        test: Likewise.
        seed: For the order among groups that are equally rare.
        settled: By their numbers, the groups that have their roles already. They count towards the shares.
    """
    shares: dict[Role, float] = {"training": 1 - validation - test, "validation": validation, "test": test}
    labels = [found or {""} for found in classes]  # groups with no events are spread like a class
    totals = Counter(name for found in labels for name in found)
    rarest = [min(found, key=lambda name: (totals[name], name)) for found in labels]
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    held: dict[Role, Counter[str]] = {role: Counter() for role in shares}
    roles = dict(settled or {})
    for group, role in roles.items():
        held[role].update(labels[group])
    for group in sorted(shuffled, key=lambda group: totals[rarest[group]]):
        if group in roles:
            continue
        if all(held["training"][name] for name in labels[group]):
            fullness = {role: held[role][rarest[group]] / share for role, share in shares.items() if share}
            roles[group] = min(fullness, key=fullness.__getitem__)
        else:
            roles[group] = "training"
        held[roles[group]].update(labels[group])
    return [roles[group] for group in range(len(labels))]


@dataclass(frozen=True)
class Splitter:
    """Divides groups of recordings, each of which stays together. The other arguments are those of `assign`."""

    groups: Sequence[Sequence[Path]]
    validation: float
    test: float
    seed: int

    def without_labels(self) -> dict[Path, Assignment]:
        """The shares that will be held out are spare, and the rest train."""
        count = math.floor(round(len(self.groups) * (self.validation + self.test), 6))
        spare = set(np.random.default_rng(self.seed).permutation(len(self.groups))[:count].tolist())
        return self._by_path(["spare" if number in spare else "training" for number in range(len(self.groups))])

    def with_labels(
        self, classes_of: Mapping[Path, Set[str]], earlier: Mapping[Path, Assignment]
    ) -> dict[Path, Assignment]:
        """Earlier roles stay. Only timed labels can be scored, so only new or spare groups with them are held out.

        Args:
            classes_of: The classes of each recording that has timed labels.
            earlier: The assignments so far. A recording that is not among them is new.
        """
        before = [self._earlier_assignment(group, earlier) for group in self.groups]
        timed = [number for number, group in enumerate(self.groups) if any(path in classes_of for path in group)]
        classes = [set().union(*(classes_of.get(path, ()) for path in self.groups[number])) for number in timed]
        settled = {
            at: assignment
            for at, number in enumerate(timed)
            if (assignment := before[number]) and assignment != "spare"
        }
        assignments: list[Assignment] = [assignment or "training" for assignment in before]
        for number, role in zip(timed, assign(classes, self.validation, self.test, self.seed, settled), strict=True):
            assignments[number] = role
        return self._by_path(assignments)

    def _earlier_assignment(self, group: Sequence[Path], earlier: Mapping[Path, Assignment]) -> Assignment | None:
        assignments = {earlier[path] for path in group if path in earlier}
        roles = assignments - {"spare"}
        if len(roles) > 1:
            raise InputError(
                f"{some_of(group)} belong together, but were in different splits. To divide the recordings afresh, "
                "choose a new folder."
            )
        if not roles and not (self.validation or self.test):
            return None
        return next(iter(roles or assignments), None)

    def _by_path(self, assignments: Sequence[Assignment]) -> dict[Path, Assignment]:
        return {path: assignment for group, assignment in zip(self.groups, assignments, strict=True) for path in group}
