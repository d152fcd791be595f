"""Telling which program wrote a label file, and bringing its rows to one shape."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from pmam_plugin.audio.readers.header import Header
from pmam_plugin.errors import Faults, InputError, some_of
from pmam_plugin.labels.class_names import Mark
from pmam_plugin.labels.columns import read_heading
from pmam_plugin.labels.desed import TIME_COLUMNS, require_times
from pmam_plugin.labels.suggestions import is_from_suggest, is_stretch
from pmam_plugin.labels.tables import (
    CLOCK_TIME,
    NO_VALUE,
    Row,
    Table,
    find_table,
    from_text,
    headerless_table,
    naming_hint,
    parse_number,
    read_lines,
    split_unquoted,
)

LABEL_SUFFIXES = {".txt", ".tsv", ".csv"}
OTHER_FORMATS = {
    ".textgrid",
    ".eaf",
    ".jams",
    ".json",
    ".xml",
    ".svl",
    ".mat",
    ".xls",
    ".xlsx",
    ".ods",
    ".aup",
    ".aup3",
}
FORMATS_READ = (
    "We read Audacity's label files, Raven's and BirdNET's tables, and tables with the columns filename, onset, offset "
    "and event_label, or filename and event_labels, all as .txt, .tsv or .csv."
)
ONSETS_HINT = "If it gives onsets alone, say how long the events are with --point-seconds."
COLUMNS = (
    "filename",
    *TIME_COLUMNS,
    "event_label",
    "confidence",
    "selection",
    "annotation",
    "file_offset",
    "end_file",
    "channel",
)
AUDACITY_LINE = re.compile(r"-?\d[\d.,]*\t-?\d[\d.,]*(\t.*)?")
ONSET_LINE = re.compile(r"(\d+,\d+(?=\s*[\t;])|\d+(\.\d*)?(e[-+]?\d+)?)(\s*[\t;, ]\s*(?P<label>[^\d\s.].*))?")
BIRDNET_NO_EVENTS = "nocall"
TIME_WORDS = re.compile(r"onset|offset|start|begin|stop|\b(end|from|to|t|t ?[012]|[tx] ?min|[tx] ?max|time\w*)\b")
OTHER_NUMBERS = re.compile(
    r"^$|unnamed|\b(id|index|no|number|count|fold|target|year|month|day|date|site|channels?|rate|rating|quality|score"
    r"|lat\w*|lon\w*|lng|elevation|altitude|temp\w*|freq\w*|hz)\b"
)


class NotLabelsError(InputError):
    """A file in which nothing looks like labels."""


@dataclass(frozen=True)
class Layout:
    """What a user says about some label files that the files do not."""

    columns: dict[str, str] = field(default_factory=dict)
    """Headers of some columns. In files with no header, their numbers, counted from 1."""
    as_tags: bool = False
    """Whether a table with no onset or offset is one of tags, whatever numbers it holds."""
    label: str | None = None
    """The class of the rows that have none."""
    in_samples: bool = False
    """Whether times are counted in samples."""

    @property
    def headers(self) -> dict[str, str]:
        """The columns that are named by their headers."""
        return {column: header for column, header in self.columns.items() if not header.isdecimal()}

    @property
    def positions(self) -> dict[str, int]:
        """The columns that are named by their numbers, here counted from 0."""
        return {column: max(int(header) - 1, 0) for column, header in self.columns.items() if header.isdecimal()}


@dataclass(frozen=True)
class LabelFile:
    """A label file's rows, with our names for their columns."""

    path: Path
    rows: list[Row]
    table: Table | None = None
    """None for a file from Audacity."""
    program: Literal["audacity", "raven", "birdnet"] | None = None
    is_timed: bool = True
    has_onsets_only: bool = False
    in_samples: bool = False
    only_class: str | None = None
    """The class that the user named for it, if it has no other."""

    @property
    def names_recordings(self) -> bool:
        """Whether its rows say which recording they are about. If not, its own name does."""
        return bool(self.rows) and "filename" in self.rows[0].cells

    @property
    def has_marks(self) -> bool:
        """Whether it still has marks that only `suggest` writes."""
        cells = (row.cells.get(column, "") for row in self.rows for column in ("event_label", "annotation"))
        return self.is_timed and any(map(is_from_suggest, cells))

    def units_a_second(self, header: Header) -> int:
        """Of its times, for that recording. Other programs play a time-expanded file as it is stored."""
        if self.in_samples:
            return header.sample_rate
        return header.time_expansion if self.program else 1


