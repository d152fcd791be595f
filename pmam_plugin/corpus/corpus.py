"""A corpus, its splits and their recordings."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from pmam_plugin.corpus import maestro
from pmam_plugin.corpus.data_file import Source
from pmam_plugin.corpus.splits import Role, kind_of
from pmam_plugin.errors import InputError
from pmam_plugin.labels.events import SHORTEST_STRETCH, Event, Stretch, gaps


@dataclass(frozen=True)
class Recording:
    """An audio file and what is known about it. Times are in seconds."""

    id: str
    path: Path
    duration: float
    events: tuple[Event, ...] | None = None
    """None without strong labels."""
    tags: tuple[str, ...] | None = None
    """None without weak labels."""
    unjudged: tuple[Stretch, ...] = ()
    """Sorted, disjoint stretches that nobody judged. A class's own events stay known to be there."""
    sample_rate: int = 0
    """The file's own."""
    excerpts: tuple[Stretch, ...] = ()
    """Sorted, disjoint stretches. If there are any, a run uses only them, and labels are timed from their start."""
    cut_off: bool = False
    """Whether the file has lost its end. `duration` is then what survives."""
    judged_for: tuple[Event, ...] = ()
    """The parts of `unjudged` that were judged all the same for one class, which is their label."""

    def time_in_file(self, time: float) -> float:
        """For a time in what a run uses of it, which is its `excerpts` end to end."""
        for onset, offset in self.excerpts:
            if time < offset - onset - SHORTEST_STRETCH:
                return onset + max(time, 0)
            time -= offset - onset
        return self.excerpts[-1][1] if self.excerpts else time

    @property
    def judged_for_any(self) -> list[Stretch]:
        """The stretches that were judged for at least one class. They may overlap."""
        return gaps(self.unjudged, self.duration) + [stretch[:2] for stretch in self.judged_for]

    @property
    def labels(self) -> list[str]:
        """Its tags, or the class of each of its events."""
        return list(self.tags or (event.label for event in self.events or ()))


@dataclass(frozen=True)
class Split:
    """The recordings that share a use and a kind of labels."""

    name: str
    source: Source
    recordings: tuple[Recording, ...]
    listed: int
    """How many recordings it should have."""
    missing: tuple[str, ...] = ()
    """Listed, but with no audio file."""
    merged_events: int = 0
    durations: dict[str, float] = field(default_factory=dict)
    """From the durations file, if there is one."""
    excluded: tuple[str, ...] = ()
    """Left out because the data file's `exclude` lists them."""

    @property
    def is_maestro(self) -> bool:
        """Whether it is a part of MAESTRO Real, which has its own classes."""
        return kind_of(self.name).is_maestro

    @property
    def label_counts(self) -> Counter[str]:
        """Events, or for weak labels recordings, by class."""
        return Counter(label for recording in self.recordings for label in recording.labels)

    @property
    def classes(self) -> set[str]:
        """Those that occur in it."""
        return set(self.label_counts)


@dataclass(frozen=True)
class Corpus:
    """Everything that a data file names."""

    clip_seconds: float
    classes: tuple[str, ...]
    splits: dict[str, Split]
    embeddings: Path | None = None
    """The folder of HDF5 files that a stock config names."""
    maestro_only: frozenset[str] = frozenset()
    """Classes that no other dataset annotates."""
    clip_seconds_given: bool = False
    """Whether `clip_seconds` comes from the data file, and is not just the default."""
    channel: int | None = None
    """The one to use, counted from 1. None mixes them."""

    def with_role(self, role: Role) -> list[str]:
        """The names of the splits that have that role."""
        return [name for name in self.splits if kind_of(name).role == role]

    def recordings_with_role(self, role: Role) -> list[Recording]:
        """Those of all the splits that have that role."""
        return [recording for name in self.with_role(role) for recording in self.splits[name].recordings]

    @property
    def validation_splits(self) -> list[str]:
        """Those that have something to score."""
        return [name for name in self.with_role("validation") if self.splits[name].classes]

    def annotated(self, split: str) -> list[bool]:
        """For each class, whether its absence from this split's labels means that it is absent."""
        if self.splits[split].is_maestro:
            return [name in maestro.ANNOTATED_CLASSES for name in self.classes]
        return [name not in self.maestro_only for name in self.classes]

    def without(self, copies: Mapping[str, Collection[Recording]]) -> "Corpus":
        """The corpus less some recordings, which are given by split."""
        splits = dict(self.splits)
        for name, recordings in copies.items():
            paths = {recording.path for recording in recordings}
            kept = tuple(recording for recording in splits[name].recordings if recording.path not in paths)
            if not kept:
                raise InputError(f"{splits[name].source.folder}: every {name} clip is a copy of a held-out one.")
            splits[name] = replace(splits[name], recordings=kept)
        return replace(self, splits=splits)

    def limited(self, clips: int | None) -> "Corpus":
        """A few recordings of each split, those with events first so that there is something to score."""
        if clips is None:
            return self
        splits = {}
        for name, split in self.splits.items():
            events_first = sorted(split.recordings, key=lambda recording: not recording.events)
            splits[name] = replace(split, recordings=tuple(events_first[:clips]))
        return replace(self, splits=splits)
