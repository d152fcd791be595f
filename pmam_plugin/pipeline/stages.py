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
from pmam_plugin.files import fingerprint, read_versioned, replacing, write_json
from pmam_plugin.pipeline.energy import EMISSIONS, collect_emissions, tracking_energy
from pmam_plugin.training.cluster import Cluster
from pmam_plugin.training.loop import CHECKPOINT

log = logging.getLogger(__name__)

RUN_FORMAT = 1
RECORD = "stage.json"
OUTPUTS = ("model", "trunk", "scores", "codecarbon", "results.json")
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

        self.cluster.on_main(claim)
        try:
            yield
        finally:
            lock.release()

    def logs(self, work_folder: Path) -> Path:
        return self.path / "logs" / work_folder.stem

    def stage(self, name: str, inputs: object, work: Callable[[Path], Facts | None]) -> Stage:
        """Call `work` on every process, unless it has been done with the same `inputs`."""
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
        started = time.monotonic()
        country = self.cluster.settings.energy_country if self.cluster.is_main else None
        with tracking_energy(country, name, partial):
            facts = work(partial) or {}
            self.cluster.gather(None)
        seconds = time.monotonic() - started

        def finish() -> None:
            write_json(partial / RECORD, {"format": RUN_FORMAT, "inputs": inputs, "seconds": seconds, "facts": facts})
            partial.rename(folder)
            for leftover in (*folder.glob(CHECKPOINT), *folder.glob(".*.draft")):
                leftover.unlink()

        self.cluster.on_main(finish)
        log.info("%s: done in %s", name, tqdm.format_interval(seconds))

    def publish(self, folders: dict[str, Path], results: Facts) -> None:
        """Copy this run's outputs to their fixed names. While results.json is there, it describes the others."""

        def copy() -> None:
            (self.path / "results.json").unlink(missing_ok=True)
            for name in OUTPUTS:
                if name in folders:
                    with replacing(self.path / name) as draft:
                        shutil.copytree(folders[name], draft)
                elif (self.path / name).is_dir():
                    shutil.rmtree(self.path / name)
            if any((stage.folder / EMISSIONS).exists() for stage in self.finished):
                collect_emissions([(stage.name, stage.folder) for stage in self.finished], self.path / "codecarbon")
            write_json(self.path / "results.json", {**results, "format": RUN_FORMAT})

        self.cluster.on_main(copy)
