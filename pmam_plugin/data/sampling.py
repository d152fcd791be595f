"""Which clips go into which step, and loading them."""

import functools
import logging
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from pmam_plugin.data.batch import Batch

log = logging.getLogger(__name__)
_warn_once = functools.cache(log.warning)

SHARED_MEMORY = Path("/dev/shm")  # through which Linux's workers hand their batches over
BATCHES_AHEAD = 2  # of each worker


def loader(
    clips: Dataset[Batch], batches: Sequence[Sequence[int]], workers: int, device: torch.device
) -> DataLoader[Batch]:
    """Loads those batches, each a list of positions, in order."""
    if workers and batches and SHARED_MEMORY.exists():
        clip_bytes = sum(field.nbytes for field in clips[batches[0][:1]] if field is not None)
        workers = _workers_that_fit(workers, clip_bytes * len(batches[0]))
    # Workers that are not forked import torch one after another, in every epoch.
    start = "fork" if workers and sys.platform == "linux" else None
    return DataLoader(
        clips,
        None,
        sampler=batches,
        num_workers=workers,
        prefetch_factor=BATCHES_AHEAD if workers else None,
        pin_memory=device.type == "cuda",
        multiprocessing_context=start,
    )


def _workers_that_fit(wanted: int, batch_bytes: int) -> int:
    """A worker that finds the shared memory full is killed. Docker gives 64 MB unless it is told otherwise."""
    memory = shutil.disk_usage(SHARED_MEMORY)
    processes = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    room = memory.free // (processes * batch_bytes) - 2  # less the batch in use, and the one that is being replaced
    if room >= wanted * BATCHES_AHEAD:
        return wanted
    _warn_once(
        f"{SHARED_MEMORY} has only {memory.total >> 20} MB, so fewer than {wanted} workers load the batches, and a GPU "
        "may wait for them. Under Docker, give --shm-size=8g."
    )
    return max(room // BATCHES_AHEAD, 0)


@dataclass(frozen=True)
class BatchPlan:
    """Draws a fixed number of clips from each pool at every step, going through each pool in shuffled passes.

    A batch depends only on the seed, the step and the rank, so a resumed run sees the same ones.

    Example:
        >>> BatchPlan([(range(100), 4), (range(100, 400), 12)], seed=0).steps_per_epoch()
        25
    """

    pools: Sequence[tuple[Sequence[int], int]]  # their clips' positions, and how many a step takes on each device
    seed: int
    rank: int = 0  # this process's number
    world: int = 1  # the number of processes

    def steps_per_epoch(self) -> int:
        """As in the baseline, an epoch ends when the first pool has been through once."""
        return max(min(len(pool) // (size * self.world) for pool, size in self.pools), 1)

    def batches(self, steps: range) -> list[list[int]]:
        """This process's positions for each of those steps."""
        batches: list[list[int]] = [[] for _ in steps]
        for number, (pool, size) in enumerate(self.pools):
            stream = self._shuffled(pool, number, steps.start * size * self.world)
            for batch in batches:
                batch += list(islice(stream, size * self.world))[self.rank :: self.world]
        return batches

    def _shuffled(self, pool: Sequence[int], number: int, skip: int) -> Iterator[int]:
        lap, offset = divmod(skip, len(pool))
        while True:
            yield from np.random.default_rng([self.seed, number, lap]).permutation(pool)[offset:].tolist()
            lap += 1
            offset = 0
