"""Sharing recordings over the tasks of a cluster, and over the processes of one machine."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from pmam_plugin.audio.finding import Input
from pmam_plugin.errors import InputError
from pmam_plugin.files import file_stamp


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

    def of(self, recordings: Sequence[Input]) -> Sequence[Input]:
        """Its share. It does not depend on what is done already, so the tasks may start at any time."""
        return recordings[self.number - 1 :: self.total]


def balanced(recordings: Sequence[Input], processes: int) -> list[list[Input]]:
    """At most that many lists, of about equal size in bytes."""
    sizes = {recording: (file_stamp(recording.path) or [0])[0] for recording in recordings}
    shares: list[list[Input]] = [[] for _ in range(processes)]
    loads = [0] * processes
    for recording in sorted(recordings, key=sizes.__getitem__, reverse=True):
        lightest = loads.index(min(loads))
        shares[lightest].append(recording)
        loads[lightest] += sizes[recording]
    return [sorted(share) for share in shares if share]
