"""A two-process run in which one process meets a fault, while the other is busy. test_clusters.py starts it."""

import os
import signal
import sys
import time
from pathlib import Path

from pmam_plugin import cli
from pmam_plugin.training.phase import Phase

fault, notes = os.environ["FAULT"], Path(os.environ["NOTES"])


def faulty_step(phase, batch):
    rank = phase.plan.rank
    (notes / f"reached-{rank}").touch()
    phase.trainer.strategy.barrier()
    if (fault, rank) == ("sigterm", 0):
        os.kill(os.getpid(), signal.SIGTERM)
    if (fault, rank) == ("disk", 1):
        raise OSError("No space left on device")
    time.sleep(600)  # as in a collective that never returns


Phase.training_step = faulty_step
sys.exit(cli.main())
