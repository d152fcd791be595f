"""Dividing recordings between training, validation and test, so that nothing leaks and every class is everywhere."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from pmam_plugin.corpus.roles import Role
from pmam_plugin.errors import InputError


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