def read_label_file(path: Path, faults: Faults, layout: Layout, *, takes_onsets: bool = False) -> LabelFile:
    """Read a file of any format that we know.

    Args:
        path: The file.
        faults: Gets the bad rows.
        layout: What the user said about it.
        takes_onsets: Whether it may give onsets alone, as the user has said how long the events are.
    """
    if path.suffix.lower() in OTHER_FORMATS:
        raise InputError(f"{path}: we do not read {path.suffix} files. {FORMATS_READ}")
    lines = read_lines(path)
    first = next(filter(None, map(str.strip, lines)), None)
    if first is None or (AUDACITY_LINE.fullmatch(first) and not layout.positions):
        file = _from_audacity(path, lines)
    else:
        file = _from_table(_table_in(path, lines, first, layout, takes_onsets), faults, layout)
    if file.has_onsets_only and not takes_onsets:
        raise InputError(
            f"{path}: has no offset column, and needs one for both onset and offset (or duration). "
            f"{naming_hint('offset')} {ONSETS_HINT}"
        )
    if layout.in_samples:
        _refuse_grouped_digits(file.rows)
    return _with_classes(replace(file, in_samples=layout.in_samples), layout.label) if file.is_timed else file


def _table_in(path: Path, lines: list[str], first: str, layout: Layout, takes_onsets: bool) -> Table:
    if layout.positions:
        return headerless_table(path, lines, layout.positions)
    for required in ("event_label", "onset"):
        if table := find_table(path, lines, [required], COLUMNS, layout.columns):
            return table
    if onset := ONSET_LINE.fullmatch(first.replace('"', "")):
        if not takes_onsets:
            raise NotLabelsError(f"{path}: begins {first[:100]!r}. {ONSETS_HINT}")
        return headerless_table(path, lines, {"onset": 0, "event_label": 1} if onset["label"] else {"onset": 0})
    raise NotLabelsError(
        f"{path}: found no column of classes in it; it begins {first[:100]!r}. {FORMATS_READ} "
        f"{naming_hint('event_label')} If it has no header, give the columns' numbers, as in --column onset=1."
    )


def _from_table(table: Table, faults: Faults, layout: Layout) -> LabelFile:
    path, rows = table.path, list(table.rows(faults))
    is_timed = bool(table.columns.keys() & {"onset", "offset"})
    if rows and "event_label" not in table.columns and not (layout.label and is_timed):
        raise InputError(
            f"{path}: has no column of classes. Its columns are {some_of(table.header, 20)}. "
            f"{naming_hint('event_label')} If its events are all of one class, name that with --label."
        )
    if not is_timed:
        if not layout.as_tags:
            _refuse_unrecognised_times(table)
        return LabelFile(path, rows, table, is_timed=False)
    has_onsets_only = not table.columns.keys() & {"offset", "duration"}
    if has_onsets_only:
        rows = [_with_cells(row, duration="0") for row in rows]
    else:
        require_times(table)
    if "file_offset" in table.columns:
        rows = _each(_in_own_file, rows, faults)
    if "confidence" in table.columns and "commonname" in (read_heading(cell).key for cell in table.header):
        rows = [_without_event(row) if row.cells["event_label"] == BIRDNET_NO_EVENTS else row for row in rows]
        return LabelFile(path, rows, table, "birdnet")
    if "confidence" not in layout.columns:
        _refuse_unexplained_confidences(table, rows)
    if table.is_from_raven:
        return LabelFile(path, _from_raven(rows, faults), table, "raven", has_onsets_only=has_onsets_only)
    return LabelFile(path, rows, table, has_onsets_only=has_onsets_only)


def _each(change: Callable[[Row], Row], rows: Sequence[Row], faults: Faults) -> list[Row]:
    changed = []
    for row in rows:
        with faults.collecting():
            changed.append(change(row))
    return changed


def _with_classes(file: LabelFile, label: str | None) -> LabelFile:
    """An event with no class has the one that the user named. In Raven and Audacity it is otherwise unknown."""
    default = label or (Mark.UNKNOWN.value if file.program else None)
    texts = [row.cells.get("event_label", "") for row in file.rows]
    rows = [
        _with_cells(row, event_label=text or (default if default and row.has("onset") else ""))
        for row, text in zip(file.rows, texts, strict=True)
    ]
    return replace(file, rows=rows, only_class=label if all(not text or is_stretch(text) for text in texts) else None)


