"""Working through recordings, where a bad one stops nothing but itself and a kill loses only the file at hand."""

import logging
import multiprocessing
import os
import shutil
import threading
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path

import torch
from tqdm import tqdm

from pmam_plugin.audio.finding import Input, name_inputs
from pmam_plugin.errors import InputError, PmamError, suggestion
from pmam_plugin.evaluation.score_files import write_scores
from pmam_plugin.files import file_stamp, fingerprint
from pmam_plugin.hardware import choose_device
from pmam_plugin.kernels.allocator import reuse_freed_memory
from pmam_plugin.labels.events import Event
from pmam_plugin.labels.tables import write_table
from pmam_plugin.prediction.batch.formats import FORMATS, write_counts, write_events, write_raven_sequence
from pmam_plugin.prediction.batch.journal import PATIENCE, Entry, Journal, append, under_their_names
from pmam_plugin.prediction.batch.shards import Shard, balanced
from pmam_plugin.prediction.detector import Detector
from pmam_plugin.prediction.many_files import Failure, detect_in_files
from pmam_plugin.terminal import progress

log = logging.getLogger(__name__)

EVENTS, COUNTS, SELECTIONS, FAILED = "events.tsv", "counts.tsv", "all.selections.txt", "failed.tsv"
SCORES = "scores"


@dataclass(frozen=True)
class _Job:
    """What every process that works for one call of `predict` is told."""

    out: Path
    journal: Journal
    drafts: Path
    method: str | None
    formats: tuple[str, ...]
    scores: bool

    def outputs(self, recording: Input) -> dict[str, Path]:
        """A recording's own files, by the names of their folders."""
        suffixes = {name: FORMATS[name].suffix for name in self.formats}
        if self.scores:
            suffixes[SCORES] = ".tsv"
        return {name: self.out / name / (recording.id + suffix) for name, suffix in suffixes.items()}

    def has_done(self, recording: Input, entry: Entry | None) -> bool:
        if entry is None or entry.fault or entry.stamp != file_stamp(recording.path):
            return False
        return all(path.exists() for path in self.outputs(recording).values())


