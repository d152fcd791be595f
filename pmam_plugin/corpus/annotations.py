"""Label files from spreadsheets, Audacity and Raven, matched to their recordings."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pmam_plugin.audio.decoding import find_files
from pmam_plugin.audio.finding import AudioFolder
from pmam_plugin.corpus.labels import ClassNames, Event, read_event, read_tags
from pmam_plugin.corpus.tables import Row, from_text, read_table
from pmam_plugin.errors import InputError
from pmam_plugin.files import read_text

LABEL_SUFFIXES = {".txt", ".tsv", ".csv"}
COLUMNS = ("filename", "onset", "offset", "confidence", "file_offset_(s)")
AUDACITY_LINE = re.compile(r"-?\d[\d.,]*\t-?\d[\d.,]*(\t.*)?")


@dataclass
class Annotations:
    """Labels by recording. One with a row or a file of its own, but no event, is known to have none."""

    audio: AudioFolder
    names: ClassNames = field(default_factory=ClassNames)
    events: dict[Path, list[Event]] = field(default_factory=dict)
    tags: dict[Path, set[str]] = field(default_factory=dict)
    origins: dict[Path, Path] = field(default_factory=dict)  # a label file of each recording, for messages
    missing: set[str] = field(default_factory=set)

    def read(self, sources: Sequence[Path]) -> None:
        for source in sources:
            paths = find_files(source, LABEL_SUFFIXES) if source.is_dir() else [source]
            if not paths:
                raise InputError(f"{source}: holds no label files (.txt, .tsv or .csv).")
            for path in paths:
                self._read_file(path)

    def _read_file(self, path: Path) -> None:
        lines = read_text(path).splitlines()
        first = next(filter(None, map(str.strip, lines)), None)
        audacity = first is None or AUDACITY_LINE.fullmatch(first)
        rows = list(_audacity_rows(path, lines) if audacity else read_table(path, ["event_label"], COLUMNS))
        own = None if rows and "filename" in rows[0].cells else self._named_after(path)
        if not rows:
            if own is None:
                raise InputError(f"{path}: holds no labels, and no recording in {self.audio.path} has its name.")
            self.events.setdefault(own, [])
        for row in rows:
            if recording := own or self._recording_of(row):
                self.origins[recording] = path
                self._add(recording, row)

    def _add(self, recording: Path, row: Row) -> None:
        times = row.cells.keys() & {"onset", "offset"}
        if len(times) == 1:
            raise InputError(
                f"{row.path}: has a column for the {times.pop()}, and needs one for both onset and offset."
            )
        if not times:
            self.tags.setdefault(recording, set()).update(read_tags(row, self.names))
            return
        events = self.events.setdefault(recording, [])
        if any(row.cells[column] for column in ("onset", "offset", "event_label")):
            event = read_event(row, self.names)
            if "file_offset_(s)" in row.cells:  # Raven's times run on across a sequence of files
                onset = row.number("file_offset_(s)")
                event = event._replace(onset=onset, offset=onset + event.offset - event.onset)
            events.append(event)

    def _recording_of(self, row: Row) -> Path | None:
        if "filename" not in row.cells:
            raise InputError(
                f"{row.path}: has no filename column, and no recording in {self.audio.path} has its name. "
                "Name it after its recording, as in dawn.txt for dawn.wav."
            )
        name = row.cells["filename"].replace("\\", "/")
        if not name:
            raise row.error("has no filename.")
        found = self.audio.find(name, f"{row.path}, line {row.line}")
        if found is None:
            self.missing.add(name)
        return found

    def _named_after(self, path: Path) -> Path | None:
        """dawn.txt, dawn_labels.txt and Raven's dawn.Table.1.selections.txt all belong to dawn.wav."""
        folder, inside = path.parent.resolve(), self.audio.path.resolve()
        prefix = f"{folder.relative_to(inside).as_posix()}/".removeprefix("./") if folder.is_relative_to(inside) else ""
        for stem in (path.stem, re.sub(r"(?i)(\.table\.\d+)?[._ -](selections|labels)$", "", path.stem)):
            if found := self.audio.find(prefix + stem, path):
                return found
        return None


def _audacity_rows(path: Path, lines: list[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if line.strip() and not line.startswith("\\"):  # those lines hold a label's frequency range
            cells = [from_text(cell.strip()) for cell in next(csv.reader([line], delimiter="\t"))] + ["", ""]
            yield Row(path, number, dict(zip(("onset", "offset", "event_label"), cells, strict=False)))
