"""Which clips a round of pretraining draws from, and which it holds out."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pmam_plugin.config.settings import PretrainSettings

LARGEST_HELD_OUT_SHARE = 0.05


class PretrainingPools(NamedTuple):
    """Positions of clips."""

    pools: list[tuple[Sequence[int], int]]  # each with its clips in a step, as `BatchPlan` takes them
    held_out: list[int]


def pretraining_pools(positions: Mapping[str, Sequence[int]], settings: PretrainSettings) -> PretrainingPools:
    """Divide a batch between the splits, whose clips are at `positions`."""
    shares = {split: share for split, share in settings.split_shares.items() if share and positions.get(split)}
    pools: list[Sequence[int]]
    if shares:
        pools = [positions[split] for split in shares]
        sizes = _whole_parts(settings.batch_size, list(shares.values()))
    else:
        pools = [sorted(itertools.chain.from_iterable(positions.values()))]
        sizes = [settings.batch_size]

    largest = max(pools, key=len)
    count = min(settings.held_out_clips, int(LARGEST_HELD_OUT_SHARE * len(largest)))
    held_out = set(np.random.default_rng(0).permutation(largest)[:count].tolist())  # the same in every round and run
    kept = [[position for position in pool if position not in held_out] for pool in pools]
    return PretrainingPools([(pool, size) for pool, size in zip(kept, sizes, strict=True) if size], sorted(held_out))


def _whole_parts(total: int, shares: Sequence[float]) -> list[int]:
    """Whole numbers that add up to `total`, in about those proportions."""
    ends = np.round(np.cumsum(shares) / sum(shares) * total).astype(int)
    return np.diff(ends, prepend=0).tolist()
