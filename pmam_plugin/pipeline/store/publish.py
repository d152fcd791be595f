"""Giving a run's outputs their fixed names, without losing anything that was there."""

import importlib.metadata
import itertools
import logging
import platform
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from pmam_plugin.files import RESULTS, RUN_FORMAT, content_fingerprint, fingerprint, replacing, write_json
from pmam_plugin.pipeline.context import RunContext
from pmam_plugin.pipeline.store.energy import ENERGY, collect_emissions
from pmam_plugin.pipeline.store.integrity import damaged_files, file_digests
from pmam_plugin.pipeline.store.stage import OUTPUTS, Facts, RunFolder, read_record
from pmam_plugin.version import __version__

log = logging.getLogger(__name__)
LIBRARIES = ("torch", "lightning", "numpy")


@dataclass(frozen=True)
class Outcome:
    """What some stages add to a run's folder."""

    outputs: Mapping[str, Path] = field(default_factory=dict)  # by the name that each gets there
    results: Facts = field(default_factory=dict)  # for results.json
    notes: Facts = field(default_factory=dict)  # more JSON files, by their paths there

    def __or__(self, other: "Outcome") -> "Outcome":
        return Outcome({**self.outputs, **other.outputs}, self.results | other.results, self.notes | other.notes)


def publish(run: RunContext, outcome: Outcome) -> Facts:
    """Copy the outputs from their stages, and return the results. While results.json is there, it describes them."""
    outcome |= Outcome(results=_provenance(run))
    run.cluster.on_main(partial(_publish, run.folder, outcome))
    return outcome.results


def _publish(folder: RunFolder, outcome: Outcome) -> None:
    _set_aside(folder.path, outcome.outputs, outcome.results["stages"])
    for name, source in outcome.outputs.items():
        if not (folder.path / name).exists():
            with replacing(folder.path / name) as draft:
                (shutil.copytree if source.is_dir() else shutil.copy)(source, draft)
    for name, content in outcome.notes.items():
        write_json(folder.path / name, content)
    collect_emissions({stage.name: stage.folder for stage in folder.finished}, folder.path / ENERGY)
    write_json(folder.path / RESULTS, {**outcome.results, "format": RUN_FORMAT})


def _set_aside(run: Path, outputs: Mapping[str, Path], stages: list[str]) -> None:
    """Move whatever is in the way to `earlier/`. An output that is whole stays, with anything that was added to it."""
    earlier = (read_record(run / RESULTS) or {}).get("stages")
    names = [name for name in OUTPUTS if (run / name).exists()]
    if earlier == stages:
        names = [name for name in names if name in outputs and not _holds(run / name, outputs[name])]
    elif earlier is None:  # as an interruption leaves it
        names = [name for name in names if name not in outputs or not _holds(run / name, outputs[name])]
    if not names:
        return
    target = _unused(run / "earlier" / fingerprint(earlier)[:10])
    target.mkdir(parents=True)
    for name in names:
        (run / name).rename(target / name)
    log.info("What was here and is not this run's (%s) is now in %s", ", ".join(names), target)


def _holds(published: Path, source: Path) -> bool:
    if source.is_dir():
        return not damaged_files(published, file_digests(source))
    return content_fingerprint(published) == content_fingerprint(source)


def _unused(path: Path) -> Path:
    numbered = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(candidate for candidate in itertools.chain([path], numbered) if not candidate.exists())


def _provenance(run: RunContext) -> Facts:
    """The classes, coverage, stages, hardware and versions."""
    stages = run.folder.finished
    return {
        "classes": list(run.corpus.classes),
        "coverage": {
            name: {"used": len(split.recordings), "listed": split.listed, "missing": list(split.missing)}
            for name, split in run.corpus.splits.items()
        },
        "prototypes": [stage.facts for stage in stages if stage.name.startswith("prototypes")],
        "timings": {stage.name: round(stage.seconds, 1) for stage in stages},
        "stages": [stage.id for stage in stages],
        "hardware": {**run.cluster.hardware, "precision": run.cluster.precision},
        "versions": {
            "pmam_plugin": __version__,
            "python": platform.python_version(),
            **{name: importlib.metadata.version(name) for name in LIBRARIES},
        },
    }
