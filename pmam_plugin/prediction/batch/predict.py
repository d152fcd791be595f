"""Working through recordings, where a bad one stops nothing but itself and a kill loses only the file at hand."""

import functools
import itertools
import logging
import math
import multiprocessing
import os
import shutil
import threading
import uuid
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from tqdm import tqdm

from pmam_plugin.audio.finding import name_inputs
from pmam_plugin.errors import InputError, PmamError, suggestion
from pmam_plugin.evaluation.score_files import write_scores
from pmam_plugin.files import fingerprint, locked
from pmam_plugin.hardware import choose_device, inference_batch
from pmam_plugin.kernels.allocator import reuse_freed_memory
from pmam_plugin.kernels.switch import describe_device
from pmam_plugin.labels.events import Event
from pmam_plugin.prediction.batch.folder import ResultsFolder
from pmam_plugin.prediction.batch.format_1 import Unidentified
from pmam_plugin.prediction.batch.formats import LABEL_FORMATS, WRITERS, own_file
from pmam_plugin.prediction.batch.journal import Entry
from pmam_plugin.prediction.batch.origins import Origins
from pmam_plugin.prediction.batch.shards import Shard, balanced
from pmam_plugin.prediction.detector import Detector
from pmam_plugin.prediction.many_files import Failure, detect_in_files
from pmam_plugin.prediction.windows import sharing_cores
from pmam_plugin.terminal import progress

log = logging.getLogger(__name__)

MAX_THREADS = 8  # each holds a batch's activations, and more would wait for the one that reads and writes
BATCHES_A_THREAD = 2  # at least


@dataclass(frozen=True)
class _Job:
    """What every process that works for one call of `predict` is told."""

    out: Path
    drafts: Path
    method: str | None
    formats: tuple[str, ...]
    scores: bool
    unidentified: Unidentified


def predict(
    detector: Detector,
    inputs: Sequence[str | Path],
    out: str | Path,
    *,
    method: str | None = None,
    formats: Collection[str] = LABEL_FORMATS,
    scores: bool = True,
    shard: str = "1/1",
    processes: int | None = None,
    devices: Sequence[str] = (),
    time_format: str | None = None,
    group: str | None = None,
) -> dict[str, str]:
    """Detect events in files, and write the folder of `pmam predict`. The same call again does only what is left.

    Args:
        detector: `Detector.adjusted` gives one with other thresholds or fewer classes.
        inputs: audio files, and folders of them.
        out: a new or empty folder, or one that was begun with the same detector and method.
        method: "median" or "sebb"; by default, the one that validated best.
        formats: of the files for each recording: "audacity", "raven" and "plots".
        scores: whether to write the frame scores.
        shard: "K/N" does the K-th of N shares of the files, and "slurm" that of this task in its job array.
        processes: by default one for each device. A script that asks for more needs `if __name__ == "__main__":`.
        devices: for the processes to take in turn, such as ["cuda:0", "cuda:1"]. By default the detector's.
        time_format: how paths give a recording's start, such as "%y%m%d-%H%M". The folder remembers it.
        group: a regular expression, whose match in a recording's name is its site. The folder remembers it.

    Returns:
        What was wrong with the files that could not be read, by their names.
    """
    if unknown := sorted(set(formats) - WRITERS.keys()):
        raise InputError(f"There is no format '{unknown[0]}'. {suggestion(unknown[0], WRITERS)}")
    if processes is not None and processes < 1:
        raise InputError(f"The number of processes is at least 1, not {processes}.")
    detector.require_backbones()
    part = Shard.parse(shard)
    places = [str(choose_device(device)) for device in devices]
    first = detector.members[0]
    for place in dict.fromkeys(places or [str(first.device)]):
        log.info("%s", describe_device(torch.device(place), first.precision))
    found = name_inputs(map(Path, inputs))
    given = {recording.path for recording in found}
    Origins(time_format, group).check(found)
    folder = ResultsFolder.begin(Path(out), _settings(detector, method), list(detector.chosen(method).filters))
    drafts = folder.records / f"shard-{part.number}-of-{part.total}"
    job = _Job(folder.path, drafts, method, tuple(formats), scores, Unidentified(folder.journal.entries()))
    with locked(drafts.with_suffix(".lock"), folder.path):
        shutil.rmtree(drafts, ignore_errors=True)
        drafts.mkdir(exist_ok=True)
        with folder.locked():
            folder.remember(time_format=time_format, group=group)
            own = part.of(found, folder.records)
        try:
            waiting = _left_to_do(job, folder, folder.take_in(own, given))
            if places or (processes or 1) > 1:
                return _in_processes(job, detector, balanced(waiting, processes or len(places)), places)
            return _work(job, folder, detector, waiting)
        finally:  # an interruption keeps the files that were finished
            shutil.rmtree(drafts, ignore_errors=True)
            folder.write_tables(given, raven="raven" in formats)


def _settings(detector: Detector, method: str | None) -> dict[str, object]:
    """All that the results depend on, but for rounding."""
    chosen = detector.chosen(method)
    return {
        "model": detector.network_fingerprint(),
        "classes": sorted(chosen.filters),
        "method": fingerprint(chosen.filters),
        "thresholds": chosen.thresholds,
        "channel": detector.channel,
    }


def _left_to_do(job: _Job, folder: ResultsFolder, entries: Sequence[Entry]) -> list[Entry]:
    """Those that are new, or that lack an output."""
    kinds = [*job.formats, "scores"] if job.scores else job.formats
    waiting = [entry for entry in entries if not entry.is_done or folder.missing(entry, kinds)]
    if len(waiting) < len(entries):
        log.info("%d of the %d files are done already.", len(entries) - len(waiting), len(entries))
    return waiting


