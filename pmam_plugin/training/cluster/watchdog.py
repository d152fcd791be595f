"""Ending every process of a run when one fails. The others would wait for it for hours."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from torch.distributed import TCPStore

from pmam_plugin.errors import TrainingError

POLL_SECONDS = 1
GRACE_SECONDS = 2  # for a process that is about to end by itself, with a message of its own
MAIN_IS_GONE = "The main process has ended."


@contextmanager
def ending_together(rank: int, key: str) -> Iterator[None]:
    """A process that fails inside says so under `key`, in the store through which the processes found each other."""
    store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=30))
    left = threading.Event()
    watcher = threading.Thread(target=_watch, args=(store, key, left, rank), daemon=True)
    watcher.start()
    try:
        yield
    except BaseException as error:
        own = f"Process {rank} stopped: {str(error) or type(error).__name__}"
        first = _announce(store, key, own)
        if first != own and isinstance(error, RuntimeError):  # only the broken connection to the one that failed
            raise TrainingError(first) from None
        raise
    finally:
        left.set()
        watcher.join()


def _announce(store: TCPStore, key: str, failure: str) -> str:
    """Returns the failure that was announced first."""
    try:
        return store.compare_set(key, "", failure).decode()
    except RuntimeError:
        return MAIN_IS_GONE


def _failure(store: TCPStore, key: str) -> str | None:
    try:
        return store.get(key).decode() if store.check([key]) else None
    except RuntimeError:
        return MAIN_IS_GONE


def _watch(store: TCPStore, key: str, left: threading.Event, rank: int) -> None:
    while not left.wait(POLL_SECONDS):
        failure = _failure(store, key)
        if failure and not left.wait(GRACE_SECONDS):
            if rank == 0:
                print(f"Error: {failure}", file=sys.stderr, flush=True)
            os._exit(1)  # the main thread may be waiting in a collective, where no exception reaches it
