"""Detections for people and other programs: files for each recording, and tables of them all."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path

from pmam_plugin.audio.decoding import stream_audio
from pmam_plugin.audio.finding import Input
from pmam_plugin.evaluation.scores import TIME_DECIMALS
from pmam_plugin.files import replacing
from pmam_plugin.labels.desed import STRONG_COLUMNS
from pmam_plugin.labels.events import Event
from pmam_plugin.labels.tables import as_text, write_table
from pmam_plugin.prediction.batch.journal import Entry
from pmam_plugin.prediction.batch.origins import Origins

EVENTS, COUNTS, COUNTS_BY_HOUR = "events.tsv", "counts.tsv", "counts_by_hour.tsv"
SELECTIONS, FAILED = "all.selections.txt", "failed.tsv"
RAVEN_COLUMNS = (
    "Selection", "View", "Channel", "Begin Time (s)", "End Time (s)", "Low Freq (Hz)", "High Freq (Hz)", "Begin File",
    "Annotation", "Score",
)  # fmt: skip
EVENT_COLUMNS = (*STRONG_COLUMNS, "confidence", "datetime", "site")
FAILURE_COLUMNS = ("filename", "cause")
CONFIDENCE_DECIMALS = 4
NOT_MEASURABLE = "NA"  # which R and pandas read as a missing value
HOUR = timedelta(hours=1)
SEPARATORS_AS_SPACES = str.maketrans("\t\r\n", "   ")


def _write_unquoted(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """Raven and Audacity split lines at tabs, and take quotation marks as part of a label."""
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        for row in rows:
            file.write("\t".join(as_text(str(cell)).translate(SEPARATORS_AS_SPACES) for cell in row) + "\n")


def _as_played(entry: Entry, seconds: float) -> float:
    """Raven and Audacity play a time-expanded file as it is stored."""
    return round(seconds * entry.time_expansion, TIME_DECIMALS)


def write_audacity(path: Path, entry: Entry) -> None:
    """A label track."""
    rows = [
        (f"{_as_played(entry, onset):.6f}", f"{_as_played(entry, offset):.6f}", label)
        for onset, offset, label, _ in entry.events
    ]
    _write_unquoted(path, rows)


def write_raven(path: Path, entry: Entry) -> None:
    """A selection table. A selection spans its class's band, or if that is unknown all that the model takes."""
    rows = [_selection(number, entry, event) for number, event in enumerate(entry.events, 1)]
    _write_unquoted(path, [RAVEN_COLUMNS, *rows])


def _selection(number: int, entry: Entry, event: Event, file_start: float = 0.0) -> list[object]:
    times = [round(file_start + time * entry.time_expansion, TIME_DECIMALS) for time in (event.onset, event.offset)]
    edges = entry.bands.get(event.label, (0, math.inf))
    band = [round(min(edge, entry.sample_rate / 2) / entry.time_expansion, 1) for edge in edges]
    confidence = round(event.confidence, CONFIDENCE_DECIMALS)
    return [number, "Spectrogram 1", entry.channel, *times, *band, entry.recording.path.name, event.label, confidence]


def write_raven_sequence(path: Path, entries: Sequence[Entry]) -> None:
    """One selection table for all recordings. Its times run on through those that have events, as Raven joins them."""
    _write_unquoted(path, _sequence_rows(entries))


def _sequence_rows(entries: Sequence[Entry]) -> Iterator[Sequence[object]]:
    yield (*RAVEN_COLUMNS, "Begin Path", "File Offset (s)")
    number = 0
    file_start = 0.0
    for entry in entries:
        for event in entry.events:
            number += 1
            yield [*_selection(number, entry, event, file_start), entry.recording.path, _as_played(entry, event.onset)]
        if entry.events:
            file_start += entry.duration * entry.time_expansion


def write_plot(path: Path, entry: Entry) -> None:
    """A spectrogram with the events under it."""
    from pmam_plugin.report import figures

    chunks = stream_audio(entry.recording.path, round(entry.sample_rate * entry.slowdown()))
    decibels = figures.overview_spectrogram(chunks, round(entry.duration * entry.sample_rate))
    with replacing(path) as draft, warnings.catch_warnings(action="ignore"):  # of letters that the font lacks
        title = entry.recording.path.name
        figure = figures.timeline(title, decibels, entry.sample_rate, entry.duration, {"Detected": entry.events})
        figure.savefig(draft, format="png", dpi=120)


