"""The truth that scores are measured against."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pmam_plugin.corpus.labels import (
    ClassNames,
    Event,
    ids_of,
    merge_overlaps,
    read_durations,
    read_strong,
    write_strong,
)
from pmam_plugin.corpus.reading import Split
from pmam_plugin.corpus.tables import write_table
from pmam_plugin.errors import InputError, some_of
from pmam_plugin.files import fingerprint

LABELS, DURATIONS = "labels.tsv", "durations.tsv"


def hard_events(events: Iterable[Event]) -> list[Event]:
    """Soft labels count where their confidence is over a half."""
    return merge_overlaps(event._replace(confidence=1.0) for event in events if event.confidence > 0.5)


@dataclass(frozen=True)
class Reference:
    """Events and durations by clip ID. Events of one class never overlap."""

    events: dict[str, list[Event]]
    durations: dict[str, float]
    listed: int  # clips in the label file, scored or not
    missing: tuple[str, ...] = ()
    merged_events: int = 0
    unjudged: Mapping[str, Sequence[tuple[float, float]]] = field(default_factory=dict)  # of the clips that have any

    @classmethod
    def of_split(cls, split: Split) -> "Reference":
        events = {recording.id: hard_events(recording.events or ()) for recording in split.recordings}
        durations = {recording.id: recording.duration for recording in split.recordings} | split.durations
        unjudged = {recording.id: recording.unjudged for recording in split.recordings if recording.unjudged}
        return cls(events, durations, split.listed, split.missing, split.merged_events, unjudged)

    @classmethod
    def read(cls, labels: Path, durations: Path | None = None, names: ClassNames | None = None) -> "Reference":
        by_file = read_strong(labels, names)
        events = {clip: hard_events(by_file[name]) for clip, name in ids_of(by_file, labels).items()}
        if not any(events.values()):
            raise InputError(f"{labels}: has no events to score against.")
        merged = sum(len(listed) - len(merge_overlaps(listed)) for listed in by_file.values())
        seconds = read_durations(durations) if durations else {}
        if durations and (lacking := sorted(events.keys() - seconds.keys())):
            raise InputError(f"{durations}: has no duration for {some_of(lacking)}.")
        return cls(events, seconds, len(events), merged_events=merged)

    def write(self, folder: Path) -> None:
        write_strong(folder / LABELS, {f"{clip}.wav": events for clip, events in self.events.items()})
        rows = [(f"{clip}.wav", self.durations[clip]) for clip in self.events]
        write_table(folder / DURATIONS, ("filename", "duration"), rows)

    @property
    def classes(self) -> list[str]:
        return sorted({event.label for events in self.events.values() for event in events})

    @property
    def seconds(self) -> float:
        """How much audio was judged. It is never 0, so that rates can be taken."""
        return max(sum(map(self.judged_seconds, self.events)), 1e-6)

    def judged_seconds(self, clip: str) -> float:
        """A clip's duration without its unjudged stretches."""
        duration = self.durations[clip]
        return duration - sum(max(min(offset, duration) - onset, 0) for onset, offset in self.unjudged.get(clip, ()))

    def end_of(self, clip: str) -> float:
        """The latest time that the reference names in a clip."""
        unjudged = (offset for _, offset in self.unjudged.get(clip, ()))
        return max([self.durations.get(clip, 0), *(event.offset for event in self.events[clip]), *unjudged])

    def only(self, clips: Collection[str]) -> "Reference":
        lost = sorted(self.events.keys() - clips)
        events = {clip: events for clip, events in self.events.items() if clip in clips}
        return replace(self, events=events, missing=(*self.missing, *lost))

    def without_empty_clips(self) -> "Reference":
        return replace(self, events={clip: events for clip, events in self.events.items() if events})

    def with_durations(self, fallback: Mapping[str, float]) -> "Reference":
        return replace(self, durations={**fallback, **self.durations})

    def triples(self) -> dict[str, list[tuple[float, float, str]]]:
        """The events as sed_scores_eval takes them."""
        return {clip: [event[:3] for event in events] for clip, events in self.events.items()}

    def fingerprint(self) -> str:
        return fingerprint(self.events, self.unjudged) if self.unjudged else fingerprint(self.events)

    def coverage(self) -> dict[str, object]:
        return {
            "scored": len(self.events),
            "listed": self.listed,
            "missing": list(self.missing),
            "merged_events": self.merged_events,
            "reference": self.fingerprint(),
        }
