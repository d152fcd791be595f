"""The folder that `predict` writes: which recordings it covers, under which names, and its tables."""

import itertools
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from pmam_plugin.audio.finding import Input, folded
from pmam_plugin.audio.identity import recording_identity
from pmam_plugin.errors import InputError, some_of, suggestion
from pmam_plugin.files import locked, read_versioned, write_json
from pmam_plugin.labels.class_names import ClassNames
from pmam_plugin.labels.tables import write_table
from pmam_plugin.prediction.batch import format_1, formats
from pmam_plugin.prediction.batch.formats import CONFIDENCE_DECIMALS, LABEL_FORMATS, SUFFIXES, WRITERS, own_file
from pmam_plugin.prediction.batch.journal import Entry, Journal
from pmam_plugin.prediction.batch.origins import Origins, start_in_name
from pmam_plugin.prediction.batch.outputs import Outputs
from pmam_plugin.terminal import progress

log = logging.getLogger(__name__)

RECORDS, SETTINGS = ".progress", "settings.json"
FOLDER_FORMAT = 2  # 2 knows recordings by their sound, and records what it has written
PATIENCE = 600  # seconds to wait for another process that writes the tables


class ResultsFolder:
    """A folder that `predict` has begun. `settings` holds what its results depend on, and the user's later choices."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.records = path / RECORDS
        if not (self.records / SETTINGS).exists():
            raise InputError(f"{path}: not a folder that `pmam predict` has written.")
        self.journal = Journal(self.records)
        self.outputs = Outputs(path, self.records)
        self._read_settings()
        if self.settings["format"] == 1:
            with self.locked():
                if self.settings["format"] == 1:  # unless another process was first
                    columns = format_1.upgrade(path, self.journal, self.outputs, self.settings["classes"])
                    self.remember(format=FOLDER_FORMAT, columns=columns)

    @classmethod
    def begin(cls, path: Path, settings: Mapping[str, Any], columns: Sequence[str]) -> Self:
        """`path` is new or empty, or was begun with the same `settings`. `columns` are the classes in their order."""
        present = [file.name for file in path.iterdir()] if path.is_dir() else []
        if path.is_file() or (present and RECORDS not in present):
            raise InputError(f"{path}: already holds something. Choose a new or empty folder.")
        (path / RECORDS).mkdir(parents=True, exist_ok=True)
        with locked(path / RECORDS / "tables.lock", path, PATIENCE):
            if not (path / RECORDS / SETTINGS).exists():
                write_json(path / RECORDS / SETTINGS, {"format": FOLDER_FORMAT, **settings, "columns": columns})
        folder = cls(path)
        if differing := [key for key, value in settings.items() if folder.settings.get(key) != value]:
            other_way = ", or raise its thresholds with `pmam threshold`" if differing == ["thresholds"] else ""
            raise InputError(
                f"{path}: was begun with another choice of {' and '.join(differing)}. Choose a new folder{other_way}."
            )
        return folder

    @property
    def classes(self) -> list[str]:
        """In the order of the tables' columns."""
        return list(self.settings["columns"])

    @property
    def origins(self) -> Origins:
        """With the patterns that the user last gave."""
        return Origins(self.settings.get("time_format"), self.settings.get("group"))

    def spelling(self, name: str) -> str:
        """The class that the user means."""
        if known := name if name in self.classes else ClassNames(self.classes).known_as(name):
            return known
        raise InputError(f"{self.path}: has no class '{name}'. {suggestion(name, self.classes)}")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes from the tables and the settings, and learn what they have done."""
        with locked(self.records / "tables.lock", self.path, PATIENCE):
            self._read_settings()
            self.outputs.reread()
            yield

    def _read_settings(self) -> None:
        self.settings = read_versioned(self.records / SETTINGS, FOLDER_FORMAT)

    def remember(self, **choices: object) -> None:
        """Keep those that are not None for later calls too. The caller holds the lock."""
        self.settings |= {key: value for key, value in choices.items() if value is not None}
        write_json(self.records / SETTINGS, self.settings)

    def results(self) -> list[Entry]:
        """The finished recordings, with the events that the tables have."""
        return [self._confident(entry) for entry in self.journal.entries() if entry.is_done]

    def _confident(self, entry: Entry) -> Entry:
        least = self.settings.get("least_confidences", {})
        kept = [one for one in entry.events if round(one.confidence, CONFIDENCE_DECIMALS) >= least.get(one.label, 0)]
        return replace(entry, events=kept)

    def take_in(self, recordings: Sequence[Input], given: Collection[Path]) -> list[Entry]:
        """An entry for each sound among the recordings, whether it is done, new or unreadable.

        Args:
            recordings: Those that this process is to see to.
            given: The paths of all that the user named.
        """
        earlier = [entry for entry in self.journal.entries() if not entry.fault]
        taken = {key for entry in earlier for key in _name_keys(entry.recording)}
        by_sound = {entry.identity: entry for entry in earlier}
        known: dict[str, Entry] = {}
        new = []
        copies = []
        for recording in progress(recordings, "looking at files"):
            try:
                identity = recording_identity(recording.path)
                entry = by_sound.get(identity)
                if not entry:
                    by_sound[identity] = Entry.before_scoring(recording)
                    new.append(by_sound[identity])
                elif entry.recording.path == recording.path:
                    known[identity] = entry
                elif entry.recording.path in given and entry.is_there():
                    copies.append(recording.name)
                else:
                    known[identity] = by_sound[identity] = self._move(entry, recording, taken)
            except InputError as error:
                new.append(Entry(recording, [], fault=str(error)))
        if copies:
            log.warning("These hold the same sound as another file, which is counted once: %s.", some_of(copies))
        # A file that was still being recorded or copied replaces its own beginning.
        begun = {(one.recording.path, one.opening): one for one in earlier if one.opening and one.identity not in known}
        named = []
        for entry in new:
            before = begun.get((entry.recording.path, entry.opening))
            if before and before.stamp[0] < entry.stamp[0]:
                named.append(replace(entry, recording=before.recording))
            else:
                named.append(replace(entry, recording=_claim_name(entry.recording, taken)))
        return [*known.values(), *named]

    def _move(self, entry: Entry, recording: Input, taken: set[str]) -> Entry:
        """Its rows and its own files take the new name."""
        old = entry.recording
        taken -= _name_keys(old)
        moved = replace(entry, recording=_claim_name(recording, taken), given_as=recording.name)
        if not entry.start and not start_in_name(recording.path):
            moved = replace(moved, start=str(start_in_name(old.path) or ""))
        if moved.recording.id != old.id:
            for kind in SUFFIXES:
                self.outputs.rename(own_file(kind, old), own_file(kind, moved.recording))
        if recording.path.name != old.path.name:
            self.write_own_files(moved, self.present(moved, ["raven"]))
        self.journal.append(moved)
        return moved

    def present(self, entry: Entry, kinds: Iterable[str]) -> list[str]:
        """Those kinds of a recording's own files that it has."""
        return [kind for kind in kinds if (self.path / own_file(kind, entry.recording)).exists()]

    def missing(self, entry: Entry, kinds: Sequence[str]) -> list[str]:
        """Those that it lacks."""
        return [kind for kind in kinds if not self.present(entry, [kind])]

    def write_own_files(self, entry: Entry, kinds: Iterable[str]) -> None:
        """Of those among `WRITERS`."""
        for kind in kinds:
            self.outputs.write(own_file(kind, entry.recording), WRITERS[kind], self._confident(entry))

    def set_least_confidences(self, least: Mapping[str, float]) -> None:
        """Leave the less confident events of these classes out of the tables and the recordings' own files."""
        least = {self.spelling(name): value for name, value in least.items()}
        for value in least.values():
            if not 0 <= value <= 1:
                raise InputError(f"A threshold is between 0 and 1, not {value:g}.")
        lowest = {name: round(value, CONFIDENCE_DECIMALS) for name, value in self.settings["thresholds"].items()}
        if under := [f"{name} at {lowest[name]:g}" for name, value in least.items() if 0 < value < lowest[name]]:
            raise InputError(
                f"{self.path}: holds nothing under the thresholds that it was made with: {some_of(under)}. For lower "
                "ones, run `pmam predict` into a new folder."
            )
        with self.locked():
            before = self.results()
            self.settings["least_confidences"] = self.settings.get("least_confidences", {}) | least
            for old, new in zip(progress(before, "files"), self.results(), strict=True):
                if old.events != new.events:
                    self.write_own_files(new, self.present(new, WRITERS if new.is_there() else LABEL_FORMATS))
            write_json(self.records / SETTINGS, self.settings)
        self.write_tables()

    def write_tables(self, given: Collection[Path] = (), *, raven: bool = False) -> None:
        """From the whole journal, so whichever process ends last writes the complete tables."""
        with self.locked():
            entries = self.journal.entries()
            done = [self._confident(entry) for entry in entries if entry.is_done]
            origins = self.origins
            self.outputs.write(formats.EVENTS, write_table, formats.EVENT_COLUMNS, formats.event_rows(done, origins))
            self.outputs.write(formats.COUNTS, formats.write_counts, done, self.classes)
            self.outputs.write(formats.COUNTS_BY_HOUR, formats.write_counts_by_hour, done, self.classes, origins)
            if raven or (self.path / formats.SELECTIONS).exists():
                there = [entry for entry in done if entry.events and entry.is_there()]
                self.outputs.write(formats.SELECTIONS, formats.write_raven_sequence, there)
            if failed := _failures(entries, given):
                self.outputs.write(formats.FAILED, write_table, formats.FAILURE_COLUMNS, failed)
            else:
                self.outputs.remove(formats.FAILED)
        undated = [entry.recording.name for entry in done if not entry.when_and_where(origins)[0]]
        if 0 < len(undated) < len(done):
            log.warning("The counts by hour leave out the recordings with no start time: %s.", some_of(undated))


def _name_keys(recording: Input) -> set[str]:
    return {folded(recording.name), folded(recording.id)}


def _claim_name(recording: Input, taken: set[str]) -> Input:
    """Its own name if that is free, or else its whole path, with a number if need be."""
    whole = recording.path.relative_to(recording.path.anchor).as_posix()
    longer = itertools.chain([whole], (f"{whole} ({number})" for number in itertools.count(2)))
    choices = itertools.chain([recording], (Input(recording.path, name, name) for name in longer))
    free = next(choice for choice in choices if taken.isdisjoint(_name_keys(choice)))
    taken |= _name_keys(free)
    return free


def _failures(entries: Sequence[Entry], given: Collection[Path]) -> list[tuple[str, str | None]]:
    """Those whose files are still there or still wanted, and have not been read since."""
    failed = [one for one in entries if one.fault and (one.recording.path in given or one.recording.path.exists())]
    paths = {entry.recording.path for entry in failed}
    mended = {one.recording.path for one in entries if one.is_done and one.recording.path in paths and one.is_there()}
    return [(entry.recording.name, entry.fault) for entry in failed if entry.recording.path not in mended]