def _work(
    job: _Job, folder: ResultsFolder, detector: Detector, entries: Sequence[Entry], line: int = 0
) -> dict[str, str]:
    """Work through the recordings in this process, with a progress bar on that line."""
    faults = {}
    to_score: list[Entry] = []
    without_scoring: list[Entry] = []
    for entry in entries:
        is_settled = entry.fault or (entry.is_scored and not (job.scores and folder.missing(entry, ["scores"])))
        (without_scoring if is_settled else to_score).append(entry)
    with progress(None, "files", total=len(entries), position=line, miniters=0) as bar:
        for entry in itertools.chain(without_scoring, _scored(job, folder, detector, to_score, bar)):
            if entry.fault:
                log.warning("%s", entry.fault)
                faults[entry.recording.name] = entry.fault
            else:
                folder.write_own_files(entry, folder.missing(entry, job.formats))
            folder.journal.append(entry)
            bar.update()
    return faults


def _scored(
    job: _Job, folder: ResultsFolder, detector: Detector, entries: Sequence[Entry], bar: tqdm
) -> Iterator[Entry]:
    """Each recording's entry, once its scores and the files that it had already are up to date."""
    chosen = detector.chosen(job.method)
    by_recording = {entry.recording: entry for entry in entries}
    header = functools.cache(detector.header)
    draft = job.drafts / uuid.uuid4().hex
    events: list[Event] = []
    engines = detector.engines()
    with sharing_cores(engines, _threads(detector, entries)):
        for step in detect_in_files(engines, list(by_recording), chosen, detector.channel, header):
            entry = by_recording[step.recording]
            if isinstance(step, Failure):
                yield replace(entry, fault=str(step.error))
                continue
            raw = step.update.scores
            begins = not raw.boundaries[0]
            events = [] if begins else events
            events += step.update.events
            if job.scores:
                write_scores(draft, raw.only(chosen.filters), append=not begins)
            taken_as = header(entry.recording.path)
            if step.finished:
                scored = replace(
                    entry,
                    duration=raw.end,
                    sample_rate=min(taken_as.sample_rate, max(engine.grid.sample_rate for engine in engines)),
                    time_expansion=taken_as.time_expansion,
                    channel=detector.channel or 1,
                    events=sorted(events),
                    is_scored=True,
                )
                scored = _with_bands(scored, detector, taken_as.sample_rate)
                yield _put_in_place(job, folder, entry, scored, draft)
            else:
                bar.set_postfix_str(f"{entry.recording.name}: {raw.end / taken_as.duration:.0%}", False)
                bar.update(0)


def _with_bands(entry: Entry, detector: Detector, sample_rate: int) -> Entry:
    """Without the events of classes that the file cannot hold, and with the bands of the others."""
    unmeasurable = detector.unmeasurable(sample_rate)
    events = [event for event in entry.events if event.label not in unmeasurable]
    found = {event.label for event in events}
    bands = {name: (band.lowest, band.highest) for name, band in detector.bands.items() if name in found}
    return replace(entry, events=events, unmeasurable=unmeasurable, bands=bands)


def _put_in_place(job: _Job, folder: ResultsFolder, before: Entry, scored: Entry, scores: Path) -> Entry:
    """A recording that had events already keeps them, and gains only its scores."""
    earlier = before if before.is_scored else job.unidentified.recognise(scored)
    entry = scored.with_results_of(earlier) if earlier else scored
    if not earlier:
        folder.write_own_files(entry, folder.present(entry, WRITERS))  # those of a file that has grown
    if job.scores and (not earlier or folder.missing(entry, ["scores"])):
        folder.outputs.place(own_file("scores", entry.recording), scores)
    return entry


def _threads(detector: Detector, entries: Sequence[Entry]) -> int:
    """How many batches to score at once. A small job is quicker with all cores on each batch."""
    first = detector.members[0]
    # Scoring turns training off and on again, which another thread must not see.
    if first.device.type != "cpu" or any(part.training for one in detector.members for part in one.model.modules()):
        return 1
    window = first.grid.samples / first.grid.sample_rate
    batches = sum(math.ceil(entry.duration / window) for entry in entries) // inference_batch(first.device)
    return max(min(torch.get_num_threads(), MAX_THREADS, batches // BATCHES_A_THREAD), 1)


def _in_processes(
    job: _Job, detector: Detector, shares: Sequence[Sequence[Entry]], devices: Sequence[str]
) -> dict[str, str]:
    if not shares:
        return {}
    first = detector.members[0]
    devices = devices or [str(first.device)]
    threads = max(torch.get_num_threads() // len(shares), 1)
    detector.save(job.drafts / "model")
    with ProcessPoolExecutor(len(shares), multiprocessing.get_context("spawn"), _watch_parent) as pool:
        futures = [
            pool.submit(_work_in_process, job, share, line, threads, (device, first.precision, detector.channel))
            for (line, share), device in zip(enumerate(shares), itertools.cycle(devices))
        ]
        try:
            return {name: fault for future in futures for name, fault in future.result().items()}
        except BrokenProcessPool as error:
            raise PmamError("A process died, perhaps for want of memory. The same command continues.") from error


def _watch_parent() -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A pool's workers would outlive a parent that is killed, and keep their GPUs."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _work_in_process(
    job: _Job, entries: Sequence[Entry], line: int, threads: int, loading: tuple[str, str, int | None]
) -> dict[str, str]:
    reuse_freed_memory()
    torch.set_num_threads(threads)
    return _work(job, ResultsFolder(job.out), Detector.load(job.drafts / "model", *loading), entries, line)
