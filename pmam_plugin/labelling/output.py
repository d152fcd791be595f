"""The files that someone checks suggestions in: Raven's tables, Audacity's labels, and a page to listen through."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import soxr

from pmam_plugin.audio.decoding import audio_header, read_stretch
from pmam_plugin.audio.finding import Input
from pmam_plugin.audio.identity import recording_identity
from pmam_plugin.files import write_json
from pmam_plugin.labels.class_names import Mark
from pmam_plugin.labels.events import Event
from pmam_plugin.labels.suggestions import MANIFEST, MANIFEST_FORMAT, PAGE, SUGGESTED, UNCHECKED
from pmam_plugin.prediction.batch.formats import LABEL_FORMATS, WRITERS, own_file, write_raven_sequence
from pmam_plugin.prediction.batch.journal import Entry
from pmam_plugin.report import figures
from pmam_plugin.report.listening import playable, playback_note
from pmam_plugin.report.pages import data_address, write_page

RAVEN_TABLE = "suggestions.selections.txt"


class Suggestion(NamedTuple):
    """A stretch that is worth labelling. Times are the recording's own, in seconds."""

    recording: Input
    onset: float
    offset: float
    reason: str
    detections: Sequence[Event] = ()


def write_suggestions(folder: Path, suggestions: Sequence[Suggestion], sample_rate: int, channel: int | None) -> None:
    """Write every file into `folder`. The suggestions come in order of worth; `sample_rate` is the model's."""
    entries = _entries(suggestions, sample_rate, channel)
    write_raven_sequence(folder / RAVEN_TABLE, entries)
    for entry in entries:
        for kind in LABEL_FORMATS:
            WRITERS[kind](folder / own_file(kind, entry.recording), entry)
    write_page(
        folder / PAGE,
        "suggestions.html",
        rows=[_with_sound(suggestion, sample_rate, channel) for suggestion in suggestions],
        minutes=sum(suggestion.offset - suggestion.onset for suggestion in suggestions) / 60,
        playback_note=playback_note(sample_rate),
        names={"table": RAVEN_TABLE, "unchecked": UNCHECKED, "annotated": Mark.ANNOTATED.value},
    )
    stretches = [
        {
            "filename": recording.name,
            "identity": recording_identity(recording.path),
            "onset": onset,
            "offset": offset,
            "reason": reason,
            "detections": [event[:3] for event in detections],
        }
        for recording, onset, offset, reason, detections in suggestions
    ]
    write_json(folder / MANIFEST, {"format": MANIFEST_FORMAT, "channel": channel, "stretches": stretches})


def _entries(suggestions: Sequence[Suggestion], sample_rate: int, channel: int | None) -> list[Entry]:
    marks: dict[Input, list[Event]] = {}
    for recording, onset, offset, _, detections in sorted(suggestions):
        suggested = [event._replace(label=event.label + SUGGESTED) for event in detections]
        marks.setdefault(recording, []).extend([Event(onset, offset, UNCHECKED), *suggested])
    entries = []
    for recording, events in marks.items():
        header = audio_header(recording.path)
        entry = Entry(recording, [], header.duration, min(header.sample_rate, sample_rate), events)
        entries.append(replace(entry, time_expansion=header.time_expansion, channel=channel or 1))
    return entries


def _with_sound(suggestion: Suggestion, sample_rate: int, channel: int | None) -> Mapping[str, object]:
    path = suggestion.recording.path
    recorded = read_stretch(path, suggestion.onset, suggestion.offset, channel)
    samples = soxr.resample(recorded, audio_header(path).sample_rate, sample_rate)
    return {
        "suggestion": suggestion,
        "classes": sorted({event.label for event in suggestion.detections}),
        "sound": playable(samples, sample_rate),
        "picture": data_address("image/jpeg", figures.thumbnail(samples)),
    }
