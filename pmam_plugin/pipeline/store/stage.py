"""Stages: inputs and settings in, a folder out, published by rename under a fingerprint of both."""

import copy
import json
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from pmam_plugin.config.loading import read_yaml
from pmam_plugin.config.migration import is_stored_config
from pmam_plugin.errors import InputError, some_of
from pmam_plugin.files import (
    CONFIG,
    MODEL,
    RESULTS,
    RUN_FORMAT,
    TRUNK,
    fingerprint,
    locked,
    read_versioned,
    remove,
    write_json,
    write_text,
)
from pmam_plugin.pipeline.store.energy import ENERGY, emissions_files, tracking_energy
from pmam_plugin.pipeline.store.integrity import damaged_files, file_digests
from pmam_plugin.training.cluster.processes import Cluster
from pmam_plugin.training.loop import CHECKPOINT

log = logging.getLogger(__name__)

RECORD = "stage.json"
CLOCK = "seconds.txt"
CHOICES = "choices.json"  # in a model's folder: what was derived from the data, and why
OUTPUTS = (RESULTS, MODEL, TRUNK, "scores", "reference", ENERGY, "report.html")
Facts = dict[str, Any]
Work = Callable[[Path], Facts | None]


@dataclass(frozen=True)
class Stage:
    """A finished stage."""

    name: str
    folder: Path
    facts: Facts
    seconds: float

    @property
    def id(self) -> str:
        """Its name and fingerprint, which stand for its result among a later stage's inputs."""
        return self.folder.name


