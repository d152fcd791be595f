"""Dividing recordings between training, validation and test, so that nothing leaks and each class is shared out."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from pmam_plugin.corpus.splits import LEAST_HELD_OUT_FIRST, Role
from pmam_plugin.errors import InputError
from pmam_plugin.labels.events import Stretch, gaps

Assignment = Role | Literal["spare"]
"""A spare recording is in no split until it has labels. As no model has used it, it can then be held out."""

Member = TypeVar("Member", str, Path)

ABSENCE_COSTS = np.array([1e6, 1.0, 1.0])  # of a class that a split lacks, by role
MOVES = 2000  # groups times attempts: few groups are divided many times over, and the best division is kept
MOST_ATTEMPTS = 50
MOST_PARTS = 20
SHORTEST_PART = 10  # seconds


def related(members: Iterable[Member], families: Iterable[Sequence[Member]]) -> list[list[Member]]:
    """All the members in sorted groups, where families that share a member are in one group."""
    groups = DisjointSet(members)
    for first, *others in families:
        for other in others:
            groups.merge(first, other)
    return sorted(sorted(group) for group in groups.subsets())


def check_shares(validation: float, test: float) -> None:
    """Refuse shares that cannot be held out."""
    if not (validation >= 0 and test >= 0 and validation + test < 1):
        raise InputError("The shares for validation and test cannot be negative, and must leave something to train on.")


def assign(
    events: Sequence[Iterable[str]],
    validation: float,
    test: float,
    seed: int,
    settled: Mapping[int, Role] | None = None,
) -> list[Role]:
    """Give each group a role, so that every class trains and each split has about its share of each class's events.

    Args:
        events: For each group, the class of each of its events.
        validation: The share to hold out for validation.
        test: Likewise.
        seed: For the order in which groups are tried.
        settled: By their numbers, the groups that have their roles already. They count towards the shares.
    """
    settled = settled or {}
    counts = [Counter(found) or Counter([""]) for found in events]  # groups with no events are spread like a class
    totals: Counter[str] = Counter()
    for found in counts:
        totals.update(found)
    columns = {name: column for column, name in enumerate(sorted(totals))}
    amounts = [
        ([columns[name] for name in found], np.array([found[name] / totals[name] for name in found]))
        for found in counts
    ]
    shares = np.array([1 - validation - test, validation, test])
    start = [LEAST_HELD_OUT_FIRST.index(settled.get(group, "training")) for group in range(len(counts))]
    free = [group for group in range(len(counts)) if group not in settled]
    rng = np.random.default_rng(seed)
    attempts = min(max(MOVES // len(free), 1), MOST_ATTEMPTS) if free else 1
    divisions = (
        _improved(start, rng.permutation(free).tolist(), amounts, shares, len(columns)) for _ in range(attempts)
    )
    _, roles = min(divisions, key=lambda division: round(division[0], 9))
    return [LEAST_HELD_OUT_FIRST[role] for role in roles]


def _improved(
    start: Sequence[int],
    free: Sequence[int],
    amounts: Sequence[tuple[list[int], np.ndarray]],
    shares: np.ndarray,
    classes: int,
) -> tuple[float, list[int]]:
    """Move one free group at a time to its best role, until none moves. Returns the cost and the roles."""
    roles = list(start)
    held = np.zeros((len(shares), classes))
    for role, (columns, amount) in zip(roles, amounts, strict=True):
        held[role, columns] += amount
    has_moved = True
    while has_moved:
        has_moved = False
        for group in free:
            columns, amount = amounts[group]
            held[roles[group], columns] -= amount
            added = _costs(held[:, columns] + amount, shares) - _costs(held[:, columns], shares)
            added[shares == 0] = np.inf
            if added.min() < added[roles[group]] - 1e-9:
                roles[group], has_moved = int(added.argmin()), True
            held[roles[group], columns] += amount
    return float(_costs(held, shares).sum()), roles


def _costs(held: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """By role: the chi-squared distance of its shares `[roles,classes]` from the wanted one, and what it lacks."""
    distances = np.square(held - shares[:, None]).sum(1) / shares.clip(min=1e-3)
    return distances + ABSENCE_COSTS * (held < 1e-9).sum(1)


def cuts_between(events: Sequence[Stretch], duration: float) -> list[float]:
    """Edges for parts that have about as many events each, and split none. Empty if there would be under three."""
    pauses = np.array([round((onset + offset) / 2, 3) for onset, offset in gaps(events, duration)])
    edges = [0.0]
    if len(events) and len(pauses):
        for wanted in np.quantile([onset for onset, _ in events], np.arange(1, MOST_PARTS) / MOST_PARTS):
            nearest = float(pauses[np.abs(pauses - wanted).argmin()])
            if edges[-1] + SHORTEST_PART <= nearest <= duration - SHORTEST_PART:
                edges.append(nearest)
    return [*edges, duration] if len(edges) >= len(LEAST_HELD_OUT_FIRST) else []


@dataclass(frozen=True)
class Splitter:
    """Divides groups of recordings, each of which stays together. The other arguments are those of `assign`."""

    groups: Sequence[Sequence[str]]
    validation: float
    test: float
    seed: int

    def without_labels(self) -> dict[str, Assignment]:
        """The shares that will be held out are spare, and the rest train."""
        count = math.floor(round(len(self.groups) * (self.validation + self.test), 6))
        spare = set(np.random.default_rng(self.seed).permutation(len(self.groups))[:count].tolist())
        return {
            member: "spare" if number in spare else "training"
            for number, group in enumerate(self.groups)
            for member in group
        }

    def with_labels(self, events: Mapping[str, list[str]], earlier: Mapping[str, Assignment]) -> dict[str, Assignment]:
        """Earlier roles stay. Only timed labels can be scored, so only new or spare groups with them are held out.

        A group that is already in several splits gets no new members.

        Args:
            events: For each recording that has timed labels, the class of each of its events.
            earlier: The assignments so far. A recording that is not among them is new.
        """
        groups = [group for group in self.groups if len(roles_in(group, earlier)) <= 1]
        timed = [group for group in groups if any(member in events for member in group)]
        settled = {number: role for number, group in enumerate(timed) for role in roles_in(group, earlier)}
        of_groups = [[name for member in group for name in events.get(member, ())] for group in timed]
        roles = assign(of_groups, self.validation, self.test, self.seed, settled)
        assignments = dict(earlier)
        for group in groups:
            is_spare = (self.validation or self.test) and any(earlier.get(member) == "spare" for member in group)
            assignments |= dict.fromkeys(group, min(roles_in(group, earlier) or ["spare" if is_spare else "training"]))
        for group, role in zip(timed, roles, strict=True):
            assignments |= dict.fromkeys(group, role)
        return assignments


def roles_in(group: Iterable[str], assignments: Mapping[str, Assignment]) -> set[Role]:
    """Those that its members have."""
    return {role for member in group if (role := assignments.get(member)) and role != "spare"}
