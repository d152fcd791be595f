"""All the splits of a data file, read and checked."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pmam_plugin.audio.decoding import audio_header
from pmam_plugin.audio.finding import AudioFolder
from pmam_plugin.corpus import maestro
from pmam_plugin.corpus.data_file import DEFAULT_CLIP_SECONDS, DataFile, Source
from pmam_plugin.corpus.labels import (
    ClassNames,
    Event,
    ids_of,
    merge_overlaps,
    read_durations,
    read_list,
    read_strong,
    read_weak,
)
from pmam_plugin.corpus.roles import TRAINING_SPLITS, Role, kind_of
from pmam_plugin.errors import InputError, some_of

log = logging.getLogger(__name__)

OVERRUN = 0.25  # seconds; DESED lengthens short events to this, even at the end of a clip
MAX_HOURS = 12  # a recording is converted in memory
SPARE_TAIL = 0.1  # share of a clip's length that may be left off the end of a training recording


@dataclass(frozen=True)
class Recording:
    id: str
    path: Path
    duration: float
    events: tuple[Event, ...] | None = None  # None without strong labels
    tags: tuple[str, ...] | None = None  # None without weak labels
    # Sorted, disjoint (onset, offset) that nobody judged. A class's own events stay known to be there.
    unjudged: tuple[tuple[float, float], ...] = ()
    sample_rate: int = 0  # the file's own
    excerpts: tuple[tuple[float, float], ...] = ()


@dataclass(frozen=True)
class Split:
    name: str
    source: Source
    recordings: tuple[Recording, ...]
    listed: int  # how many the split should have
    missing: tuple[str, ...]  # listed, but with no audio file
    merged_events: int
    durations: dict[str, float]  # from the durations file, if there is one

    @property
    def is_maestro(self) -> bool:
        return self.name.startswith("maestro")

    @property
    def classes(self) -> set[str]:
        return {
            label
            for recording in self.recordings
            for label in recording.tags or [event.label for event in recording.events or ()]
        }


@dataclass(frozen=True)
class Corpus:
    clip_seconds: float
    classes: tuple[str, ...]
    splits: dict[str, Split]
    embeddings: Path | None = None  # the folder of HDF5 files that a stock config names
    maestro_only: frozenset[str] = frozenset()  # classes that no other dataset annotates
    clip_seconds_given: bool = False
    channel: int | None = None

    def with_role(self, role: Role) -> list[str]:
        """The names of the splits that have that role."""
        return [name for name in self.splits if kind_of(name).role == role]

    @property
    def validation_splits(self) -> list[str]:
        """Those that have something to score."""
        return [name for name in self.with_role("validation") if self.splits[name].classes]

    def annotated(self, split: str) -> list[bool]:
        """For each class, whether its absence from this split's labels means that it is absent."""
        if self.splits[split].is_maestro:
            return [name in maestro.ANNOTATED_CLASSES for name in self.classes]
        return [name not in self.maestro_only for name in self.classes]

    def copies(self, digests: Mapping[Path, str]) -> dict[str, list[Recording]]:
        """By split, the recordings that sound the same as one held out from it."""
        found: dict[str, list[Recording]] = {}
        held_out: set[str] = set()
        for tier in (("test", "maestro_test"), ("synth_val", "maestro_val"), TRAINING_SPLITS):
            present = {name: self.splits[name].recordings for name in tier if name in self.splits}
            found |= {name: [r for r in listed if digests[r.path] in held_out] for name, listed in present.items()}
            held_out |= {digests[r.path] for listed in present.values() for r in listed}
        return {name: copies for name, copies in found.items() if copies}

    def without(self, unwanted: Mapping[str, Collection[Recording]]) -> "Corpus":
        splits = dict(self.splits)
        for name, recordings in unwanted.items():
            paths = {recording.path for recording in recordings}
            splits[name] = replace(
                splits[name], recordings=tuple(r for r in splits[name].recordings if r.path not in paths)
            )
            if not splits[name].recordings:
                raise InputError(f"{splits[name].source.folder}: every {name} clip is a copy of a held-out one.")
        return replace(self, splits=splits)

    def limited(self, clips: int | None) -> "Corpus":
        """A few recordings of each split, those with events first so that there is something to score."""
        if clips is None:
            return self
        splits = {
            name: replace(split, recordings=tuple(sorted(split.recordings, key=lambda r: not r.events)[:clips]))
            for name, split in self.splits.items()
        }
        return replace(self, splits=splits)


def load_corpus(data_file: Path, classes: Sequence[str] | None = None, only: Collection[str] | None = None) -> Corpus:
    """Read every label and audio header. Without `classes`, they are those of the training labels."""
    data = DataFile(data_file)
    sources = {
        name: source
        for name in data.split_names
        if (name != "eval" if not only else name in only or (name.startswith("test_") and "test" in only))
        if (source := data.source(name))
    }
    if not sources:
        raise InputError(f"{data_file}: names no audio" + (f" for {' or '.join(only)}." if only else "."))
    names = ClassNames(classes)
    if classes is not None and len(names.spellings) < len(classes):
        raise InputError("classes: lists a class twice.")
    splits: dict[str, Split] = {}
    for name, source in sources.items():
        if name not in TRAINING_SPLITS and names.spellings:
            names.closed = True
        spellings = ClassNames(maestro.CLASSES) if name.startswith("maestro") else names
        splits[name] = _read_split(name, source, spellings)
    _refuse_shared_files(splits)

    given = data.options.audio_max_len
    corpus = Corpus(
        given or DEFAULT_CLIP_SECONDS, (), {}, data.embeddings, frozenset(), bool(given), data.options.channel
    )
    found = list(classes or sorted(names.spellings.values()))
    if not set(maestro.CLASSES) <= set(found) and "maestro" not in splits and "maestro_test" not in splits:
        return replace(corpus, classes=tuple(found), splits=splits)
    elsewhere = {label for split in splits.values() if not split.is_maestro for label in split.classes}
    if "maestro" in splits:
        found += [name for name in maestro.CLASSES if name not in found]
        splits |= _prepare_maestro(splits["maestro"], found)
    elif only is None and not set(maestro.SCORED_CLASSES) <= set(found):
        log.warning("real_maestro_val is not used, as the model is not trained on MAESTRO's classes.")
        del splits["maestro_test"]
    return replace(
        corpus, classes=tuple(found), splits=splits, maestro_only=frozenset(maestro.CLASSES) & set(found) - elsewhere
    )


