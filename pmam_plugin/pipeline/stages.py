"""Stages: inputs and settings in, a folder out, published by rename under a fingerprint of both."""

import logging
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from tqdm import tqdm

from pmam_plugin.errors import InputError
from pmam_plugin.files import (
    RESULTS,
    RUN_FORMAT,
    fingerprint,
    read_versioned,
    remove,
    replacing,
    write_json,
    write_text,
)
from pmam_plugin.pipeline.energy import EMISSIONS, collect_emissions, tracking_energy
from pmam_plugin.training.loop import CHECKPOINT
from pmam_plugin.training.processes import Cluster

log = logging.getLogger(__name__)

RECORD = "stage.json"
CLOCK = "seconds.txt"
CONFIG = "config.yaml"
MODEL = "model"
TRUNK = "trunk"
OUTPUTS = (RESULTS, "model", "trunk", "scores", "reference", "codecarbon", "report.html")
Facts = dict[str, Any]


@dataclass(frozen=True)
class Stage:
    name: str
    folder: Path
    facts: Facts
    seconds: float

    @property
    def id(self) -> str:
        return self.folder.name


class RunFolder:
    """Stages are never overwritten: other settings give other folders, so going back to earlier ones is free."""

    def __init__(self, path: Path, cluster: Cluster, seed: int) -> None:
        self.path, self.cluster, self.seed = path, cluster, seed
        self.finished: list[Stage] = []

    @contextmanager
    def claimed(self) -> Iterator[None]:
        lock = FileLock(self.path / "stages" / ".lock")

        def claim() -> None:
            foreign = [name for name in (*OUTPUTS, "config.yaml") if (self.path / name).exists()]
            if foreign and not (self.path / "stages").is_dir():
                raise InputError(f"{self.path}: is not a run, and its {foreign[0]} would be replaced. Choose another.")
            (self.path / "stages").mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except Timeout:
                raise InputError(f"{self.path}: another process is working on this run.") from None
            for abandoned in (*self.path.glob(".*.draft"), *self.path.glob(".*.old")):
                remove(abandoned)

        self.cluster.on_main(claim)
        try:
            yield
        finally:
            lock.release()

    def logs(self, work_folder: Path) -> Path:
        return self.path / "logs" / work_folder.stem

    def stage(self, name: str, inputs: object, work: Callable[[Path], Facts | None], revision: int = 0) -> Stage:
        """Call `work` on every process, unless it has been done with the same `inputs`."""
        if revision:
            inputs = {"revision": revision, "inputs": inputs}
        folder = self.path / "stages" / f"{name}-{fingerprint(RUN_FORMAT, self.seed, inputs)[:10]}"
        if self.cluster.on_main(folder.exists):
            log.info("%s: already done", name)
        else:
            self._run(name, folder, inputs, work)
        record = self.cluster.on_main(lambda: read_versioned(folder / RECORD, RUN_FORMAT))
        self.finished.append(Stage(name, folder, record["facts"], record["seconds"]))
        return self.finished[-1]

    def _run(self, name: str, folder: Path, inputs: object, work: Callable[[Path], Facts | None]) -> None:
        partial = folder.with_suffix(".partial")
        log.info("%s: %s", name, "continuing" if (partial / CHECKPOINT).exists() else "starting")
        self.cluster.on_main(lambda: partial.mkdir(exist_ok=True))
        torch.manual_seed(int(fingerprint(self.seed, name), 16))
        started = time.monotonic() - self.cluster.on_main(lambda: _seconds_so_far(partial))
        country = self.cluster.settings.energy_country if self.cluster.is_main else None
        with tracking_energy(country, name, partial):
            facts = work(partial) or {}
            self.cluster.wait_for_all()
        seconds = time.monotonic() - started

        def finish() -> None:
            write_json(partial / RECORD, {"format": RUN_FORMAT, "inputs": inputs, "seconds": seconds, "facts": facts})
            partial.rename(folder)
            for leftover in (folder / CHECKPOINT, folder / CLOCK, *folder.rglob(".*.draft")):
                remove(leftover)

        self.cluster.on_main(finish)
        log.info("%s: done in %s", name, tqdm.format_interval(seconds))

    def publish(self, outputs: dict[str, Path], results: Facts) -> None:
        """Copy this run's outputs to their fixed names. While results.json is there, it describes the others."""

        def copy() -> None:
            self._set_earlier_results_aside(results["stages"])
            for name in OUTPUTS:
                if name in outputs:
                    with replacing(self.path / name) as draft:
                        (shutil.copytree if outputs[name].is_dir() else shutil.copy)(outputs[name], draft)
                else:
                    remove(self.path / name)
            if any((stage.folder / EMISSIONS).exists() for stage in self.finished):
                collect_emissions([(stage.name, stage.folder) for stage in self.finished], self.path / "codecarbon")
            write_json(self.path / RESULTS, {**results, "format": RUN_FORMAT})

        self.cluster.on_main(copy)

    def _set_earlier_results_aside(self, stages: list[str]) -> None:
        earlier = (
            read_versioned(self.path / RESULTS, RUN_FORMAT)["stages"] if (self.path / RESULTS).exists() else stages
        )
        if earlier != stages:
            target = self.path / "earlier" / fingerprint(earlier)[:10]
            remove(target)  # if it is there, it is a copy of the same
            target.mkdir(parents=True)
            for name in OUTPUTS:
                if (self.path / name).exists():
                    (self.path / name).rename(target / name)
            log.info("The results of other settings or data that were here are now in %s", target)


def _seconds_so_far(partial: Path) -> float:
    """What interrupted attempts spent, up to their last checkpoint. The clock file's date is an attempt's start."""
    clock, checkpoint = partial / CLOCK, partial / CHECKPOINT
    seconds = 0.0
    if checkpoint.exists() and clock.exists():
        seconds = float(clock.read_text()) + max(checkpoint.stat().st_mtime - clock.stat().st_mtime, 0)
    write_text(clock, repr(seconds))
    return seconds