# A recording's own files, by the names of their folders. Scores are written while it is scored.
WRITERS = {"audacity": write_audacity, "raven": write_raven, "plots": write_plot}
SUFFIXES = {"audacity": ".txt", "raven": ".selections.txt", "plots": ".png", "scores": ".tsv"}
LABEL_FORMATS = ("audacity", "raven")


def own_file(kind: str, recording: Input) -> str:
    """The path in the folder of a recording's file of that kind."""
    return f"{kind}/{recording.id}{SUFFIXES[kind]}"


def event_rows(entries: Sequence[Entry], origins: Origins) -> Iterator[Sequence[object]]:
    """Under `EVENT_COLUMNS`. A recording with no events has a row of its own."""
    for entry in entries:
        name = entry.recording.name
        start, site = entry.when_and_where(origins)
        for onset, offset, label, confidence in entry.events:
            times = [round(onset, TIME_DECIMALS), round(offset, TIME_DECIMALS)]
            moment = (start + timedelta(seconds=onset)).isoformat(timespec="milliseconds") if start else ""
            yield [name, *times, label, round(confidence, CONFIDENCE_DECIMALS), moment, site]
        if not entry.events:
            yield [name, "", "", "", "", "", site]


def write_counts(path: Path, entries: Sequence[Entry], classes: Sequence[str]) -> None:
    """A row for each recording, with its seconds and its number of events of each class."""
    write_table(path, ("filename", "duration", *classes), (_count_row(entry, classes) for entry in entries))


def _count_row(entry: Entry, classes: Sequence[str]) -> list[object]:
    counts = Counter(event.label for event in entry.events)
    return [entry.recording.name, round(entry.duration, TIME_DECIMALS), *_cells(counts, entry.unmeasurable, classes)]


def _cells(counts: Counter[str], unmeasurable: Collection[str], classes: Sequence[str]) -> list[object]:
    return [NOT_MEASURABLE if name in unmeasurable else counts[name] for name in classes]


@dataclass
class Tally:
    """What one site recorded in one hour."""

    seconds: float = 0.0
    counts: Counter[str] = field(default_factory=Counter)  # by class, of the events that begin in it
    unmeasurable: set[str] = field(default_factory=set)  # in any of its recordings


def write_counts_by_hour(path: Path, entries: Sequence[Entry], classes: Sequence[str], origins: Origins) -> None:
    """A row for each site and each hour in which it was recorded."""
    tallies = sorted(count_by_hour(entries, origins).items())
    rows = (
        [site, hour, round(tally.seconds, TIME_DECIMALS), *_cells(tally.counts, tally.unmeasurable, classes)]
        for (site, hour), tally in tallies
    )
    write_table(path, ("site", "hour", "seconds", *classes), rows)


def count_by_hour(entries: Sequence[Entry], origins: Origins, zones: bool = True) -> dict[tuple[str, str], Tally]:
    """By site and by hour in ISO 8601. Without `zones`, hours that read the same on the clock are one."""
    tallies: dict[tuple[str, str], Tally] = defaultdict(Tally)
    for entry in entries:
        start, site = entry.when_and_where(origins)
        if not start:
            continue
        start = start if zones else start.replace(tzinfo=None)
        end = start + timedelta(seconds=entry.duration)
        hour = _hour_of(start)
        while hour < end:
            tally = tallies[site, hour.isoformat()]
            tally.seconds += (min(hour + HOUR, end) - max(hour, start)).total_seconds()
            tally.unmeasurable.update(entry.unmeasurable)
            hour += HOUR
        for event in entry.events:
            tallies[site, _hour_of(start + timedelta(seconds=event.onset)).isoformat()].counts[event.label] += 1
    return tallies


def _hour_of(moment: datetime) -> datetime:
    return moment.replace(minute=0, second=0, microsecond=0)
