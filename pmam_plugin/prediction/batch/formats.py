"""Detections for people and other programs: files for each recording, and tables of them all."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pmam_plugin.audio.decoding import stream_audio
from pmam_plugin.evaluation.scores import TIME_DECIMALS
from pmam_plugin.files import replacing
from pmam_plugin.labels.desed import STRONG_COLUMNS
from pmam_plugin.labels.events import Event
from pmam_plugin.labels.tables import write_table
from pmam_plugin.prediction.batch.journal import Entry

RAVEN_COLUMNS = (
    "Selection", "View", "Channel", "Begin Time (s)", "End Time (s)", "Low Freq (Hz)", "High Freq (Hz)", "Begin File",
    "Annotation", "Score",
)  # fmt: skip
CONFIDENCE_DECIMALS = 4


def write_audacity(path: Path, entry: Entry) -> None:
    """A label track."""
    write_table(path, None, [(f"{event.onset:.6f}", f"{event.offset:.6f}", event.label) for event in entry.events])


def write_raven(path: Path, entry: Entry) -> None:
    """A selection table. Events have no frequency range, so selections span the band that the model takes."""
    write_table(path, RAVEN_COLUMNS, [_selection(number, entry, event) for number, event in enumerate(entry.events, 1)])


def _selection(number: int, entry: Entry, event: Event, file_start: float = 0.0) -> list[object]:
    times = [round(file_start + time, TIME_DECIMALS) for time in (event.onset, event.offset)]
    band = [0.0, entry.sample_rate / 2]
    confidence = round(event.confidence, CONFIDENCE_DECIMALS)
    return [number, "Spectrogram 1", 1, *times, *band, entry.recording.path.name, event.label, confidence]


def write_plot(path: Path, entry: Entry) -> None:
    """A spectrogram with the events under it."""
    from pmam_plugin.report import figures

    chunks = stream_audio(entry.recording.path, entry.sample_rate)
    decibels = figures.overview_spectrogram(chunks, round(entry.duration * entry.sample_rate))
    with replacing(path) as draft, warnings.catch_warnings(action="ignore"):  # of letters that the font lacks
        title = entry.recording.path.name
        figure = figures.timeline(title, decibels, entry.sample_rate, entry.duration, {"Detected": entry.events})
        figure.savefig(draft, format="png", dpi=120)


class Format(NamedTuple):
    """A kind of file for each recording."""

    suffix: str
    write: Callable[[Path, Entry], None]


# By name, which is also the folder's.
FORMATS = {
    "audacity": Format(".txt", write_audacity),
    "raven": Format(".selections.txt", write_raven),
    "plots": Format(".png", write_plot),
}


def write_events(path: Path, entries: Sequence[Entry]) -> None:
    """DESED's format, with a confidence. A recording with no events has a row of its own."""
    write_table(path, (*STRONG_COLUMNS, "confidence"), (row for entry in entries for row in _event_rows(entry)))


def _event_rows(entry: Entry) -> Iterator[list[object]]:
    for onset, offset, label, confidence in entry.events:
        times = [round(onset, TIME_DECIMALS), round(offset, TIME_DECIMALS)]
        yield [entry.recording.name, *times, label, round(confidence, CONFIDENCE_DECIMALS)]
    if not entry.events:
        yield [entry.recording.name, "", "", "", ""]


def write_counts(path: Path, entries: Sequence[Entry], classes: Sequence[str]) -> None:
    """A row for each recording, with its seconds and its number of events of each class."""
    write_table(path, ("filename", "duration", *classes), (_count_row(entry, classes) for entry in entries))


def _count_row(entry: Entry, classes: Sequence[str]) -> list[object]:
    counts = Counter(event.label for event in entry.events)
    return [entry.recording.name, round(entry.duration, TIME_DECIMALS), *(counts[name] for name in classes)]


def write_raven_sequence(path: Path, entries: Sequence[Entry]) -> None:
    """One selection table for all recordings. Its times run on through those that have events, as Raven joins them."""
    write_table(path, (*RAVEN_COLUMNS, "Begin Path", "File Offset (s)"), _sequence_rows(entries))


def _sequence_rows(entries: Sequence[Entry]) -> Iterator[list[object]]:
    number = 0
    file_start = 0.0
    for entry in entries:
        for event in entry.events:
            number += 1
            place = [str(entry.recording.path), round(event.onset, TIME_DECIMALS)]
            yield _selection(number, entry, event, file_start) + place
        if entry.events:
            file_start += entry.duration
