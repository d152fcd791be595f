"""Label files in DESED's formats."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from pmam_plugin.audio.decoding import clip_id
from pmam_plugin.audio.finding import folded
from pmam_plugin.corpus.tables import Row, read_table, write_table
from pmam_plugin.errors import InputError, suggestion

STRONG_COLUMNS = ("filename", "onset", "offset", "event_label")
MAX_CLASSES = 2000
RESERVED_NAMES = {"onset", "offset", "macro_average", "micro_average"}  # score files and sed_scores_eval use them


class Event(NamedTuple):
    onset: float
    offset: float
    label: str
    confidence: float = 1.0


class ClassNames:
    """Gives each class one spelling, whatever its letter case. Once closed, it refuses new classes."""

    def __init__(self, known: Iterable[str] | None = None) -> None:
        self.spellings = {folded(name): name for name in known or ()}
        self.closed = known is not None

    def known_as(self, name: str) -> str | None:
        return self.spellings.get(folded(name))

    def resolve(self, name: str, row: Row) -> str:
        name = " ".join(unicodedata.normalize("NFC", name).split())
        if any(unicodedata.category(letter) == "Cc" for letter in name):
            raise row.error(f"the class {name!r} holds a control character.")
        if folded(name) in RESERVED_NAMES:
            raise row.error(f"a class cannot be called '{name}'.")
        if "\\" in name:
            raise row.error(f"the class '{name}' has a backslash, which sed_scores_eval cannot take.")
        if self.closed and self.known_as(name) is None:
            raise row.error(f"unknown class '{name}'. {suggestion(name, self.spellings.values())}")
        if len(self.spellings) >= MAX_CLASSES and self.known_as(name) is None:
            raise row.error(f"'{name}' is one class more than the limit of {MAX_CLASSES}.")
        return self.spellings.setdefault(folded(name), name)


def read_filename(row: Row) -> str:
    name = PurePosixPath(row.cells["filename"].replace("\\", "/"))
    if not name.parts:
        raise row.error("has no filename.")
    if name.is_absolute() or ".." in name.parts:
        raise row.error(f"'{name}' must be a name inside the split's audio folder.")
    return str(name)


def read_strong(path: Path, names: ClassNames | None = None) -> dict[str, list[Event]]:
    """Events by file name. A row with a name alone is a clip with no events."""
    names = names or ClassNames()
    events: dict[str, list[Event]] = {}
    for row in read_table(path, STRONG_COLUMNS, ["confidence"]):
        in_file = events.setdefault(read_filename(row), [])
        if any(row.cells[column] for column in STRONG_COLUMNS[1:]):
            in_file.append(read_event(row, names))
    return events


def read_event(row: Row, names: ClassNames) -> Event:
    onset, offset = row.number("onset"), row.number("offset")
    confidence = row.number("confidence") if "confidence" in row.cells else 1.0
    if onset < 0:
        raise row.error(f"the onset, {onset:g} s, is negative.")
    if offset <= onset:
        raise row.error(f"the offset, {offset:g} s, is not after the onset, {onset:g} s.")
    if not 0 <= confidence <= 1:
        raise row.error(f"the confidence, {confidence:g}, is not between 0 and 1.")
    if not row.cells["event_label"]:
        raise row.error("has times but no class.")
    return Event(onset, offset, names.resolve(row.cells["event_label"], row), confidence)


def read_weak(path: Path, names: ClassNames) -> dict[str, set[str]]:
    tags: dict[str, set[str]] = {}
    for row in read_table(path, ["filename", "event_label"]):
        tags.setdefault(read_filename(row), set()).update(read_tags(row, names))
    return tags


def read_tags(row: Row, names: ClassNames) -> set[str]:
    """Commas or semicolons part them, unless the whole cell is a class that is known already."""
    cell = row.cells["event_label"]
    listed = [cell] if names.known_as(cell) else filter(None, map(str.strip, re.split("[,;]", cell)))
    return {names.resolve(name, row) for name in listed}


def read_list(path: Path) -> list[str]:
    return list(dict.fromkeys(map(read_filename, read_table(path, ["filename"]))))


def read_durations(path: Path) -> dict[str, float]:
    """Seconds by clip ID."""
    durations: dict[str, float] = {}
    for row in read_table(path, ["filename", "duration"]):
        seconds = row.number("duration")
        if seconds <= 0:
            raise row.error(f"the duration, {seconds:g} s, is not positive.")
        if durations.setdefault(clip_id(read_filename(row)), seconds) != seconds:
            raise row.error(f"{row.cells['filename']} already has another duration.")
    return durations


def ids_of(filenames: Iterable[str], origin: object) -> dict[str, str]:
    """File names by clip ID, which must tell them apart."""
    ids: dict[str, str] = {}
    for name in filenames:
        if ids.setdefault(clip_id(name), name) != name:
            raise InputError(f"{origin}: {ids[clip_id(name)]} and {name} differ only in their suffix. Rename one.")
    return ids


def merge_overlaps(events: Iterable[Event]) -> list[Event]:
    """Join events of one class and one confidence that overlap or touch."""
    merged: list[Event] = []
    for event in sorted(events, key=lambda event: (event.label, event.confidence, event.onset)):
        if merged and merged[-1][2:] == event[2:] and event.onset <= merged[-1].offset:
            merged[-1] = merged[-1]._replace(offset=max(merged[-1].offset, event.offset))
        else:
            merged.append(event)
    return sorted(merged)


def write_strong(path: Path, events: Mapping[str, Iterable[Event]], *, soft: bool = False) -> None:
    """With `soft`, confidences get a column if any is under 1."""
    rows: list[tuple[object, ...]] = []
    for name, in_file in events.items():
        timed = [(name, round(e.onset, 6), round(e.offset, 6), e.label, e.confidence) for e in in_file]
        rows += timed or [(name, "", "", "", "")]
    columns = (*STRONG_COLUMNS, "confidence") if soft and any(row[4] not in (1, "") for row in rows) else STRONG_COLUMNS
    write_table(path, columns, (row[: len(columns)] for row in rows))


def write_weak(path: Path, tags: Mapping[str, Iterable[str]]) -> None:
    write_table(path, ("filename", "event_labels"), [(name, ",".join(sorted(found))) for name, found in tags.items()])
