"""Sharing recordings over the tasks of a cluster, and over the processes of one machine."""

import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pmam_plugin.audio.finding import Input
from pmam_plugin.errors import InputError
from pmam_plugin.files import read_versioned, write_json
from pmam_plugin.prediction.batch.journal import Entry


class Shard(NamedTuple):
    """One of several equal shares of the recordings."""

    number: int = 1  # from 1
    total: int = 1

    @classmethod
    def parse(cls, text: str) -> "Shard":
        """From `K/N`, or from `slurm` for this task's place in its job array."""
        if text == "slurm":
            shard = cls._of_slurm_task()
        elif numbers := re.fullmatch(r"(\d+)/(\d+)", text):
            shard = cls(int(numbers[1]), int(numbers[2]))
        else:
            raise InputError(f"The shard is K/N, such as 2/8, or slurm; not '{text}'.")
        if not 1 <= shard.number <= shard.total:
            raise InputError(f"There is no shard {shard.number} of {shard.total}. They are counted from 1.")
        return shard

    @classmethod
    def _of_slurm_task(cls) -> "Shard":
        try:
            task, first, last, count = (
                int(os.environ[f"SLURM_ARRAY_TASK_{key}"]) for key in ("ID", "MIN", "MAX", "COUNT")
            )
        except KeyError as error:
            raise InputError(f"--shard slurm needs a job array (sbatch --array), but {error} is not set.") from None
        step = int(os.environ.get("SLURM_ARRAY_TASK_STEP", 1))
        if first + (count - 1) * step != last:
            raise InputError("--shard slurm needs an array without gaps, such as --array=0-7.")
        return cls((task - first) // step + 1, count)

    def of(self, recordings: Sequence[Input], records: Path) -> Sequence[Input]:
        """Its share, which it notes in that folder. The caller holds the folder's lock.

        The first task to see a file deals it to one of those that have yet to start, itself included. So the tasks may
        start at any time, and files may arrive between their starts.
        """
        if self.total == 1:
            return recordings
        record = records / f"shares-of-{self.total}.json"
        earlier = read_versioned(record, 1) if record.exists() else {"started": [], "owners": {}}
        started = set(earlier["started"]) - {self.number}
        turns = itertools.cycle(number for number in range(1, self.total + 1) if number not in started)
        owners = {str(one.path): earlier["owners"].get(str(one.path)) or next(turns) for one in recordings}
        started.add(self.number)
        write_json(
            record, {"format": 1, "started": sorted(started) if len(started) < self.total else [], "owners": owners}
        )
        return [one for one in recordings if owners[str(one.path)] == self.number]


def balanced(entries: Sequence[Entry], processes: int) -> list[list[Entry]]:
    """At most that many lists, of about equal duration."""
    shares: list[list[Entry]] = [[] for _ in range(processes)]
    loads = [0.0] * processes
    for entry in sorted(entries, key=lambda entry: -entry.duration):
        lightest = loads.index(min(loads))
        shares[lightest].append(entry)
        loads[lightest] += entry.duration
    return [share for share in shares if share]
