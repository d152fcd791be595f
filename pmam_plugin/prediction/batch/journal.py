"""What `predict` has done in a folder, so that it can continue and several processes can share the work."""

import hashlib
import json
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

import numpy as np

from pmam_plugin.audio.decoding import audio_header, open_audio
from pmam_plugin.audio.finding import Input
from pmam_plugin.audio.identity import FEWEST_STEPS, recording_identity
from pmam_plugin.errors import InputError
from pmam_plugin.files import describing, file_stamp
from pmam_plugin.labels.events import Event
from pmam_plugin.prediction.batch.origins import Origins, start_in_metadata

OPENING_SAMPLES = 1 << 14


@dataclass(frozen=True)
class Entry:
    """The outcome for one recording."""

    recording: Input
    stamp: list[int]  # the file's size and date
    duration: float = 0.0
    sample_rate: int = 0  # the file's or the model's, whichever is lower
    events: Sequence[Event] = ()
    fault: str | None = None
    is_scored: bool = True
    identity: str = ""
    opening: str = ""  # a digest of its first samples, which stays as a file grows
    time_expansion: int = 1
    channel: int = 1  # the one that was scored, or 1 for their mix
    start: str = ""  # in ISO 8601, from its metadata or from a name that it had
    given_as: str = ""  # its path in the folder that was given, which `recording.name` is unless that was taken
    unmeasurable: Sequence[str] = ()  # the classes that its sample rate cannot hold
    bands: Mapping[str, Sequence[float]] = field(default_factory=dict)  # in hertz, of the classes of its events

    @classmethod
    def before_scoring(cls, recording: Input) -> "Entry":
        """What the file itself tells."""
        reader = open_audio(recording.path)
        header = reader.header
        opening = np.concatenate(list(reader.blocks(0, OPENING_SAMPLES)))
        is_telling = np.count_nonzero(np.diff(opening, axis=0)) >= FEWEST_STEPS
        return cls(
            recording,
            file_stamp(recording.path),
            header.duration,
            header.sample_rate,
            is_scored=False,
            identity=recording_identity(recording.path),
            opening=hashlib.sha256(opening.tobytes()).hexdigest()[:16] if is_telling else "",
            time_expansion=header.time_expansion,
            start=str(start_in_metadata(header) or ""),
            given_as=recording.name,
        )

    def with_results_of(self, other: "Entry") -> "Entry":
        """The same file, with the name and the events of an earlier entry."""
        named = other.recording._replace(path=self.recording.path)
        results = ("duration", "sample_rate", "events", "is_scored", "time_expansion", "unmeasurable", "bands")
        return replace(self, recording=named, **{key: getattr(other, key) for key in results})

    @property
    def is_done(self) -> bool:
        """Whether it belongs in the tables."""
        return self.is_scored and not self.fault

    def when_and_where(self, origins: Origins) -> tuple[datetime | None, str]:
        """Its start and its site."""
        path = self.recording.path
        return origins.start(path, self.start), origins.site(path, self.given_as or self.recording.name)

    def slowdown(self) -> float:
        """Its seconds for each true one. It is not 1 if the model takes time-expanded files as they are stored."""
        return audio_header(self.recording.path).time_expansion / self.time_expansion

    def is_there(self) -> bool:
        """Whether its path still holds this recording."""
        with suppress(InputError):
            return recording_identity(self.recording.path) == self.identity
        return False


class Journal:
    """Lines of JSON in a hidden folder beside the outputs. Each process appends to a file of its own."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._own_file = folder / f"{uuid.uuid4().hex}.jsonl"
        self._results = folder.parent.resolve()

    def append(self, entry: Entry) -> None:
        """Record an outcome, once the recording's own files are in place."""
        line = vars(entry) | {"written": time.time(), "results": self._results}
        with self._own_file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line, default=str) + "\n")

    def entries(self) -> list[Entry]:
        """In the order of their names. A later entry replaces one with the same name or the same sound."""
        found = []
        for file in self._folder.glob("*.jsonl"):
            with describing(file), file.open(encoding="utf-8") as lines:
                found += [self._parse(line) for line in lines if line.endswith("\n")]  # a kill may tear the last
        by_name: dict[str, Entry] = {}
        names: dict[str, str] = {}  # by identity
        for _, entry in sorted(found, key=lambda pair: pair[0]):
            earlier = by_name.get(names.get(entry.identity, ""))
            if entry.identity and earlier and earlier.identity == entry.identity:
                del by_name[earlier.recording.name]
            by_name[entry.recording.name] = entry
            names[entry.identity] = entry.recording.name
        return [by_name[name] for name in sorted(by_name)]

    def _parse(self, line: str) -> tuple[float, Entry]:
        content = json.loads(line)
        written = content.pop("written")
        path, name, identifier = content.pop("recording")
        path = _after_move(Path(path), Path(content.pop("results", self._results)), self._results)
        events = [Event(*event) for event in content.pop("events")]
        return written, Entry(Input(path, name, identifier), events=events, **content)


def _after_move(path: Path, results_then: Path, results_now: Path) -> Path:
    """Where a recording is, if it was moved in one folder with the results."""
    if results_then != results_now and not path.exists():
        for then, now in zip(results_then.parents, results_now.parents, strict=False):
            if path.is_relative_to(then) and (now / path.relative_to(then)).exists():
                return now / path.relative_to(then)
    return path
