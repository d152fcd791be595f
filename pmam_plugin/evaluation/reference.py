"""The truth that scores are measured against."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pmam_plugin.corpus.corpus import Split
from pmam_plugin.errors import InputError, some_of
from pmam_plugin.files import fingerprint
from pmam_plugin.labels.class_names import ClassNames
from pmam_plugin.labels.desed import ids_of, read_durations, read_timed, write_timed
from pmam_plugin.labels.events import Event, Stretch, TimedLabels, gaps, merge_overlaps, total_seconds, union
from pmam_plugin.labels.tables import write_table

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
    unjudged: Mapping[str, Sequence[Stretch]] = field(default_factory=dict)  # of the clips that have any
    judged_for: Mapping[str, Sequence[Event]] = field(default_factory=dict)  # as a `Recording`'s, likewise

    @classmethod
    def of_split(cls, split: Split) -> "Reference":
        """From a corpus's strongly labelled split."""
        events = {recording.id: hard_events(recording.events or ()) for recording in split.recordings}
        durations = {recording.id: recording.duration for recording in split.recordings} | split.durations
        unjudged = {recording.id: recording.unjudged for recording in split.recordings if recording.unjudged}
        judged_for = {recording.id: recording.judged_for for recording in split.recordings if recording.judged_for}
        return cls(events, durations, split.listed, split.missing, split.merged_events, unjudged, judged_for)

    @classmethod
    def read(
        cls,
        labels: Path,
        durations: Path | None = None,
        names: ClassNames | None = None,
        columns: Mapping[str, str] | None = None,
    ) -> "Reference":
        """From a table of strong labels, and one of durations if there is one. The rest is as for `read_timed`."""
        by_file = read_timed(labels, names, columns)
        by_clip = {clip: by_file[name] for clip, name in ids_of(by_file, labels).items()}
        events = {clip: hard_events(found.events) for clip, found in by_clip.items()}
        if not any(events.values()):
            raise InputError(f"{labels}: has no events to score against.")
        merged = sum(len(found.events) - len(merge_overlaps(found.events)) for found in by_clip.values())
        unjudged = {clip: stretches for clip, found in by_clip.items() if (stretches := found.unjudged(math.inf))}
        judged_for = {clip: found.judged_for(math.inf) for clip, found in by_clip.items() if found.annotated_for}
        reference = cls(events, {}, len(events), merged_events=merged, unjudged=unjudged, judged_for=judged_for)
        return reference.with_durations_in(durations) if durations else reference

    def write(self, folder: Path) -> None:
        """Write the two tables that `read` takes."""
        write_timed(folder / LABELS, {f"{clip}.wav": self._labels_of(clip) for clip in self.events})
        rows = [(f"{clip}.wav", self.durations[clip]) for clip in self.events]
        write_table(folder / DURATIONS, ("filename", "duration"), rows)

    def _labels_of(self, clip: str) -> TimedLabels:
        if not self.judged_for.get(clip):
            return TimedLabels(self.events[clip], unknown=self.unjudged_in(clip))
        annotated = gaps(self.unjudged_in(clip), self.durations[clip])
        return TimedLabels(self.events[clip], annotated=annotated, annotated_for=list(self.judged_for[clip]))

    @property
    def classes(self) -> list[str]:
        """Those that have events."""
        return sorted({event.label for events in self.events.values() for event in events})

    @property
    def seconds(self) -> float:
        """How much audio was judged. It is never 0, so that rates can be taken."""
        return max(sum(map(self.judged_seconds, self.events)), 1e-6)

    def seconds_for(self, name: str) -> float:
        """As `seconds`, for one class."""
        return max(sum(self.judged_seconds(clip, name) for clip in self.events), 1e-6)

    def judged_seconds(self, clip: str, name: str | None = None) -> float:
        """How much of a clip was judged for a class or, by default, for any."""
        duration = self.durations[clip]
        also = union(
            (stretch[:2] for stretch in self.judged_for.get(clip, ()) if name in (None, stretch.label)), duration
        )
        return duration - total_seconds(self.unjudged_in(clip)) + total_seconds(also)

    def unjudged_in(self, clip: str, end: float | None = None) -> list[Stretch]:
        """A clip's unjudged stretches up to `end`; by default, up to its duration."""
        end = self.durations.get(clip, math.inf) if end is None else end
        return [(onset, min(offset, end)) for onset, offset in self.unjudged.get(clip, ()) if onset < end]

    def end_of(self, clip: str) -> float:
        """A clip's duration, or the end of its last event if that is later."""
        return max([self.durations.get(clip, 0), *(event.offset for event in self.events[clip])])

    def only(self, clips: Collection[str]) -> "Reference":
        """With the other clips counted as missing."""
        lost = sorted(self.events.keys() - clips)
        events = {clip: events for clip, events in self.events.items() if clip in clips}
        return replace(self, events=events, missing=(*self.missing, *lost))

    def without_empty_clips(self) -> "Reference":
        """As the challenge scores."""
        return replace(self, events={clip: events for clip, events in self.events.items() if events})

    def with_durations(self, fallback: Mapping[str, float]) -> "Reference":
        """With these durations for the clips that have none yet."""
        return replace(self, durations={**fallback, **self.durations})

    def with_durations_in(self, table: Path) -> "Reference":
        """With the durations of a table, which must have every clip."""
        seconds = read_durations(table)
        if lacking := sorted(self.events.keys() - seconds.keys()):
            raise InputError(f"{table}: has no duration for {some_of(lacking)}.")
        return replace(self, durations=seconds)

    def fingerprint(self) -> str:
        """The same for references with the same events and unjudged stretches."""
        unjudged = {clip: self.unjudged_in(clip) for clip in self.events if clip in self.unjudged}
        judged_for = {clip: self.judged_for[clip] for clip in self.events if self.judged_for.get(clip)}
        return fingerprint(self.events, *filter(None, (unjudged, judged_for)))

    def coverage(self) -> dict[str, object]:
        """What was scored, for the results."""
        return {
            "scored": len(self.events),
            "listed": self.listed,
            "missing": list(self.missing),
            "merged_events": self.merged_events,
            "reference": self.fingerprint(),
        }
