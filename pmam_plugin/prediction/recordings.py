"""Working through recordings, where a bad one stops nothing but itself."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path

from tqdm import tqdm

from pmam_plugin.audio.decoding import audio_header
from pmam_plugin.audio.finding import Input, name_inputs
from pmam_plugin.corpus.events import Event
from pmam_plugin.corpus.labels import write_strong
from pmam_plugin.corpus.tables import write_table
from pmam_plugin.errors import InputError, suggestion
from pmam_plugin.evaluation.score_files import write_scores
from pmam_plugin.files import claim_empty, replacing
from pmam_plugin.prediction.detector import Detector
from pmam_plugin.prediction.formats import FORMATS

log = logging.getLogger(__name__)


def predict(
    detector: Detector,
    inputs: Sequence[str | Path],
    out: str | Path,
    *,
    method: str | None = None,
    formats: Collection[str] = ("audacity", "raven"),
) -> dict[str, str]:
    """Write events.tsv, scores/ and a folder for each format under `out`. Returns what was wrong, by file name."""
    detector.chosen(method)
    if unknown := sorted(set(formats) - FORMATS.keys()):
        raise InputError(f"There is no format '{unknown[0]}'. {suggestion(unknown[0], FORMATS)}")
    recordings, out = name_inputs(map(Path, inputs)), Path(out)
    detector.require_backbones()
    claim_empty(out, "scores")
    events: dict[str, list[Event]] = {}
    faults: dict[str, str] = {}
    try:
        for recording in tqdm(recordings, "files", leave=False, disable=len(recordings) == 1):
            try:
                found = _detect(detector, recording, method, out / "scores" / f"{recording.id}.tsv")
            except InputError as fault:
                log.warning("%s", fault)
                faults[recording.name] = str(fault)
                continue
            events[recording.name] = found
            for name in formats:
                suffix, write = FORMATS[name]
                write(out / name / (recording.id + suffix), recording.path, found)
    finally:  # an interruption keeps the files that were finished
        write_strong(out / "events.tsv", events)
        if faults:
            write_table(out / "failed.tsv", ("filename", "cause"), faults.items())
    return faults


def _detect(detector: Detector, recording: Input, method: str | None, scores: Path) -> list[Event]:
    events: list[Event] = []
    seconds = round(audio_header(recording.path).duration)
    with replacing(scores) as draft, tqdm(None, recording.name, seconds, leave=False, unit="s", delay=2) as bar:
        for update in detector.updates(recording.path, method=method):
            write_scores(draft, update.scores, append=draft.exists())
            events += update.events
            bar.update(min(round(update.scores.end), seconds) - bar.n)
    return sorted(events)