class RunFolder:
    """A sound stage is never overwritten: other settings give other folders, so going back to earlier ones is free."""

    def __init__(self, path: Path, cluster: Cluster, seed: int) -> None:
        self.path = path
        self.cluster = cluster
        self.seed = seed
        self.finished: list[Stage] = []
        self.prefix = ""  # of its stages' names

    def for_partner(self) -> "RunFolder":
        """The same folder and list of stages, for the second system of an ensemble."""
        shared = copy.copy(self)
        shared.prefix = "partner-"
        return shared

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other processes out of this run."""
        with ExitStack() as stack:
            self.cluster.on_main(partial(self._claim, stack))
            yield

    def logs(self, work_folder: Path) -> Path:
        """Where the stage that works in that folder writes for TensorBoard."""
        return self.path / "logs" / work_folder.stem

    def stage(self, name: str, inputs: object, work: Work, revision: int = 0, earlier: object = None) -> Stage:
        """Call `work` on every process, unless it has been done with the same inputs and its result is whole.

        Args:
            name: The stage's name.
            inputs: Everything besides the seed that its result depends on, as JSON can hold it.
            work: Writes into the folder that it is given, and returns any facts worth keeping.
            revision: Raised by a release that computes something else from the same inputs.
            earlier: The inputs as release 0.2.0 listed them, if that differs. A stage that it left is taken up.
        """
        name = self.prefix + name
        inputs = _revised(inputs, revision)
        if earlier and self.cluster.on_main(partial(_was_begun, self._folder(name, _revised(earlier, revision)))):
            inputs = _revised(earlier, revision)
        folder = self._folder(name, inputs)
        if self.has_done(name, inputs):
            log.info("%s: already done", name)
        else:
            self._run(name, folder, inputs, work)
        record = self.cluster.on_main(partial(read_versioned, folder / RECORD, RUN_FORMAT))
        self.finished.append(Stage(name, folder, record["facts"], record["seconds"]))
        return self.finished[-1]

    def has_done(self, name: str, inputs: object) -> bool:
        """Whether that stage is there and whole."""
        return self.cluster.on_main(partial(_keep_if_whole, self._folder(name, inputs)))

    def _folder(self, name: str, inputs: object) -> Path:
        return self.path / "stages" / f"{name}-{fingerprint(RUN_FORMAT, self.seed, inputs)[:10]}"

    def _claim(self, stack: ExitStack) -> None:
        foreign = [name for name in (*OUTPUTS, CONFIG) if (self.path / name).exists()]
        if foreign and not is_run(self.path):
            raise InputError(f"{self.path}: is not a run, and its {foreign[0]} would be replaced. Choose another.")
        (self.path / "stages").mkdir(parents=True, exist_ok=True)
        stack.enter_context(locked(self.path / "stages" / ".lock", self.path))
        for abandoned in (*self.path.glob(".*.draft"), *self.path.glob(".*.old")):
            remove(abandoned)

    def _run(self, name: str, folder: Path, inputs: object, work: Work) -> None:
        unfinished = folder.with_suffix(".partial")
        started = time.monotonic() - self.cluster.on_main(partial(_begin, name, unfinished))
        torch.manual_seed(int(fingerprint(self.seed, name), 16))
        with tracking_energy(self.cluster, name, unfinished):
            facts = work(unfinished) or {}
            self.cluster.wait_for_all()
        self.cluster.wait_for_all()  # for every node's energy file
        seconds = time.monotonic() - started
        record = {"format": RUN_FORMAT, "inputs": inputs, "seconds": seconds, "facts": facts}
        self.cluster.on_main(partial(_finish, unfinished, folder, record))
        log.info("%s: done in %s", name, tqdm.format_interval(seconds))


def is_run(folder: Path) -> bool:
    """Whether a run made this folder, even if its stages have been deleted since."""
    if (folder / "stages").is_dir() or "stages" in (read_record(folder / RESULTS) or {}):
        return True
    return (folder / CONFIG).is_file() and is_stored_config(read_yaml(folder / CONFIG))


def read_record(path: Path) -> Facts | None:
    """A stage.json or results.json, or None if it is absent or damaged. One of a later format is an error."""
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return read_versioned(path, RUN_FORMAT) if isinstance(record, dict) and "format" in record else None


def _revised(inputs: object, revision: int) -> object:
    return {"revision": revision, "inputs": inputs} if revision else inputs


def _was_begun(folder: Path) -> bool:
    return folder.exists() or folder.with_suffix(".partial").exists()


def _keep_if_whole(folder: Path) -> bool:
    """Whether the stage is done. A damaged one is removed, to be done again."""
    if not folder.exists():
        return False
    record = read_record(folder / RECORD)
    damaged = damaged_files(folder, record.get("files")) if record else [RECORD]
    if damaged:
        log.warning("%s: %s is damaged, so this stage is done again.", folder, some_of(damaged))
        remove(folder)
    return not damaged


def _begin(name: str, unfinished: Path) -> float:
    """Make the folder ready for an attempt, and return the seconds that earlier attempts spent on what they left."""
    unfinished.mkdir(exist_ok=True)
    checkpoint = unfinished / CHECKPOINT
    if damaged := damaged_files(unfinished):
        if checkpoint.exists():
            log.warning("%s: %s is damaged, so this stage starts again.", unfinished, some_of(damaged))
        for path in set(unfinished.iterdir()) - set(emissions_files(unfinished)):
            remove(path)
    log.info("%s: %s", name, "continuing" if checkpoint.exists() else "starting")
    clock = unfinished / CLOCK  # its date is an attempt's start
    seconds = 0.0
    if checkpoint.exists() and clock.exists():
        with suppress(ValueError):
            seconds = float(clock.read_bytes()) + max(checkpoint.stat().st_mtime - clock.stat().st_mtime, 0)
    write_text(clock, repr(seconds))
    return seconds


def _finish(unfinished: Path, folder: Path, record: Facts) -> None:
    for draft in list(unfinished.rglob(".*.draft")):
        remove(draft)
    digests = file_digests(unfinished, but=(CHECKPOINT, CLOCK, RECORD))
    write_json(unfinished / RECORD, record | {"files": digests})
    unfinished.rename(folder)
    remove(folder / CHECKPOINT)
    remove(folder / CLOCK)