def _in_own_file(row: Row) -> Row:
    """Raven's times run on across a sequence of files, and `File Offset` is the onset within one."""
    if not (row.has("file_offset") and row.has("onset")):
        return row
    onset = row.seconds("file_offset")
    times = {"onset": str(onset)}
    if "offset" in row.cells:
        times["offset"] = str(round(onset + row.seconds("offset") - row.seconds("onset"), 9))
    return _with_cells(row, **times)


def _refuse_grouped_digits(rows: Sequence[Row]) -> None:
    """8,000 samples would be read as 8."""
    for row in rows:
        for column in TIME_COLUMNS:
            if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", row.cells.get(column, "")):
                raise row.error(f"{column} is '{row.cells[column]}'. Write samples as whole numbers, in digits alone.")


def _refuse_unexplained_confidences(table: Table, rows: Sequence[Row]) -> None:
    """A detector's confidences, as in `predict`'s events.tsv, must not become soft labels unasked."""
    if soft := next(
        (row for row in rows if row.has("confidence") and parse_number(row.cells["confidence"]) != 1), None
    ):
        header = table.header[table.columns["confidence"]]
        raise soft.error(
            "has a confidence. If these are detections that you have checked, pass --column confidence= to take them "
            f"as certain. If they are soft labels, pass --column confidence={header}."
        )


def _with_cells(row: Row, **cells: str) -> Row:
    return replace(row, cells=row.cells | cells)


def _without_event(row: Row) -> Row:
    return _with_cells(row, onset="", offset="", event_label="")


def _from_audacity(path: Path, lines: Sequence[str]) -> LabelFile:
    is_from_birdnet = ".birdnet." in path.name.lower()
    rows = []
    for number, line in enumerate(lines, 1):
        if not line.strip() or line.startswith("\\"):  # those lines hold a label's frequency range
            continue
        onset, offset, label, confidence, *_ = [*map(from_text, split_unquoted(line)), "", "", ""]
        cells = {"onset": onset, "offset": offset, "event_label": label}
        if is_from_birdnet:
            cells["confidence"] = confidence
        rows.append(Row(path, number, cells))
    return LabelFile(path, rows, program="birdnet" if is_from_birdnet else "audacity")


def _from_raven(rows: Sequence[Row], faults: Faults) -> list[Row]:
    """If another column holds classes, `Annotation` holds notes, unless it has the marks of suggestions."""
    has_classes = any(row.has("event_label") for row in rows)
    has_marks = any(is_stretch(note) or is_from_suggest(note) for row in rows if (note := row.cells.get("annotation")))

    def labelled(row: Row) -> Row:
        label, note = (row.cells[column] if row.has(column) else "" for column in ("event_label", "annotation"))
        is_mark = is_stretch(note) or is_from_suggest(note)
        if label and is_stretch(note) and not is_stretch(label):
            raise row.error(f"is a stretch, and has the class '{label}'. Give each event a selection of its own.")
        if has_classes and has_marks and note and not (label or is_mark):
            raise row.error(f"'{note}' could be a class or a note. Put the class in the column that has the others.")
        return _with_cells(row, event_label=label or (note if is_mark or not has_classes else ""))

    return _each(labelled, rows, faults)


def _refuse_unrecognised_times(table: Table) -> None:
    """Read as tags, a table with times would lose them without a word."""
    rows = [cells for _, cells in table.numbered_cells(Faults())]
    known = set(table.columns.values())
    likely: list[str] = []
    possible: list[str] = []
    for at, cell in enumerate(table.header):
        values = [cells[at] for cells in rows if cells[at].casefold() not in NO_VALUE]
        if at in known or not values:
            continue
        words = read_heading(cell).words
        are_numbers = all(parse_number(value) is not None or CLOCK_TIME.fullmatch(value) for value in values)
        if TIME_WORDS.search(words) and all(re.search(r"\d", value) for value in values):
            likely.append(cell)
        elif are_numbers and not OTHER_NUMBERS.search(words):
            (possible if all(map(str.isdigit, values)) else likely).append(cell)
    if likely or len(possible) + ("duration" in table.columns) > 1:
        suspects = some_of(f"'{cell}'" for cell in likely + possible)
        raise InputError(
            f"{table.path}, line {table.header_line}: {suspects} could be times, but no column is recognised as the "
            "onset. Name them, as in --column onset=HEADER --column offset=HEADER, or pass --tags if they are not."
        )
