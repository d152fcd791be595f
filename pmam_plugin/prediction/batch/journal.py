"""What `predict` has done in a folder, so that it can continue and several processes can share the work."""

import json
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path

from pmam_plugin.audio.finding import Input, folded
from pmam_plugin.errors import InputError
from pmam_plugin.files import describing, file_stamp, locked, read_versioned, write_json
from pmam_plugin.labels.events import Event

JOURNAL = ".progress"
JOURNAL_FORMAT = 1
PATIENCE = 600  # seconds to wait for another process that writes the tables


@dataclass(frozen=True)
class Entry:
    """The outcome for one recording."""

    recording: Input
    stamp: list[int]  # from before it was read
    duration: float = 0.0
    sample_rate: int = 0  # the file's or the model's, whichever is lower
    events: Sequence[Event] = ()
    fault: str | None = None
    written: float = field(default_factory=time.time)

    def moved_to(self, recording: Input) -> "Entry":
        """A newer entry, for the same file in another place."""
        return replace(self, recording=recording, written=time.time())

    def as_line(self) -> str:
        """One line of JSON."""
        return json.dumps(vars(self), default=str) + "\n"

    @classmethod
    def from_line(cls, line: str) -> "Entry":
        """The reverse of `as_line`."""
        content = json.loads(line)
        path, name, identifier = content.pop("recording")
        events = [Event(*event) for event in content.pop("events")]
        return cls(Input(Path(path), name, identifier), events=events, **content)


@dataclass(frozen=True)
class Journal:
    """A hidden folder beside the outputs. Each process adds a line to a file of its own for each recording."""

    folder: Path

    @classmethod
    def open(cls, out: Path, settings: Mapping[str, object]) -> "Journal":
        """`out` is new or empty, or was begun with the same `settings`."""
        present = [path.name for path in out.iterdir()] if out.is_dir() else []
        if out.is_file() or (present and JOURNAL not in present):
            raise InputError(f"{out}: already holds something. Choose a new or empty folder.")
        journal = cls(out / JOURNAL)
        journal.folder.mkdir(parents=True, exist_ok=True)
        record = journal.folder / "settings.json"
        with journal.locked("tables", PATIENCE):
            if not record.exists():
                write_json(record, {"format": JOURNAL_FORMAT, **settings})
        earlier = read_versioned(record, JOURNAL_FORMAT)
        if differing := [key for key, value in settings.items() if earlier.get(key) != value]:
            raise InputError(f"{out}: was begun with another choice of {' and '.join(differing)}. Choose a new folder.")
        return journal

    def locked(self, name: str, patience: float) -> AbstractContextManager[None]:
        """Keep out other processes that ask for the same name."""
        return locked(self.folder / f"{name}.lock", self.folder.parent, patience)

    def new_file(self) -> Path:
        """For one process to `append` to."""
        return self.folder / f"{uuid.uuid4().hex}.jsonl"

    def entries(self) -> dict[str, Entry]:
        """By name and in the order of the names, the latest entry of each recording."""
        found = []
        for file in self.folder.glob("*.jsonl"):
            with describing(file), file.open(encoding="utf-8") as lines:
                found += [Entry.from_line(line) for line in lines if line.endswith("\n")]  # a kill may tear the last
        found.sort(key=lambda entry: (entry.recording.name, entry.written))
        return {entry.recording.name: entry for entry in found}


def append(file: Path, entry: Entry) -> None:
    """Record an outcome, once the recording's own output files are in place."""
    with file.open("a", encoding="utf-8") as lines:
        lines.write(entry.as_line())


def under_their_names(recordings: Iterable[Input], entries: Mapping[str, Entry]) -> list[Input]:
    """A recording keeps the name that it had, and one whose name another has taken is called by its whole path."""
    by_path = {entry.recording.path: entry.recording for entry in entries.values()}
    taken = {folded(key) for known in by_path.values() for key in (known.name, known.id)}
    named = []
    for recording in recordings:
        if recording.path in by_path:
            named.append(by_path[recording.path])
        elif recording.name in entries and _has_moved(entries[recording.name], recording.path):
            named.append(entries[recording.name].recording._replace(path=recording.path))
        elif taken.isdisjoint({folded(recording.name), folded(recording.id)}):
            named.append(recording)
        else:
            whole = recording.path.relative_to(recording.path.anchor).as_posix()
            named.append(Input(recording.path, whole, whole))
    return named


def _has_moved(entry: Entry, path: Path) -> bool:
    return entry.stamp == file_stamp(path) and not entry.recording.path.exists()