def _read_split(name: str, source: Source, names: ClassNames) -> Split:
    strong = read_strong(source.labels, names) if source.labels and source.labelling == "strong" else {}
    weak = read_weak(source.labels, names) if source.labels and source.labelling == "weak" else {}
    folder, origin = AudioFolder(source.folder), source.labels or source.folder
    if source.labelling != "none":
        filenames = list(strong or weak)
    elif source.labels:
        filenames = read_list(source.labels)
    else:
        filenames = [path.relative_to(source.folder).as_posix() for path in folder.files]
    if not filenames:
        raise InputError(f"{origin}: has no clips.")
    paths = {filename: folder.find(filename, origin) for filename in filenames}
    missing = {filename for filename, path in paths.items() if path is None}
    if 2 * len(missing) > len(filenames):
        raise InputError(
            f"{origin}: {len(missing)} of its {len(filenames)} clips are not in {source.folder}: "
            f"{some_of(sorted(missing))}."
        )
    spellings: dict[Path, str] = {}
    recordings: list[Recording] = []
    faults: dict[str, InputError] = {}
    for clip, filename in sorted(ids_of(filenames, origin).items()):
        if path := paths[filename]:
            if spellings.setdefault(path, filename) != filename:
                raise InputError(f"{origin}: calls one file both '{spellings[path]}' and '{filename}'.")
            events = tuple(merge_overlaps(strong[filename])) if strong else None
            tags = tuple(sorted(weak[filename])) if weak else None
            try:
                header = audio_header(path)
                recordings.append(Recording(clip, path, header.duration, events, tags, (), header.sample_rate))
                check_recording(recordings[-1], origin)
            except InputError as fault:
                faults[filename] = fault
    if faults:
        first, *others = faults
        raise InputError(f"{faults[first]}" + (f" These have faults too: {some_of(others, 20)}." if others else ""))
    merged = sum(len(events) - len(merge_overlaps(events)) for events in strong.values())
    durations = read_durations(source.durations) if source.durations else {}
    for recording in recordings:
        if abs(durations.get(recording.id, recording.duration) - recording.duration) > 1:
            raise InputError(
                f"{source.durations}: gives {durations[recording.id]:g} s for {recording.path.name}, "
                f"which lasts {recording.duration:.2f} s."
            )
    return Split(name, source, tuple(recordings), len(filenames), tuple(sorted(missing)), merged, durations)


def check_recording(recording: Recording, origin: object) -> None:
    for event in recording.events or ():
        if event.offset > recording.duration + OVERRUN or event.onset >= recording.duration:
            raise InputError(
                f"{origin}: {event.label} from {event.onset:g} s in {recording.path.name} ends at {event.offset:g} s, "
                f"but the recording lasts {recording.duration:.2f} s."
            )
    if recording.duration > MAX_HOURS * 3600:
        raise InputError(f"{recording.path}: lasts over {MAX_HOURS} hours, the limit for a corpus. Cut it into parts.")


def _refuse_shared_files(splits: dict[str, Split]) -> None:
    training = {r.path.resolve(): name for name in TRAINING_SPLITS if name in splits for r in splits[name].recordings}
    held_out = training | {
        r.path.resolve(): "synth_val" for s in splits.values() if s.name == "synth_val" for r in s.recordings
    }
    for name, seen in (("synth_val", training), ("test", held_out), ("maestro_test", held_out)):
        for recording in splits[name].recordings if name in splits else ():
            if other := seen.get(recording.path.resolve()):
                raise InputError(f"{recording.path}: is in both {other} and {name}, which would inflate the scores.")


def _prepare_maestro(split: Split, classes: list[str]) -> dict[str, Split]:
    """Hold out whole recordings, and let the training part's classes count as their DESED aliases too."""
    held_out = maestro.held_out_recordings(recording.id for recording in split.recordings)
    aliases = {name: alias for name, alias in maestro.ALIASES.items() if alias in classes}
    training, validation = [], []
    for recording in split.recordings:
        if maestro.locate_chunk(recording.id)[0] in held_out:
            validation.append(recording)
        else:
            events = recording.events or ()
            extra = (event._replace(label=aliases[event.label]) for event in events if event.label in aliases)
            training.append(replace(recording, events=(*events, *extra)))
    parts = {"maestro": replace(split, recordings=tuple(training), listed=split.listed - len(validation))}
    if validation:
        parts["maestro_val"] = Split("maestro_val", split.source, tuple(validation), len(validation), (), 0, {})
    return parts
