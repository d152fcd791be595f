"""Giving a run's outputs their fixed names, without losing anything that was there."""

import itertools
import logging
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from pmam_plugin.files import RESULTS, RUN_FORMAT, content_fingerprint, fingerprint, replacing, write_json
from pmam_plugin.pipeline.energy import ENERGY, collect_emissions
from pmam_plugin.pipeline.integrity import damaged_files, file_digests
from pmam_plugin.pipeline.stages import OUTPUTS, Facts, RunFolder, read_record

log = logging.getLogger(__name__)


def publish(folder: RunFolder, outputs: Mapping[str, Path], results: Facts, notes: Mapping[str, object]) -> None:
    """Copy the outputs from their stages. While results.json is there, it describes the others.

    Args:
        folder: The run.
        outputs: By the name that each gets in the run's folder.
        results: For results.json.
        notes: More JSON files, by their paths in the run's folder.
    """
    folder.cluster.on_main(partial(_publish, folder, outputs, results, notes))


def _publish(folder: RunFolder, outputs: Mapping[str, Path], results: Facts, notes: Mapping[str, object]) -> None:
    _set_aside(folder.path, outputs, results["stages"])
    for name, source in outputs.items():
        if not (folder.path / name).exists():
            with replacing(folder.path / name) as draft:
                (shutil.copytree if source.is_dir() else shutil.copy)(source, draft)
    for name, content in notes.items():
        write_json(folder.path / name, content)
    collect_emissions({stage.name: stage.folder for stage in folder.finished}, folder.path / ENERGY)
    write_json(folder.path / RESULTS, {**results, "format": RUN_FORMAT})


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
