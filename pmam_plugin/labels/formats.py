"""Telling which program wrote a label file, and bringing its rows to one shape."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pmam_plugin.errors import Faults, InputError, some_of
from pmam_plugin.labels.class_names import Mark
from pmam_plugin.labels.columns import read_heading
from pmam_plugin.labels.desed import TIME_COLUMNS, require_times
from pmam_plugin.labels.tables import (
    CLOCK_TIME,
    NO_VALUE,
    Row,
    Table,
    find_table,
    from_text,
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
COLUMNS = ("filename", *TIME_COLUMNS, "event_label", "confidence", "selection", "annotation", "file_offset", "end_file")
AUDACITY_LINE = re.compile(r"-?\d[\d.,]*\t-?\d[\d.,]*(\t.*)?")
BIRDNET_NO_EVENTS = "nocall"
TIME_WORDS = re.compile(r"onset|offset|start|begin|stop|\b(end|from|to|t|t ?[012]|[tx] ?min|[tx] ?max|time\w*)\b")
OTHER_NUMBERS = re.compile(
    r"^$|unnamed|\b(id|index|no|number|count|fold|target|year|month|day|date|site|channels?|rate|rating|quality|score"
    r"|lat\w*|lon\w*|lng|elevation|altitude|temp\w*|freq\w*|hz)\b"
)


class NotLabelsError(InputError):
    """A file in which nothing looks like labels."""


@dataclass(frozen=True)
class LabelFile:
    """A label file's rows, with our names for their columns."""

    path: Path
    rows: list[Row]
    table: Table | None = None
    """None for a file from Audacity."""
    is_timed: bool = True
    is_from_birdnet: bool = False


def read_label_file(path: Path, faults: Faults, columns: Mapping[str, str], *, as_tags: bool = False) -> LabelFile:
    """Read a file of any format that we know.

    Args:
        path: The file.
        faults: Gets the rows that cannot be split into cells.
        columns: Headers that the user gave for some columns.
        as_tags: Whether a table with no onset or offset is one of tags, whatever numbers it holds.
    """
    if path.suffix.lower() in OTHER_FORMATS:
        raise InputError(f"{path}: we do not read {path.suffix} files. {FORMATS_READ}")
    lines = read_lines(path)
    first = next(filter(None, map(str.strip, lines)), None)
    if first is None or AUDACITY_LINE.fullmatch(first):
        return _from_audacity(path, lines)
    table = find_table(path, lines, ["event_label"], COLUMNS, columns) or find_table(
        path, lines, ["onset"], COLUMNS, columns
    )
    if table is None:
        raise NotLabelsError(
            f"{path}: found no column of classes in it; it begins {first[:100]!r}. {FORMATS_READ} "
            f"{naming_hint('event_label')}"
        )
    rows = list(table.rows(faults))
    if rows and "event_label" not in table.columns:
        raise InputError(
            f"{path}: has no column of classes. Its columns are {some_of(table.header, 20)}. "
            + naming_hint("event_label")
        )
    if not table.columns.keys() & {"onset", "offset"}:
        if not as_tags:
            _refuse_unrecognised_times(table)
        return LabelFile(path, rows, table, is_timed=False)
    require_times(table)
    is_from_birdnet = "confidence" in table.columns and "commonname" in (
        read_heading(cell).key for cell in table.header
    )
    if is_from_birdnet:
        rows = [_without_event(row) if row.cells["event_label"] == BIRDNET_NO_EVENTS else row for row in rows]
    elif table.is_from_raven:
        rows = _from_raven(rows)
    return LabelFile(path, rows, table, is_from_birdnet=is_from_birdnet)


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
        cells = {"onset": onset, "offset": offset, "event_label": label or (Mark.UNKNOWN.value if onset else "")}
        if is_from_birdnet:
            cells["confidence"] = confidence
        rows.append(Row(path, number, cells))
    return LabelFile(path, rows, is_from_birdnet=is_from_birdnet)


def _from_raven(rows: Sequence[Row]) -> list[Row]:
    """`Annotation` holds notes if another column holds the classes. A selection with no class is an unknown sound."""
    column = "event_label" if any(row.has("event_label") for row in rows) else "annotation"
    return [
        _with_cells(row, event_label=row.cells[column] if row.has(column) else Mark.UNKNOWN.value)
        if row.has("onset")
        else row
        for row in rows
    ]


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
