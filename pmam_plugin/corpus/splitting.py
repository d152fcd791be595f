"""Dividing recordings between training, validation and test, so that nothing leaks and every class is everywhere."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Set
from pathlib import Path

import numpy as np

from pmam_plugin.errors import InputError


def related(keys: Mapping[Path, Iterable[Hashable]]) -> list[list[Path]]:
    """Groups of recordings that share a key, directly or through others."""
    groups: dict[Hashable, set[Hashable]] = {}
    for path, own in keys.items():
        parts = sorted((groups.get(key, {key}) for key in (path, *own)), key=len)
        largest = parts.pop()
        for part in (part for part in parts if part is not largest):
            largest |= part
            groups |= dict.fromkeys(part, largest)
        groups |= dict.fromkeys((path, *own), largest)
    distinct = {id(group): group for group in groups.values()}.values()
    return sorted(sorted(member for member in group if isinstance(member, Path)) for group in distinct)


def assign(classes: list[Set[str]], validation: float, test: float, seed: int) -> list[str]:
    """For each group with those classes: train, validation or test. A class's first group always trains."""
    if not (validation >= 0 and test >= 0 and validation + test < 1):
        raise InputError("The shares for validation and test cannot be negative, and must leave something to train on.")
    shares = {"train": 1 - validation - test, "validation": validation, "test": test}
    labels = [found or {""} for found in classes]  # groups with no events are spread like a class
    totals = Counter(name for found in labels for name in found)
    rarest = [min(found, key=lambda name: (totals[name], name)) for found in labels]
    held: dict[str, Counter[str]] = {part: Counter() for part, share in shares.items() if share}
    parts = [""] * len(labels)
    for group in sorted(np.random.default_rng(seed).permutation(len(labels)), key=lambda at: totals[rarest[at]]):
        name = rarest[group]
        if any(not held["train"][other] for other in labels[group]):
            parts[group] = "train"
        else:
            parts[group] = min(held, key=lambda part: held[part][name] / shares[part])
        held[parts[group]].update(labels[group])
    return parts