def predict(
    detector: Detector,
    inputs: Sequence[str | Path],
    out: str | Path,
    *,
    method: str | None = None,
    formats: Collection[str] = ("audacity", "raven"),
    scores: bool = True,
    shard: str = "1/1",
    processes: int | None = None,
    devices: Sequence[str] = (),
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

    Returns:
        What was wrong with the files that could not be read, by their names.
    """
    if unknown := sorted(set(formats) - FORMATS.keys()):
        raise InputError(f"There is no format '{unknown[0]}'. {suggestion(unknown[0], FORMATS)}")
    if processes is not None and processes < 1:
        raise InputError(f"The number of processes is at least 1, not {processes}.")
    detector.require_backbones()
    part = Shard.parse(shard)
    places = [str(choose_device(device)) for device in devices]
    found = name_inputs(map(Path, inputs))
    journal = Journal.open(Path(out), _settings(detector, method))
    part_name = f"shard-{part.number}-of-{part.total}"
    job = _Job(Path(out), journal, journal.folder / part_name, method, tuple(formats), scores)
    with journal.locked(part_name, patience=0):
        shutil.rmtree(job.drafts, ignore_errors=True)
        job.drafts.mkdir(exist_ok=True)
        waiting = _waiting(job, found, part)
        try:
            if places or (processes or 1) > 1:
                return _in_processes(job, detector, balanced(waiting, processes or len(places)), places)
            return _work(job, detector, waiting)
        finally:  # an interruption keeps the files that were finished
            shutil.rmtree(job.drafts, ignore_errors=True)
            _write_tables(job, found, list(detector.chosen(method).filters))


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


def _waiting(job: _Job, found: Sequence[Input], part: Shard) -> list[Input]:
    entries = job.journal.entries()
    own = under_their_names(part.of(found), entries)
    waiting = []
    record = job.journal.new_file()
    for recording in own:
        entry = entries.get(recording.name)
        if not job.has_done(recording, entry):
            waiting.append(recording)
        elif entry and entry.recording != recording:
            append(record, entry.moved_to(recording))
    if len(waiting) < len(own):
        log.info("%d of the %d files are done already.", len(own) - len(waiting), len(own))
    return waiting


def _work(job: _Job, detector: Detector, recordings: Sequence[Input], line: int = 0) -> dict[str, str]:
    """Work through the recordings in this process, with a progress bar on that line."""
    record = job.journal.new_file()
    faults = {}
    with progress(None, "files", total=len(recordings), position=line, miniters=0) as bar:
        for entry in _entries(job, detector, recordings, job.drafts / record.name, bar):
            if entry.fault:
                log.warning("%s", entry.fault)
                faults[entry.recording.name] = entry.fault
            append(record, entry)
            bar.update()
    return faults


def _entries(job: _Job, detector: Detector, recordings: Sequence[Input], draft: Path, bar: tqdm) -> Iterator[Entry]:
    """Write each recording's own files, and then yield its entry."""
    chosen = detector.chosen(job.method)
    stamps = {recording: file_stamp(recording.path) for recording in recordings}
    events: list[Event] = []
    for step in detect_in_files(detector.engines(), recordings, chosen, detector.channel):
        if isinstance(step, Failure):
            yield Entry(step.recording, stamps[step.recording], fault=str(step.error))
            continue
        begins = not step.update.scores.boundaries[0]
        if begins:
            events = []
        events += step.update.events
        if job.scores:
            write_scores(draft, step.update.scores.only(chosen.filters), append=not begins)
        if step.finished:
            sample_rate = min(step.header.sample_rate, max(member.grid.sample_rate for member in detector.members))
            entry = Entry(step.recording, stamps[step.recording], step.update.scores.end, sample_rate, sorted(events))
            _write_own_files(job, entry, draft)
            yield entry
        else:
            bar.set_postfix_str(f"{step.recording.name}: {step.update.scores.end / step.header.duration:.0%}", False)
            bar.update(0)


def _write_own_files(job: _Job, entry: Entry, scores_draft: Path) -> None:
    for name, path in job.outputs(entry.recording).items():
        if name == SCORES:
            path.parent.mkdir(parents=True, exist_ok=True)
            scores_draft.replace(path)
        else:
            FORMATS[name].write(path, entry)


def _in_processes(
    job: _Job, detector: Detector, shares: Sequence[Sequence[Input]], devices: Sequence[str]
) -> dict[str, str]:
    if not shares:
        return {}
    first = detector.members[0]
    devices = devices or [str(first.device)]
    threads = max(torch.get_num_threads() // len(shares), 1)
    detector.save(job.drafts / "model")
    with ProcessPoolExecutor(len(shares), multiprocessing.get_context("spawn"), _watch_parent) as pool:
        futures = [
            pool.submit(
                _Worker(devices[line % len(devices)], first.precision, detector.channel, threads, line).work, job, share
            )
            for line, share in enumerate(shares)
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


@dataclass(frozen=True)
class _Worker:
    """How one of several processes runs."""

    device: str
    precision: str
    channel: int | None
    threads: int
    line: int  # of its progress bar

    def work(self, job: _Job, recordings: Sequence[Input]) -> dict[str, str]:
        reuse_freed_memory()
        torch.set_num_threads(self.threads)
        detector = Detector.load(job.drafts / "model", self.device, self.precision, self.channel)
        return _work(job, detector, recordings, self.line)


def _write_tables(job: _Job, inputs: Sequence[Input], classes: Sequence[str]) -> None:
    """From the whole journal, so whichever process ends last writes the complete tables."""
    given = {recording.path for recording in inputs}
    with job.journal.locked("tables", PATIENCE):
        entries = job.journal.entries().values()
        done = [entry for entry in entries if not entry.fault]
        write_events(job.out / EVENTS, done)
        write_counts(job.out / COUNTS, done, classes)
        if "raven" in job.formats:
            write_raven_sequence(job.out / SELECTIONS, done)
        failed = [
            (entry.recording.name, entry.fault)
            for entry in entries
            if entry.fault and (entry.recording.path in given or entry.recording.path.exists())
        ]
        if failed:
            write_table(job.out / FAILED, ("filename", "cause"), failed)
        else:
            (job.out / FAILED).unlink(missing_ok=True)
    if untried := given - {entry.recording.path for entry in entries}:
        log.info("%d of the %d files are not in the tables yet.", len(untried), len(given))
